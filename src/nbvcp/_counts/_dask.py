"""Passes over a Dask array, run by the user's scheduler."""

from collections.abc import Callable
from functools import partial
from itertools import batched, pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from scipy import sparse

from ._blocks import BLOCK_SIZE, Counts, Summary, even_slices, merge, pick_entries
from ._checks import as_block

_FAN_IN = 8
_ROWS_AFTER_RECHUNK = 10_000


class DaskCounts(Counts):
    """Each chunk of rows is one task. Summaries are merged on the workers."""

    lazy = True

    def __init__(self, matrix: Any) -> None:
        if np.isnan(matrix.shape).any():
            matrix = matrix.copy().compute_chunk_sizes()
        if matrix.numblocks[1] > 1:  # joining the columns of tall chunks would build huge blocks
            matrix = matrix.rechunk((min(matrix.chunksize[0], _ROWS_AFTER_RECHUNK), -1))
        self.shape = matrix.shape
        edges = np.cumsum((0, *matrix.chunks[0])).tolist()
        chunks = zip(matrix.to_delayed().ravel(), pairwise(edges), strict=True)
        self._chunks = [(chunk, slice(start, stop)) for chunk, (start, stop) in chunks if stop > start]

    def reduce(self, summarise: Callable[..., Summary], *per_cell: Any, coarse: bool = False) -> Summary:
        parts = self._tasks(summarise, per_cell)
        while len(parts) > 1:
            parts = [dask.delayed(merge)(group) for group in batched(parts, _FAN_IN)]
        return parts[0].compute()

    def sparse_layer(self, values: Callable[..., np.ndarray], *per_cell: Any, dtype: type = np.float32) -> Any:
        tasks = self._tasks(partial(_sparse_chunk, values, dtype), per_cell)
        return self._stack(tasks, sparse.csr_matrix((0, 0), dtype=dtype))

    def dense_layer(self, values: Callable[..., np.ndarray], *per_cell: Any) -> Any:
        return self._stack(self._tasks(partial(_dense_chunk, values), per_cell), np.empty((0, 0), np.float32))

    def on_rows[T](
        self, function: Callable[[sparse.csr_array], T], rows: np.ndarray, columns: np.ndarray | None = None
    ) -> T:
        chosen = np.zeros(self.shape[0], dtype=bool)
        chosen[rows] = True
        tasks = zip(self._tasks(partial(pick_entries, columns=columns), (chosen,)), self._chunks, strict=True)
        parts = [task for task, (_, span) in tasks if chosen[span].any()]
        return dask.delayed(function)(dask.delayed(sparse.vstack)(parts, format="csr")).compute()

    def _tasks(self, function: Callable[..., Any], per_cell: tuple[Any, ...]) -> list[Any]:
        # One graph node holds the function, so that the gene tables inside it travel once.
        shared = _literal(function)
        return [
            dask.delayed(_call)(shared, chunk, rows.start, _literal([values[rows] for values in per_cell]))
            for chunk, rows in self._chunks
        ]

    def _stack(self, tasks: list[Any], meta: Any) -> Any:
        shapes = [(rows.stop - rows.start, self.shape[1]) for _, rows in self._chunks]
        parts = [da.from_delayed(task, shape, meta=meta) for task, shape in zip(tasks, shapes, strict=True)]
        return da.concatenate(parts).map_blocks(_identity, meta=meta)


def _literal(value: Any) -> Any:
    """Put `value` in the graph as a one-tuple that Dask neither inspects nor calls."""
    return dask.delayed(_Box(value), traverse=False, pure=False)


class _Box:
    def __init__(self, value: Any) -> None:
        self.value = value


def _call(function: _Box, chunk: Any, first_row: int, per_cell: _Box) -> Any:
    return function.value(as_block(chunk, first_row), *per_cell.value)


def _identity(chunk: Any) -> Any:
    return chunk


def _sparse_chunk(values: Callable[..., np.ndarray], dtype: type, block: sparse.csr_array, *per_cell: Any) -> Any:
    data: np.ndarray = values(block, *per_cell).astype(dtype)
    chunk = sparse.csr_matrix((data, block.indices.copy(), block.indptr.copy()), shape=block.shape)
    chunk.eliminate_zeros()
    return chunk


def _dense_chunk(values: Callable[..., np.ndarray], block: sparse.csr_array, *per_cell: Any) -> np.ndarray:
    chunk = np.empty(block.shape, dtype=np.float32)
    for rows in even_slices(block.shape[0], BLOCK_SIZE // (4 * block.shape[1])):
        chunk[rows] = values(block[rows], *(column[rows] for column in per_cell))
    return chunk

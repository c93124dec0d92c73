"""Passes over a Dask array, run by the user's scheduler."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from scipy import sparse

from ._blocks import Counts, Summary, T, dense_slices, even_slices, merge, pick_entries
from ._checks import rounded_up

_FAN_IN = 8  # summaries merged in one task
_ROWS_AFTER_RECHUNK = 10_000  # joining the columns of taller chunks would build huge blocks
_RECHUNKING = "tasks"  # a cluster would otherwise choose its peer-to-peer method, which fails on sparse chunks


class DaskCounts(Counts):
    """Each chunk of rows is one task. Summaries are merged on the workers."""

    lazy = True

    def __init__(self, matrix: Any, convert: Callable[..., sparse.csr_array]) -> None:
        if np.isnan(matrix.shape).any():
            matrix = matrix.copy().compute_chunk_sizes()
        if matrix.numblocks[1] > 1:
            matrix = matrix.rechunk((min(matrix.chunksize[0], _ROWS_AFTER_RECHUNK), -1), method=_RECHUNKING)
        if 0 in matrix.chunks[0]:
            matrix = matrix.rechunk((tuple(size for size in matrix.chunks[0] if size), -1), method=_RECHUNKING)
        self.shape, self._matrix, self._convert = matrix.shape, matrix, convert
        self._rows = [slice(start, stop) for start, stop in pairwise(np.cumsum((0, *matrix.chunks[0])).tolist())]

    def reduce(
        self, summarise: Callable[..., Summary], *per_cell: Any, enlarge: float = 1, on_block: Any = None
    ) -> Summary:
        parts = self._tasks(lambda block, *rows: summarise(rounded_up(block), *rows), per_cell)
        while len(parts) > 1:
            parts = [dask.delayed(merge)(parts[group]) for group in even_slices(len(parts), _FAN_IN)]
        return parts[0].compute()

    def sparse_layer(self, values: Callable[..., np.ndarray], *per_cell: Any, dtype: type = np.float32) -> Any:
        return self._map(partial(_sparse_chunk, values, dtype), per_cell, sparse.csr_matrix((0, 0), dtype=dtype))

    def dense_layer(self, values: Callable[..., np.ndarray], *per_cell: Any) -> Any:
        return self._map(partial(_dense_chunk, values), per_cell, np.empty((0, 0), np.float32))

    def on_rows(self, function: Callable[[sparse.csr_array], T], rows: np.ndarray, columns: Any = None) -> T:
        chosen = np.zeros(self.shape[0], dtype=bool)
        chosen[rows] = True
        tasks = zip(self._tasks(partial(pick_entries, columns=columns), (chosen,)), self._rows, strict=True)
        parts = [task for task, span in tasks if chosen[span].any()]
        return dask.delayed(function)(dask.delayed(sparse.vstack)(parts, format="csr")).compute()

    def _tasks(self, function: Callable[..., Any], per_cell: tuple[Any, ...]) -> list[Any]:
        return list(self._map(function, per_cell, np.empty((0, 0), object)).to_delayed(optimize_graph=False).ravel())

    def _map(self, function: Callable[..., Any], per_cell: tuple[Any, ...], meta: Any) -> Any:
        """Apply `function` in one blockwise layer, from which Dask can pick a chunk without walking the others."""
        arguments = np.empty((len(self._rows), 1), dtype=object)
        for i, rows in enumerate(self._rows):
            arguments[i, 0] = _Box((rows.start, [values[rows] for values in per_cell]))
        # One node of the graph holds the function, so that the gene tables inside it travel once.
        shared = dask.delayed(_Box((self._convert, function)), traverse=False, pure=False)
        boxes = da.from_array(arguments, chunks=1, name=False)
        return da.map_blocks(_call, self._matrix, boxes, shared, chunks=self._matrix.chunks, meta=meta)


class _Box:
    """Holds a value in the graph, so that Dask neither inspects nor calls it."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _call(chunk: Any, arguments: np.ndarray, functions: _Box) -> Any:
    (first_row, per_cell), (convert, function) = arguments[0, 0].value, functions.value
    return function(convert(chunk, first_row), *per_cell)


def _sparse_chunk(values: Callable[..., np.ndarray], dtype: type, block: sparse.csr_array, *per_cell: Any) -> Any:
    data: np.ndarray = values(block, *per_cell).astype(dtype)
    chunk = sparse.csr_matrix((data, block.indices.copy(), block.indptr.copy()), shape=block.shape)
    chunk.eliminate_zeros()
    return chunk


def _dense_chunk(values: Callable[..., np.ndarray], block: sparse.csr_array, *per_cell: Any) -> np.ndarray:
    chunk = np.empty(block.shape, dtype=np.float32)
    for rows in dense_slices(block.shape):
        chunk[rows] = values(block[rows], *(column[rows] for column in per_cell))
    return chunk

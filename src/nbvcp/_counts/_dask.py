"""Passes over a Dask array, run by the user's scheduler."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from scipy import sparse

from ._blocks import dense_slices, even_slices
from ._checks import Converter, Piece
from ._csr import pick_entries, rounded_up, without_zeros
from ._interface import Counts, PerCell, Summary, merge, rows_of

_FAN_IN = 8  # summaries merged in one task; more would hold more in a worker's memory, and fewer make more tasks
_ROWS_AFTER_RECHUNK = 10_000  # joining the columns of taller chunks would build huge blocks
_RECHUNKING = "tasks"  # a cluster would otherwise choose its peer-to-peer method, which fails on sparse chunks


class DaskCounts(Counts):
    """Each chunk of rows is one task. Summaries are merged on the workers."""

    lazy = True

    def __init__(self, matrix: da.Array, convert: Converter) -> None:
        if np.isnan(matrix.shape).any():
            matrix = matrix.copy().compute_chunk_sizes()
        if matrix.numblocks[1] > 1:
            height = min(matrix.chunksize[0], _ROWS_AFTER_RECHUNK)
            matrix = matrix.rechunk((height, -1), method=_RECHUNKING)
        if 0 in matrix.chunks[0]:
            heights = tuple(height for height in matrix.chunks[0] if height)
            matrix = matrix.rechunk((heights, -1), method=_RECHUNKING)
        self.shape = matrix.shape
        self._matrix = matrix
        self._convert = convert
        cuts = np.cumsum((0, *matrix.chunks[0])).tolist()
        self._slices = [slice(start, stop) for start, stop in pairwise(cuts)]

    def reduce(
        self,
        summarise: Callable[..., Summary],
        *per_cell: PerCell,
        enlarge: float = 1,
        on_block: Callable[[], object] | None = None,
    ) -> Summary:
        parts = self._tasks(lambda block, *rows: summarise(rounded_up(block), *rows), per_cell)
        while len(parts) > 1:
            parts = [dask.delayed(merge)(parts[group]) for group in even_slices(len(parts), _FAN_IN)]
        return parts[0].compute()

    def sparse_layer(
        self, values: Callable[..., np.ndarray], *per_cell: PerCell, dtype: type = np.float32, never_zero: bool = False
    ) -> da.Array:
        return self._map(partial(_sparse_chunk, values, dtype), per_cell, sparse.csr_matrix((0, 0), dtype=dtype))

    def dense_layer(self, values: Callable[..., np.ndarray], *per_cell: PerCell) -> da.Array:
        return self._map(partial(_dense_chunk, values), per_cell, np.empty((0, 0), np.float32))

    def on_rows[Result](
        self, function: Callable[[sparse.csr_array], Result], rows: np.ndarray, columns: np.ndarray | None = None
    ) -> Result:
        chosen = np.zeros(self.shape[0], dtype=bool)
        chosen[rows] = True
        tasks = self._tasks(partial(pick_entries, columns=columns), (chosen,))
        parts = [task for task, span in zip(tasks, self._slices, strict=True) if chosen[span].any()]
        block = dask.delayed(sparse.vstack)(parts, format="csr")
        return dask.delayed(function)(block).compute()

    def _tasks(self, function: Callable[..., object], per_cell: tuple[PerCell, ...]) -> list[Delayed]:
        """Return the result of `function` for each chunk, still to be computed."""
        results = self._map(function, per_cell, np.empty((0, 0), object))
        return list(results.to_delayed(optimize_graph=False).ravel())

    def _map(self, function: Callable[..., object], per_cell: tuple[PerCell, ...], meta: Piece) -> da.Array:
        """Apply `function` in one blockwise layer, from which Dask can pick a chunk without walking the others."""
        by_chunk = np.empty((len(self._slices), 1), dtype=object)
        for i, rows in enumerate(self._slices):
            by_chunk[i, 0] = _ChunkArguments(rows.start, rows_of(per_cell, rows))
        arguments = da.from_array(by_chunk, chunks=1, name=False)
        # One node of the graph holds the function, so that the gene tables inside it travel once.
        work = dask.delayed(_Work(self._convert, function), traverse=False, pure=False)
        return da.map_blocks(_call, self._matrix, arguments, work, chunks=self._matrix.chunks, meta=meta)


# These two are plain classes, since Dask looks inside tuples and data classes, and calls the functions that it finds.
class _Work:
    def __init__(self, convert: Converter, function: Callable[..., object]) -> None:
        self.convert = convert
        self.function = function


class _ChunkArguments:
    def __init__(self, first_row: int, per_cell: list[object]) -> None:
        self.first_row = first_row
        self.per_cell = per_cell


def _call(chunk: Piece, arguments_chunk: np.ndarray, work: _Work) -> object:
    arguments: _ChunkArguments = arguments_chunk[0, 0]
    block = work.convert(chunk, arguments.first_row)
    return work.function(block, *arguments.per_cell)


def _sparse_chunk(
    values: Callable[..., np.ndarray], dtype: type, block: sparse.csr_array, *per_cell: PerCell
) -> sparse.csr_matrix:
    return sparse.csr_matrix(without_zeros(block, values(block, *per_cell), dtype))


def _dense_chunk(values: Callable[..., np.ndarray], block: sparse.csr_array, *per_cell: PerCell) -> np.ndarray:
    chunk = np.empty(block.shape, dtype=np.float32)
    for rows in dense_slices(block.shape):
        chunk[rows] = values(block[rows], *rows_of(per_cell, rows))
    return chunk

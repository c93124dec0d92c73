"""A matrix in an HDF5 or Zarr file."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import h5py
import numpy as np
from anndata.io import sparse_dataset

from .._base._types import Matrix
from ._blocks import LocalCounts, read_rows
from ._checks import Piece
from ._interface import Counts, PerCell


class _InFile(NamedTuple):
    """Where to find a matrix. An open HDF5 file cannot travel to a worker, and anndata closes it while writing."""

    filename: str
    name: str


class BackedCounts(LocalCounts):
    """Passes need no Dask, but layers are Dask arrays that read the file when computed."""

    lazy = True

    def sparse_layer(
        self, values: Callable[..., np.ndarray], *per_cell: PerCell, dtype: type = np.float32, never_zero: bool = False
    ) -> Matrix:
        return self._in_dask().sparse_layer(values, *per_cell, dtype=dtype, never_zero=never_zero)

    def dense_layer(self, values: Callable[..., np.ndarray], *per_cell: PerCell) -> Matrix:
        return self._in_dask().dense_layer(values, *per_cell)

    def _in_dask(self) -> Counts:
        import dask.array as da

        from ._dask import DaskCounts

        element = getattr(self._matrix, "group", self._matrix)  # a sparse matrix is a group of data sets
        source = _InFile(element.file.filename, element.name) if isinstance(element, h5py.HLObject) else self._matrix
        heights = tuple(rows.stop - rows.start for rows in self._slices())
        meta = np.empty((0, 0), self._matrix.dtype)
        chunked = da.map_blocks(partial(_read_chunk, source), chunks=(heights, self.shape[1:]), meta=meta)
        return DaskCounts(chunked, self._convert)


def _read_chunk(source: _InFile | Matrix, block_info: dict[None, dict[str, list[tuple[int, int]]]]) -> Piece:
    """Read the rows that Dask asks for. It passes `block_info` to any function with a parameter of that name."""
    start, stop = block_info[None]["array-location"][0]
    if not isinstance(source, _InFile):
        return read_rows(source, slice(start, stop))
    with h5py.File(source.filename) as file:
        element = file[source.name]
        matrix = sparse_dataset(element) if isinstance(element, h5py.Group) else element
        return read_rows(matrix, slice(start, stop))

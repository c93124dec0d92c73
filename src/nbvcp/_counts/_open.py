"""Opening a matrix of any container type."""

from collections.abc import Callable
from functools import partial
from typing import Any

import h5py
import numpy as np
import zarr
from anndata.abc import CSCDataset, CSRDataset
from anndata.io import sparse_dataset
from scipy import sparse

from . import _blocks
from ._blocks import Counts, LocalCounts, Summary
from ._checks import as_bits, as_block, as_signs, as_values, with_values


def open_counts(matrix: Any, fractional: Any = False) -> Counts:
    """Wrap a NumPy, JAX, SciPy, backed or Dask matrix. `fractional` marks the columns that may hold fractions."""
    return _open(matrix, partial(as_block, fractional=fractional))


def row_kinds(matrix: Any, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which rows hold counts in these columns, and which hold other values. Empty rows are in neither."""

    def tally(signs: sparse.csr_array) -> Summary:
        return Summary({sign: with_values(signs, 1 * (signs.data == int(sign))) @ columns for sign in ("1", "-1")}, {})

    counts, others = _open(matrix, as_signs).reduce(tally).cells.values()
    return (counts > 0) & (others == 0), others > 0


def values_in(rows: Any) -> sparse.csr_array:
    """Bring a few rows of any matrix into memory, whatever their values."""
    return as_values(rows.compute() if hasattr(rows, "__dask_graph__") else rows)


def fingerprint(matrix: Any, values: Callable[[sparse.csr_array, slice], np.ndarray] | None = None) -> np.ndarray:
    """Return a number for each row that any change of a value changes, whatever the container and the dtype.

    With `values(block, rows)`, it is that of the layer that this would make of the counts, which is never built.
    """
    direction = np.random.default_rng(0).integers(2**62, size=matrix.shape[1])  # products wrap around, and stay exact
    counts = _open(matrix, as_bits if values is None else partial(_bits_of_layer, values))
    return counts.reduce(lambda bits: Summary({"rows": bits @ direction}, {})).cells["rows"]


def _bits_of_layer(values: Callable[..., np.ndarray], piece: Any, first_row: int, **_: bool) -> sparse.csr_array:
    block = as_block(piece, first_row, fractional=True)
    rows = slice(first_row, first_row + block.shape[0])
    return as_bits(with_values(block, values(block, rows)), first_row)


def _open(matrix: Any, convert: Callable[..., sparse.csr_array]) -> Counts:
    if np.dtype(matrix.dtype).kind not in "biuf":
        raise TypeError(f"Counts must be real numbers, but the matrix has dtype {matrix.dtype}.")
    if hasattr(matrix, "__dask_graph__"):
        from ._dask import DaskCounts

        return DaskCounts(matrix, convert)
    if isinstance(matrix, h5py.Dataset | zarr.Array | CSRDataset | CSCDataset):
        return _BackedCounts(matrix, convert)
    return LocalCounts(matrix if sparse.issparse(matrix) else np.asarray(matrix), convert)


class _BackedCounts(LocalCounts):
    """A matrix in a file. Passes need no Dask, but layers are Dask arrays that read the file when computed."""

    lazy = True

    def sparse_layer(self, values: Callable[..., np.ndarray], *per_cell: Any, dtype: type = np.float32) -> Any:
        return self._in_dask().sparse_layer(values, *per_cell, dtype=dtype)

    def dense_layer(self, values: Callable[..., np.ndarray], *per_cell: Any) -> Any:
        return self._in_dask().dense_layer(values, *per_cell)

    def _in_dask(self) -> Counts:
        import dask.array as da

        element = getattr(self._matrix, "group", self._matrix)  # a sparse matrix is a group of data sets
        # An open HDF5 file cannot travel to a worker, and anndata closes it while writing.
        source = (element.file.filename, element.name) if isinstance(element, h5py.HLObject) else self._matrix
        chunks = tuple(rows.stop - rows.start for rows in self.slices(_blocks.BLOCK_SIZE)), self.shape[1:]
        meta = np.empty((0, 0), self._matrix.dtype)
        return _open(da.map_blocks(partial(_read_chunk, source), chunks=chunks, meta=meta), self._convert)


def _read_chunk(source: Any, block_info: Any = None) -> Any:
    if isinstance(source, tuple):
        with h5py.File(source[0]) as file:
            element = file[source[1]]
            return _read_chunk(sparse_dataset(element) if isinstance(element, h5py.Group) else element, block_info)
    return LocalCounts(source, as_block).piece(slice(*block_info[None]["array-location"][0]))

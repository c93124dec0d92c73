"""Blocks of rows from column-major storage, without converting the whole matrix."""

from typing import cast

import h5py
import numba
import numpy as np
import zarr
from anndata.abc import CSCDataset, CSRDataset
from scipy import sparse


def n_stored(dataset: CSRDataset | CSCDataset) -> int:
    """Return the number of entries of a sparse matrix on disk."""
    return cast("zarr.Array | h5py.Dataset", dataset.group["data"]).size


def csc_rows(matrix: sparse.csc_array, rows: slice) -> sparse.csr_array:
    """Slice a CSC matrix with sorted indices by bisection; SciPy would read all of it for each block."""
    data, indices, indptr = _gather(matrix.data, matrix.indices, matrix.indptr, rows.start, rows.stop)
    return sparse.csc_array((data, indices, indptr), shape=(rows.stop - rows.start, matrix.shape[1])).tocsr()


def backed_csc_rows(dataset: CSCDataset, rows: slice, block_size: int) -> sparse.csr_array:
    """Slice a CSC matrix on disk, reading a few columns at a time."""
    n_genes = dataset.shape[1]
    genes_in_block = block_size * n_genes // max(n_stored(dataset), 1)
    step = max(genes_in_block, 1)
    of_columns = (cast("sparse.csc_array", dataset[:, start : start + step]) for start in range(0, n_genes, step))
    parts = [columns[rows] for columns in of_columns]
    return sparse.hstack(parts, format="csc").tocsr()


@numba.njit(nogil=True, cache=True)
def _gather(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, start: int, stop: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the CSC arrays of the rows from `start` to `stop`."""
    n_genes = len(indptr) - 1
    first = np.empty(n_genes, np.int64)
    new_indptr = np.zeros(n_genes + 1, np.int32)
    for gene in range(n_genes):
        cells = indices[indptr[gene] : indptr[gene + 1]]
        first[gene] = indptr[gene] + np.searchsorted(cells, start)
        last = first[gene]
        while last < indptr[gene + 1] and indices[last] < stop:
            last += 1
        new_indptr[gene + 1] = new_indptr[gene] + last - first[gene]
    new_data = np.empty(new_indptr[-1], data.dtype)
    new_indices = np.empty(new_indptr[-1], np.int32)
    for gene in range(n_genes):
        for entry in range(new_indptr[gene], new_indptr[gene + 1]):
            source = first[gene] + entry - new_indptr[gene]
            new_data[entry] = data[source]
            new_indices[entry] = indices[source] - start
    return new_data, new_indices, new_indptr

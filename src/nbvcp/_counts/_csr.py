"""Small operations on blocks, which share the arrays that SciPy's own would copy."""

from typing import TypeGuard

import numba
import numpy as np
from scipy import sparse


def is_sparse(matrix: object) -> TypeGuard[sparse.sparray]:
    """Tell whether this is one of SciPy's sparse arrays or matrices, in a way that mypy understands."""
    return sparse.issparse(matrix)


def csr_view(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, shape: tuple[int, ...]) -> sparse.csr_array:
    """Wrap existing arrays; SciPy's constructor would copy any that is a small slice of a large one."""
    block = sparse.csr_array(shape, dtype=np.int32)
    block.data = data
    block.indices = indices
    block.indptr = indptr
    return block


def csr_rows(matrix: sparse.csr_array, rows: slice) -> sparse.csr_array:
    """Return a view of consecutive rows."""
    indptr = matrix.indptr[rows.start : rows.stop + 1]
    entries = slice(indptr[0], indptr[-1])
    shape = (len(indptr) - 1, matrix.shape[1])
    return csr_view(matrix.data[entries], matrix.indices[entries], indptr - indptr[0], shape)


def with_values(block: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
    """Return a matrix with the block's pattern of non-zeros, without copying it."""
    return csr_view(values, block.indices, block.indptr, block.shape)


def without_zeros(block: sparse.csr_array, values: np.ndarray, dtype: type) -> sparse.csr_array:
    """Return a new matrix with these `values` for the block's non-zeros, less those that are zero."""
    data: np.ndarray = np.empty(len(values), dtype)
    indices = np.empty_like(block.indices)
    indptr = np.zeros_like(block.indptr)
    n_kept = _keep_non_zeros(values, block.indices, block.indptr, data, indices, indptr)
    return csr_view(data[:n_kept], indices[:n_kept], indptr, block.shape)


@numba.njit(nogil=True, cache=True)
def _keep_non_zeros(
    values: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    kept_values: np.ndarray,
    kept_indices: np.ndarray,
    kept_indptr: np.ndarray,
) -> int:
    """Write every entry, and let the next overwrite a zero. Zeros fall at random, so a branch would be mispredicted."""
    n_kept = 0
    for row in range(len(indptr) - 1):
        for entry in range(np.uint32(indptr[row]), np.uint32(indptr[row + 1])):
            place = np.uint32(n_kept)  # unsigned, which spares Numba's test of the sign
            kept_values[place] = values[entry]
            kept_indices[place] = indices[entry]
            n_kept += 1 if values[entry] else 0
        kept_indptr[row + 1] = n_kept
    return n_kept


def rounded_up(block: sparse.csr_array) -> sparse.csr_array:
    """Return the block with int32 values. Only features outside the fit have fractions, and statistics ignore them."""
    if block.data.dtype == np.int32:
        return block
    return with_values(block, np.ceil(block.data).astype(np.int32))


def per_entry(block: sparse.csr_array, per_cell: np.ndarray) -> np.ndarray:
    """Repeat each cell's value for each of its non-zeros."""
    return np.repeat(per_cell, np.diff(block.indptr))


def pick_entries(block: sparse.csr_array, rows: np.ndarray, *, columns: np.ndarray | None) -> sparse.csr_array:
    """Return these rows and columns, or all the columns if they are `None`."""
    picked = block[rows]
    return picked if columns is None else picked[:, columns]

"""Turn a piece of a matrix into canonical counts, or say why it holds none."""

from typing import Any

import numba
import numpy as np
from scipy import sparse

MAX_COUNT = 100_000_000  # far above any real count, and far enough below the largest int32
_FRACTIONS = (
    "The data look normalised or log-transformed. If they are estimated counts instead (SoupX, DecontX, alevin, "
    "kallisto), call `nv.pp.round_counts` first."
)


class NotCountsError(ValueError):
    """The matrix holds a value that is not a UMI count."""


def as_block(piece: Any, first_row: int, *, checked: bool = False, fractional: Any = False) -> sparse.csr_array:
    """Return `piece` as CSR with int32 counts, sorted unique indices and no stored zeros.

    The result may share its indices with `piece`, which is never changed.
    `checked` promises that an earlier pass found the piece to be in that form already, but for its dtype.
    `fractional` marks the columns that may hold fractions. A block that has any comes back as float64.
    """
    values, indices, indptr = _entries(piece)
    if checked:
        return csr_view(values.astype(np.int32, copy=False), indices, indptr, piece.shape)
    if values.dtype not in (np.int32, np.float32, np.float64):  # three compiled kernels serve every dtype
        values = values.astype(np.float64)
    block = csr_view(np.empty(len(values), dtype=np.int32), indices, indptr, piece.shape)
    invalid, untidy = _inspect(values, indices, indptr, block.data)
    if invalid:
        block.data = values.astype(np.float64)
        _refuse_faults(block, first_row, np.broadcast_to(fractional, block.shape[1]))
    if untidy:
        block = block.copy()
        block.sum_duplicates()
        block.eliminate_zeros()
    return block


def rounded_up(block: sparse.csr_array) -> sparse.csr_array:
    """Return the block with int32 values. Only features outside the fit have fractions, and statistics ignore them."""
    return block if block.data.dtype == np.int32 else with_values(block, np.ceil(block.data).astype(np.int32))


def as_signs(piece: Any, first_row: int, *, checked: bool = False) -> sparse.csr_array:
    """Stand in for `as_block` on any matrix, with 1 for each positive count and -1 for each value that is no count."""
    values, indices, indptr = _entries(piece)
    signs = np.where((values >= 0) & (values == np.round(values)), values > 0, -1)
    return csr_view(signs.astype(np.int32), indices, indptr, piece.shape)


def as_values(piece: Any) -> sparse.csr_array:
    """Return any values as float32 CSR, with sorted unique indices and no stored zeros."""
    values, indices, indptr = _entries(piece)
    block = csr_view(values.astype(np.float32), indices.copy(), indptr, piece.shape)
    block.sum_duplicates()
    block.eliminate_zeros()
    return block


def as_bits(piece: Any, first_row: int, *, checked: bool = False) -> sparse.csr_array:
    """Stand in for `as_block` on any matrix, with the bits of each value as a float32."""
    values, indices, indptr = _entries(piece)
    return csr_view(values.astype(np.float32, copy=False).view(np.int32), indices, indptr, piece.shape)


@numba.njit(nogil=True, cache=True)
def _inspect(values: np.ndarray, indices: np.ndarray, indptr: np.ndarray, counts: np.ndarray) -> tuple[bool, bool]:
    """Fill `counts`, and tell whether any value is not a count, and whether any is zero or out of order."""
    invalid = zero = False
    for entry in range(len(values)):
        value = values[entry]
        in_range = (value >= 0) & (value <= MAX_COUNT)
        counts[entry] = count = np.int32(value) if in_range else np.int32(0)
        invalid |= count != value
        zero |= value == 0
    # Indices may fall only where a row begins.
    falls = 0
    for entry in range(len(indices) - 1):
        falls += indices[entry + 1] <= indices[entry]
    for row in range(1, len(indptr) - 1):
        if 0 < indptr[row] < indptr[row + 1]:
            falls -= indices[indptr[row]] <= indices[indptr[row] - 1]
    return invalid, zero or falls > 0


def csr_view(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """Wrap existing arrays; SciPy's constructor would copy any that is a small slice of a large one."""
    block = sparse.csr_array(shape, dtype=np.int32)
    block.data, block.indices, block.indptr = data, indices, indptr
    return block


def with_values(block: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
    """Return a matrix with the block's pattern of non-zeros, without copying it."""
    return csr_view(values, block.indices, block.indptr, block.shape)


def per_entry(block: sparse.csr_array, per_cell: np.ndarray) -> np.ndarray:
    """Repeat each cell's value for each of its non-zeros."""
    return np.repeat(per_cell, np.diff(block.indptr))


def _entries(piece: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the values, column indices and row pointers of the CSR form."""
    if sparse.issparse(piece):
        piece = piece.tocsr()
        values, columns, indptr = piece.data, piece.indices, piece.indptr
    else:  # several times faster than SciPy's conversion, and it accepts float16
        piece = np.asarray(piece)
        flat = np.flatnonzero(piece != 0)
        indptr = np.searchsorted(flat, np.arange(len(piece) + 1) * piece.shape[1])
        values, columns = piece.ravel()[flat], flat - np.repeat(np.arange(len(piece)) * piece.shape[1], np.diff(indptr))
    return values, columns.astype(np.int32, copy=False), indptr.astype(np.int32)


def _refuse_faults(block: sparse.csr_array, first_row: int, fractional: np.ndarray) -> None:
    values = block.data
    faults = [
        (np.isnan(values), "a missing value", "Use 0 only where it stands for no molecules."),
        (np.isinf(values), "an infinite value", "A division by zero upstream is the usual cause."),
        (values < 0, "a negative value", "The data look scaled or regressed."),
        ((values != np.round(values)) & ~fractional[block.indices], "a fraction", _FRACTIONS),
        (values > MAX_COUNT, "too large a count", f"The largest supported count is {MAX_COUNT:,}."),
    ]
    for found, fault, cause in faults:
        if found.any():
            entry = found.argmax()
            row, column = first_row + np.searchsorted(block.indptr, entry, side="right") - 1, block.indices[entry]
            raise NotCountsError(f"holds {fault} ({values[entry]:.10g} in row {row}, column {column}). {cause}")

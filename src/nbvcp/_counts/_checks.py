"""Turn a piece of a matrix into canonical counts, or say why it holds none."""

from typing import NamedTuple, Protocol

import numba
import numpy as np
from scipy import sparse

from .._base._types import Matrix
from ._csr import csr_view, is_sparse, with_values

# Some rows of a matrix, in memory but not yet checked.
type Piece = Matrix

MAX_COUNT = 100_000_000  # far above any real count, and far enough below the largest int32
_FRACTIONS = (
    "The data look normalised or log-transformed. If they are estimated counts instead (SoupX, DecontX, alevin, "
    "kallisto), call `nv.pp.round_counts` first."
)


class NotCountsError(ValueError):
    """The matrix holds a value that is not a UMI count."""


class Converter(Protocol):
    """Turns a piece into a block, as `as_block` does."""

    def __call__(self, piece: Piece, first_row: int, *, checked: bool = False) -> sparse.csr_array: ...


class _Fault(NamedTuple):
    entries: np.ndarray  # a mask of those that have it
    name: str
    advice: str


def as_block(
    piece: Piece, first_row: int, *, checked: bool = False, fractional: np.ndarray | bool = False
) -> sparse.csr_array:
    """Return `piece` as CSR with int32 counts, sorted unique indices and no stored zeros.

    The result may share its indices with `piece`, which is never changed.
    `checked` promises that an earlier pass found the piece to be in that form already, but for its dtype.
    `fractional` marks the columns that may hold fractions. A block that has any comes back as float64.
    """
    block = as_csr(piece)
    values = block.data
    if checked:
        block.data = values.astype(np.int32, copy=False)
        return block
    if values.dtype not in (np.int32, np.float32, np.float64):  # three compiled kernels serve every dtype
        values = values.astype(np.float64)
    block.data = np.empty(len(values), dtype=np.int32)
    invalid, untidy = _inspect(values, block.indices, block.indptr, block.data)
    if invalid:
        block = with_values(block, values.astype(np.float64))
        _refuse_faults(block, first_row, np.broadcast_to(fractional, block.shape[1]))
    if untidy:
        block = block.copy()
        block.sum_duplicates()
        block.eliminate_zeros()
    return block


def as_csr(piece: Piece) -> sparse.csr_array:
    """Return a new CSR matrix with int32 indices and the values as they are. It may share arrays with `piece`."""
    stored = piece.tocsr() if is_sparse(piece) else _non_zeros(np.asarray(piece))
    indices = stored.indices.astype(np.int32, copy=False)
    return csr_view(stored.data, indices, stored.indptr.astype(np.int32), stored.shape)


def _non_zeros(dense: np.ndarray) -> sparse.csr_array:
    """Convert several times faster than SciPy does, and accept float16."""
    n_rows, n_columns = dense.shape
    flat = np.flatnonzero(dense != 0)
    row_starts = np.arange(n_rows + 1) * n_columns
    indptr = np.searchsorted(flat, row_starts)
    columns = flat - np.repeat(row_starts[:-1], np.diff(indptr))
    return csr_view(dense.ravel()[flat], columns, indptr, dense.shape)


@numba.njit(nogil=True, cache=True)
def _inspect(values: np.ndarray, indices: np.ndarray, indptr: np.ndarray, counts: np.ndarray) -> tuple[bool, bool]:
    """Fill `counts`, and tell whether any value is not a count, and whether any is zero or out of order.

    The long loops never stop early, so that they are vectorised.
    """
    invalid = False
    has_zero = False
    for entry in range(len(values)):
        value = values[entry]
        in_range = (value >= 0) & (value <= MAX_COUNT)
        count = np.int32(value) if in_range else np.int32(0)
        counts[entry] = count
        invalid |= count != value
        has_zero |= value == 0

    # Indices may fall only where a row begins.
    falls = 0
    for entry in range(len(indices) - 1):
        falls += 1 if indices[entry + 1] <= indices[entry] else 0
    allowed_falls = 0
    for row in range(1, len(indptr) - 1):
        first = indptr[row]
        if 0 < first < indptr[row + 1] and indices[first] <= indices[first - 1]:
            allowed_falls += 1
    return invalid, has_zero or falls > allowed_falls


def _refuse_faults(block: sparse.csr_array, first_row: int, fractional: np.ndarray) -> None:
    values = block.data
    forbidden_fraction = (values != np.round(values)) & ~fractional[block.indices]
    faults = [
        _Fault(np.isnan(values), "a missing value", "Use 0 only where it stands for no molecules."),
        _Fault(np.isinf(values), "an infinite value", "A division by zero upstream is the usual cause."),
        _Fault(values < 0, "a negative value", "The data look scaled or regressed."),
        _Fault(forbidden_fraction, "a fraction", _FRACTIONS),
        _Fault(values > MAX_COUNT, "too large a count", f"The largest supported count is {MAX_COUNT:,}."),
    ]
    for fault in faults:
        if fault.entries.any():
            entry = fault.entries.argmax()
            row = first_row + np.searchsorted(block.indptr, entry, side="right") - 1
            place = f"row {row}, column {block.indices[entry]}"
            raise NotCountsError(f"holds {fault.name} ({values[entry]:.10g} in {place}). {fault.advice}")

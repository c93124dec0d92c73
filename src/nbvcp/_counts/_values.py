"""Questions about a matrix that need not hold counts. Each pass first recodes the values as whole numbers."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse

from .._base._types import Matrix
from ._checks import Piece, as_block, as_csr
from ._csr import csr_view, with_values
from ._interface import Summary
from ._open import is_dask, open_with

_COUNT = 1
_NOT_A_COUNT = -1


def values_in(rows: Matrix) -> sparse.csr_array:
    """Bring a few rows of any matrix into memory as float32, with sorted unique indices and no stored zeros."""
    stored = as_csr(rows.compute() if is_dask(rows) else rows)
    block = csr_view(stored.data.astype(np.float32), stored.indices.copy(), stored.indptr, stored.shape)
    block.sum_duplicates()
    block.eliminate_zeros()
    return block


def row_kinds(matrix: Matrix, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which rows hold counts in these columns, and which hold other values. Empty rows are in neither."""

    def tally(kinds: sparse.csr_array) -> Summary:
        counts = with_values(kinds, (kinds.data == _COUNT).astype(np.int64))
        others = with_values(kinds, (kinds.data == _NOT_A_COUNT).astype(np.int64))
        return Summary({"counts": counts @ columns, "others": others @ columns}, {})

    found = open_with(matrix, _as_kinds).reduce(tally).cells
    has_counts = found["counts"] > 0
    has_others = found["others"] > 0
    return has_counts & ~has_others, has_others


def fingerprint(matrix: Matrix, values: Callable[[sparse.csr_array, slice], np.ndarray] | None = None) -> np.ndarray:
    """Return a number for each row that any change of a value changes, whatever the container and the dtype.

    With `values(block, rows)`, it is that of the layer that this would make of the counts, which is never built.
    """
    direction = np.random.default_rng(0).integers(2**62, size=matrix.shape[1])  # products wrap around, and stay exact
    bits = open_with(matrix, _as_bits if values is None else partial(_as_bits_of_layer, values))
    return bits.reduce(lambda block: Summary({"rows": block @ direction}, {})).cells["rows"]


def _as_kinds(piece: Piece, first_row: int, *, checked: bool = False) -> sparse.csr_array:
    """Recode each value as a positive count, a zero, or not a count."""
    stored = as_csr(piece)
    is_count = (stored.data >= 0) & (stored.data == np.round(stored.data))
    kinds = np.full(len(stored.data), _NOT_A_COUNT, dtype=np.int32)
    kinds[is_count] = _COUNT
    kinds[stored.data == 0] = 0
    return with_values(stored, kinds)


def _as_bits(piece: Piece, first_row: int, *, checked: bool = False) -> sparse.csr_array:
    """Recode each value as the bits that it has as a float32."""
    stored = as_csr(piece)
    return with_values(stored, stored.data.astype(np.float32, copy=False).view(np.int32))


def _as_bits_of_layer(
    values: Callable[[sparse.csr_array, slice], np.ndarray], piece: Piece, first_row: int, *, checked: bool = False
) -> sparse.csr_array:
    block = as_block(piece, first_row, fractional=True)
    rows = slice(first_row, first_row + block.shape[0])
    return _as_bits(with_values(block, values(block, rows)), first_row)

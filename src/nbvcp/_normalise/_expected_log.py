"""L(u, q) = E log(1 + Binomial(u, q)), the log count that a cell would show on average at q times its depth.

    L(u, q) = ∫ [1 - (1 - q (1 - exp(-t)))^u] exp(-t) / t dt,   over t > 0

The integral is a polynomial in q, so it goes on past q = 1 and stays unbiased there. Up to q = 2 it also rises
with u. Further out it would oscillate, so its base is clamped, which trades bias for order.
"""

from typing import NamedTuple

import numba
import numpy as np
from scipy import sparse

# The trapezoid rule in log t, whose error falls exponentially with the step: 1e-9 here.
_STEP = 0.47
_T = np.exp(3.4 - _STEP * np.arange(64))  # from t = 30, where exp(-t) has vanished, to far below 1 / MAX_COUNT
_WEIGHTS = _STEP * np.exp(-_T)
_LOST = -np.expm1(-_T)  # 1 - exp(-t)
_TABULATED = 128  # counts, as a power of two; the few larger ones are computed as they come


class _Scratch(NamedTuple):
    """A value for each node of the integral. The kernels are handed these, so that they allocate nothing."""

    base: np.ndarray  # 1 - q (1 - exp(-t))
    power: np.ndarray  # of the base
    copy: np.ndarray


def _new_scratch() -> _Scratch:
    return _Scratch(*np.empty((3, len(_T))))


class ExpectedLog:
    """L for any block whose cells' ratios are among those given. Cells of equal depth share a row of a table."""

    def __init__(self, ratios: np.ndarray) -> None:
        self._ratios = np.unique(ratios)
        self._table = np.zeros((len(self._ratios), _TABULATED), dtype=np.float32)
        _tabulate(self._ratios, self._table, _new_scratch())

    def __call__(self, block: sparse.csr_array, ratio: np.ndarray) -> np.ndarray:
        """Return L for each non-zero, given each row's q."""
        values = np.empty(block.nnz, dtype=np.float32)
        rows = np.searchsorted(self._ratios, ratio)
        _look_up(block.data, block.indptr, rows, self._ratios, self._table, _new_scratch(), values)
        return values


def expected_log(block: sparse.csr_array, ratio: np.ndarray) -> np.ndarray:
    """Return L for each non-zero of one block."""
    return ExpectedLog(ratio)(block, ratio)


@numba.njit(nogil=True, cache=True, fastmath=True)
def _start(q: float, base: np.ndarray, power: np.ndarray) -> None:
    """Set the integrand's base at each node, and its zeroth power."""
    lowest = -min(1.0, (2 / q) ** 4)  # the clamp: idle up to q = 2, then rising to 0 fast enough to keep L monotone
    for node in range(len(base)):
        base[node] = max(1 - q * _LOST[node], lowest)
        power[node] = 1.0


@numba.njit(nogil=True, cache=True, fastmath=True)
def _multiply(power: np.ndarray, factor: np.ndarray) -> float:
    """Multiply `power` in place, and return the integral of one minus it."""
    integral = 0.0
    for node in range(len(power)):
        product = power[node] * factor[node]
        power[node] = product if abs(product) > 1e-100 else 0.0  # subnormal numbers are slow
        integral += _WEIGHTS[node] * (1 - product)
    return integral


@numba.njit(nogil=True, cache=True)
def _tabulate(ratios: np.ndarray, table: np.ndarray, scratch: _Scratch) -> None:
    base, power, _ = scratch
    for row in range(len(ratios)):
        _start(ratios[row], base, power)
        for count in range(1, _TABULATED):
            table[row, count] = _multiply(power, base)


@numba.njit(nogil=True, cache=True)
def _look_up(
    data: np.ndarray,
    indptr: np.ndarray,
    rows: np.ndarray,
    ratios: np.ndarray,
    table: np.ndarray,
    scratch: _Scratch,
    values: np.ndarray,
) -> None:
    for cell in range(len(rows)):
        # Unsigned indices spare Numba's test for negative ones.
        row = np.uint32(rows[cell])
        first = np.uint32(indptr[cell])
        last = np.uint32(indptr[cell + 1])
        bits = np.int32(0)  # the counts' bitwise or, which shows without a branch whether any is beyond the table
        for entry in range(first, last):
            values[entry] = table[row, np.uint32(data[entry] & (_TABULATED - 1))]
            bits |= data[entry]
        if bits < _TABULATED:
            continue
        for entry in range(first, last):
            if data[entry] >= _TABULATED:
                values[entry] = _beyond_table(np.int64(data[entry]), ratios[row], scratch)


@numba.njit(inline="always")
def _beyond_table(count: np.int64, q: float, scratch: _Scratch) -> float:
    """Return L for one large count, by exponentiation by squaring."""
    base, power, copy = scratch
    _start(q, base, power)
    integral = 0.0
    while count:
        if count & 1:
            integral = _multiply(power, base)
        for node in range(len(base)):
            copy[node] = base[node]
        _multiply(base, copy)
        count >>= 1
    return integral

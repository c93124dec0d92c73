"""L(u, q) = E log(1 + Binomial(u, q)), the log count that a cell would show on average at q times its depth.

    L(u, q) = ∫ [1 - (1 - q (1 - exp(-t)))^u] exp(-t) / t dt,   over t > 0

The integral is a polynomial in q, so it goes on past q = 1 and stays unbiased there. Up to q = 2 it also rises
with u. Further out it would oscillate, so its base is clamped, which trades bias for order.
"""

import numba
import numpy as np
from scipy import sparse

# The trapezoid rule in log t, whose error falls exponentially with the step: 1e-9 here.
_STEP = 0.47
_T = np.exp(3.4 - _STEP * np.arange(64))
_WEIGHTS = _STEP * np.exp(-_T)
_LOST = -np.expm1(-_T)
_LARGEST_TABULATED = 1024


def expected_log(block: sparse.csr_array, ratio: np.ndarray) -> np.ndarray:
    """Return L for each non-zero, given each row's q."""
    values = np.empty(block.nnz, dtype=np.float32)
    _fill(
        block.data, block.indptr, ratio, _WEIGHTS, _LOST, np.empty((29, len(_T))), np.empty(_LARGEST_TABULATED), values
    )
    return values


@numba.njit(nogil=True, cache=True, fastmath=True)
def _multiply(power: np.ndarray, factor: np.ndarray, out: np.ndarray, weights: np.ndarray) -> float:
    """Set `out` to the product, and return the integral of one minus it."""
    integral = 0.0
    for node in range(len(weights)):
        product = power[node] * factor[node]
        out[node] = product if abs(product) > 1e-100 else 0.0  # subnormal numbers are slow
        integral += weights[node] * (1 - product)
    return integral


@numba.njit(nogil=True, cache=True, fastmath=True)
def _fill(
    data: np.ndarray,
    indptr: np.ndarray,
    ratio: np.ndarray,
    weights: np.ndarray,
    lost: np.ndarray,
    scratch: np.ndarray,
    table: np.ndarray,
    values: np.ndarray,
) -> None:
    # Row b of the scratch holds the base to the power 2^b.
    base, ones, power = scratch[0], scratch[-1], scratch[-2]
    for row in range(len(ratio)):
        counts, out = data[indptr[row] : indptr[row + 1]], values[indptr[row] : indptr[row + 1]]
        lowest = -min(1.0, (2 / ratio[row]) ** 4)
        for node in range(len(weights)):
            base[node], ones[node] = max(1 - ratio[row] * lost[node], lowest), 1.0
        # Tabulate the small counts, as far as the row is long enough to repay it.
        tabulated = min(4 + len(counts) // 32, len(table))
        table[1] = _multiply(ones, base, power, weights)
        for count in range(2, tabulated):
            table[count] = _multiply(power, base, power, weights)
        squared = 0
        for entry in range(len(counts)):
            count = counts[entry]
            if count < tabulated:
                out[entry] = table[np.uint32(count)]
                continue
            product, bit = ones, 0
            while count >> bit:
                if bit > squared:
                    _multiply(scratch[squared], scratch[squared], scratch[bit], weights)
                    squared = bit
                if count >> bit & 1:
                    out[entry] = _multiply(product, scratch[bit], power, weights)
                    product = power
                bit += 1

"""The exponential and the logarithm in float32, for Numba loops.

Numba's own call the C library for one number at a time. These are plain arithmetic, which the compiler runs on 8 or 16
numbers at once. Their error is that of float32.
"""

import numba
import numpy as np

# For loops that must be vectorised: sums may be reordered, and division by zero need not be caught.
vectorised = numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
_inlined = numba.njit(fastmath=True, error_model="numpy", inline="always")

f32 = np.float32
_LOG_2 = f32(np.log(2))
_LARGEST_EXPONENT = f32(40)  # products of two such values, or of their inverses, still fit in a float32
_MANTISSA_BITS = 23
_BITS_OF_ONE = 127 << _MANTISSA_BITS
_BITS_OF_ROOT_HALF = 0x3F3504F3  # of √½, so that the mantissa m lies between √½ and √2


@_inlined
def exp(x: np.float32) -> np.float32:
    """Return 2^n exp(y), with a whole n and so small a y that Taylor's series serves. `x` is clipped to ±40."""
    x = min(max(x, -_LARGEST_EXPONENT), _LARGEST_EXPONENT)
    n = np.floor(x * (f32(1) / _LOG_2) + f32(0.5))
    y = x - n * _LOG_2
    series = f32(1 / 24) + y * (f32(1 / 120) + y * f32(1 / 720))
    series = f32(1) + y * (f32(1) + y * (f32(1 / 2) + y * (f32(1 / 6) + y * series)))
    power_of_two = np.int32((np.int32(n) << _MANTISSA_BITS) + _BITS_OF_ONE).view(np.float32)
    return series * power_of_two


@_inlined
def log(x: np.float32) -> np.float32:
    """Return n log 2 + log m, with m so near 1 that the series of 2 artanh((m - 1) / (m + 1)) serves."""
    bits = f32(x).view(np.int32)
    n = np.int32(np.int32(bits - _BITS_OF_ROOT_HALF) >> _MANTISSA_BITS)
    m = np.int32(bits - (n << _MANTISSA_BITS)).view(np.float32)
    y = (m - f32(1)) / (m + f32(1))
    square = y * y
    series = f32(2) + square * (f32(2 / 3) + square * (f32(2 / 5) + square * f32(2 / 7)))
    return f32(n) * _LOG_2 + y * series


@_inlined
def ordered_bits(positive: np.float32) -> np.int32:
    """Return an integer that orders as the number does. Only a maximum of integers is vectorised."""
    return f32(positive).view(np.int32)


@vectorised
def dot(first: np.ndarray, second: np.ndarray) -> np.float32:
    """Return the inner product of two short vectors, for which a call of BLAS would cost more than the work."""
    total = f32(0)
    for i in range(len(first)):
        total += first[i] * second[i]
    return total

"""Log-gamma and digamma for positive arguments, by Stirling's series.

Most of a step is spent in these and their derivatives, which run up to 15 times slower in JAX's own versions.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

_SHIFT = 8  # Γ(x) is found from Γ(x + 8), where the series below is good to 1e-13
_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)  # B[2k] / (2k (2k - 1)), from k = 1


class _Rising(NamedTuple):
    """The rising factorial Γ(x + shift) / Γ(x), and its first two derivatives."""

    product: jax.Array
    slope: jax.Array
    curvature: jax.Array


@jax.custom_jvp
@jax.jit
def gammaln(x: jax.Array) -> jax.Array:
    """Return log Γ(x)."""
    y = x + _SHIFT
    stirling = (y - 0.5) * jnp.log(y) - y + math.log(2 * math.pi) / 2 + _series(1 / y, 0)
    return stirling - jnp.log(_rising(x).product)


@jax.custom_jvp
@jax.jit
def digamma_minus_log(x: jax.Array) -> jax.Array:
    """Return ψ(x) - log x, without the cancellation that subtracting them would suffer for large x."""
    inverse = 1 / (x + _SHIFT)
    product, slope, _ = _rising(x)
    return jnp.log1p(_SHIFT / x) - inverse / 2 + _series(inverse, 1) - slope / product


@jax.jit
def _trigamma(x: jax.Array) -> jax.Array:
    inverse = 1 / (x + _SHIFT)
    product, slope, curvature = _rising(x)
    return (1 + inverse / 2) * inverse + _series(inverse, 2) + (slope**2 - curvature * product) / product**2


def _rising(x: jax.Array) -> _Rising:
    """Apply the product rule, factor by factor. Sums of 1 / (x + k) would compile one kernel for each term."""
    rising = _Rising(x, jnp.ones_like(x), jnp.zeros_like(x))
    for step in range(1, _SHIFT):
        rising = _Rising(
            product=rising.product * (x + step),
            slope=rising.slope * (x + step) + rising.product,
            curvature=rising.curvature * (x + step) + 2 * rising.slope,
        )
    return rising


def _series(inverse: jax.Array, derivative: int) -> jax.Array:
    """Evaluate a derivative of Σ c[k] / y^(2k + 1) by Horner's rule, given 1 / y."""
    total = jnp.zeros_like(inverse)
    for k, coefficient in reversed(list(enumerate(_SERIES))):
        total = total * inverse**2 + coefficient * math.perm(2 * k + derivative, derivative)
    return (-1) ** derivative * total * inverse ** (1 + derivative)


gammaln.defjvps(lambda tangent, _, x: tangent * (digamma_minus_log(x) + jnp.log(x)))
digamma_minus_log.defjvps(lambda tangent, _, x: tangent * (_trigamma(x) - 1 / x))

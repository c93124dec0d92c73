"""The ELBO of any model under a mean-field guide of Gamma and Beta factors, without sampling.

Each variable is replaced by three values with the Gauss-Hermite weights. The middle one is about its median. The outer
two give it its expected sufficient statistics: x and log x for a Gamma, log x and log(1 - x) for a Beta. The weighted
mean of the model's own log density is then exact for the priors, the guide's entropy and every log term of the
likelihood, and right to fourth order in the posterior's width for the rest.

All elements of a site move together. That is valid if they meet in the likelihood only through sums.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.infer.util import log_density

from ._program import Inputs, NumPyroFunction, at_means
from ._special import digamma_minus_log, gammaln

_WEIGHTS = np.array([1, 4, 1]) / 6
# Between these, log x and log(1 - x) and their gradients are still finite.
_SMALLEST = 1e-100
_LARGEST = 1 - 1e-15


def mean_field_elbo[InputsT: Inputs](
    model: NumPyroFunction[InputsT], guide: NumPyroFunction[InputsT], inputs: InputsT
) -> Array:
    """Average log p - log q over every combination of the sites' three values."""
    trace = handlers.trace(at_means(guide)).get_trace(inputs)
    sites = {name: site["fn"] for name, site in trace.items() if site["type"] == "sample"}
    unmasked = [getattr(distribution, "base_dist", distribution) for distribution in sites.values()]
    points = [distribution.points() for distribution in unmasked]

    def density(function: NumPyroFunction[InputsT], *values: Array) -> Array:
        total, _ = log_density(function, (inputs,), {}, dict(zip(sites, values, strict=True)))
        return total

    # With one `vmap` for each site, a term is computed only for the values of the sites that it involves.
    log_joint: Callable[..., Array] = partial(density, model)
    for mapped in sites:
        log_joint = jax.vmap(log_joint, [0 if name == mapped else None for name in sites])
    expected_log_joint = log_joint(*points)
    for _ in sites:
        expected_log_joint = expected_log_joint @ _WEIGHTS
    # The guide is a sum over the sites, so it needs no combinations.
    expected_log_guide = jax.vmap(partial(density, guide))(*points) @ _WEIGHTS
    return expected_log_joint - expected_log_guide


class Gamma(dist.Gamma):
    """NumPyro's distribution, with its three values and a density that compiles and runs faster."""

    def log_prob(self, value: Array) -> Array:
        shape = self.concentration
        rate = self.rate
        return (shape - 1) * jnp.log(value) - rate * value + shape * jnp.log(rate) - gammaln(shape)

    def points(self) -> Array:
        log_ratio = digamma_minus_log(self.concentration)  # of the geometric mean to the mean
        # In units of the mean. The outer values have the mean 1 + excess, and this product.
        excess = -2 * jnp.expm1(2 * log_ratio / 3)
        log_product = 10 * log_ratio / 3
        high = 1 + excess + jnp.sqrt(excess * (2 + excess) - jnp.expm1(log_product))
        low = jnp.exp(log_product) / high
        middle = 1 - excess / 2
        return self.mean * (jnp.stack([low, middle, high]) + _SMALLEST)


class Beta(dist.Beta):
    """Likewise. NumPyro's own density takes seconds to compile."""

    def log_prob(self, value: Array) -> Array:
        a = self.concentration1
        b = self.concentration0
        of_a, of_b, of_sum = gammaln(jnp.stack([a, b, a + b]))
        return (a - 1) * jnp.log(value) + (b - 1) * jnp.log1p(-value) - of_a - of_b + of_sum

    def points(self) -> Array:
        a = self.concentration1
        b = self.concentration0
        shapes = jnp.stack([a, b, a + b])
        # Arrays of two rows are for x and 1 - x. The log ratios are those of a Gamma with each shape.
        means = shapes[:2] / shapes[2]
        log_ratios = digamma_minus_log(shapes)
        log_ratio_of_parts = log_ratios[:2]
        log_ratio_of_sum = log_ratios[2]
        log_norm = jnp.log1p((means * jnp.expm1(2 * log_ratio_of_parts / 3)).sum(0))
        middle = means * jnp.exp(2 * log_ratio_of_parts / 3 - log_norm)

        # The outer values need geometric means g of x and h of 1 - x, so they solve x² - (1 + g² - h²) x + g² = 0.
        log_outer = log_ratio_of_parts + 3 * (log_norm - log_ratio_of_sum)  # of g and h over the middle's x and 1 - x
        g = middle[0] * jnp.exp(log_outer[0])
        gap = -(middle * jnp.expm1(log_outer)).sum(0)  # 1 - g - h
        excess = gap * (1 - g - gap / 2)  # of the outer values' mean over g
        high = g + excess + jnp.sqrt(excess * (excess + 2 * g))
        low = g**2 / high
        return jnp.clip(jnp.stack([low, middle[0], high]), _SMALLEST, _LARGEST)

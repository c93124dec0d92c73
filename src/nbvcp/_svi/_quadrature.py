"""The ELBO of any model under a mean-field guide of Gamma and Beta factors, without sampling.

Each variable is replaced by three values with the Gauss-Hermite weights. The middle one is about its median. The outer
two give it its expected sufficient statistics: x and log x for a Gamma, log x and log(1 - x) for a Beta. The weighted
mean of the model's own log density is then exact for the priors, the guide's entropy and every log term of the
likelihood, and right to fourth order in the posterior's width for the rest.

All elements of a site move together. That is valid if they meet in the likelihood only through sums.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.infer.util import log_density

from ._program import at_means
from ._special import digamma_minus_log, gammaln

_WEIGHTS = np.array([1, 4, 1]) / 6
_SMALLEST, _LARGEST = 1e-100, 1 - 1e-15  # values whose logs, and the gradients of those, are still finite


def mean_field_elbo(model: Callable[[Any], None], guide: Callable[[Any], None], data: Any) -> Array:
    """Average log p - log q over every combination of the sites' three values."""
    sites = [site for site in handlers.trace(at_means(guide)).get_trace(data).values() if site["type"] == "sample"]

    points = [getattr(site["fn"], "base_dist", site["fn"]).points() for site in sites]  # without any mask

    def density_of(program: Callable[[Any], None]) -> Callable[..., Array]:
        names = [site["name"] for site in sites]
        return lambda *values: log_density(program, (data,), {}, dict(zip(names, values, strict=True)))[0]

    # With one `vmap` for each site, a term is computed only for the values of the sites that it involves.
    log_joint = density_of(model)
    for mapped in sites:
        log_joint = jax.vmap(log_joint, [0 if site is mapped else None for site in sites])
    expected = log_joint(*points)
    for _ in sites:
        expected = expected @ _WEIGHTS
    return expected - jax.vmap(density_of(guide))(*points) @ _WEIGHTS


class Gamma(dist.Gamma):
    """NumPyro's distribution, with its three values and a density that compiles and runs faster."""

    def log_prob(self, value: Any) -> Array:
        shape, rate = self.concentration, self.rate
        return (shape - 1) * jnp.log(value) - rate * value + shape * jnp.log(rate) - gammaln(shape)

    def points(self) -> Array:
        log_ratio = digamma_minus_log(self.concentration)  # of the geometric mean to the mean
        # In units of the mean. The outer values have the mean 1 + excess, and this product.
        excess, log_product = -2 * jnp.expm1(2 * log_ratio / 3), 10 * log_ratio / 3
        high = 1 + excess + jnp.sqrt(excess * (2 + excess) - jnp.expm1(log_product))
        return self.mean * (jnp.stack([jnp.exp(log_product) / high, 1 - excess / 2, high]) + _SMALLEST)


class Beta(dist.Beta):
    """Likewise. NumPyro's own density takes seconds to compile."""

    def log_prob(self, value: Any) -> Array:
        a, b = self.concentration1, self.concentration0
        of_a, of_b, of_sum = gammaln(jnp.stack([a, b, a + b]))
        return (a - 1) * jnp.log(value) + (b - 1) * jnp.log1p(-value) - of_a - of_b + of_sum

    def points(self) -> Array:
        a, b = self.concentration1, self.concentration0
        shapes = jnp.stack([a, b, a + b])
        means, log_ratios = shapes[:2] / shapes[2], digamma_minus_log(shapes)  # of x and 1 - x, and as for the Gamma
        log_norm = jnp.log1p((means * jnp.expm1(2 * log_ratios[:2] / 3)).sum(0))
        middle = means * jnp.exp(2 * log_ratios[:2] / 3 - log_norm)
        # The outer values need geometric means g of x and h of 1 - x, so they solve x² - (1 + g² - h²) x + g² = 0.
        log_outer = log_ratios[:2] + 3 * (log_norm - log_ratios[2])  # of g and h over the middle's x and 1 - x
        g, gap = middle[0] * jnp.exp(log_outer[0]), -(middle * jnp.expm1(log_outer)).sum(0)  # 1 - g - h
        excess = gap * (1 - g - gap / 2)  # of the outer values' mean over g
        high = g + excess + jnp.sqrt(excess * (excess + 2 * g))
        return jnp.clip(jnp.stack([g**2 / high, middle[0], high]), _SMALLEST, _LARGEST)

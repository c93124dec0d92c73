"""Expectations under Gamma and Beta guides without sampling."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from ._special import digamma, gammaln


class Marginal(NamedTuple):
    """A variable's distribution, as much as the likelihood needs of it: Gauss nodes and the expected log."""

    nodes: Array  # along the first axis
    weights: Array
    log: Array

    @property
    def mean(self) -> Array:
        return (self.nodes * self.weights).sum(0)

    @property
    def log_error(self) -> Array:
        """What the nodes miss of the expected log."""
        return self.log - (jnp.log(self.nodes) * self.weights).sum(0)


def point(value: Any) -> Marginal:
    """Describe a known value, so that the same likelihood serves draws and expectations."""
    nodes = jnp.asarray(value)[None]
    return Marginal(nodes, jnp.ones_like(nodes), jnp.log(value))


def gamma_marginal(q: dist.Gamma) -> Marginal:
    """Describe a Gamma variable."""
    shape, rate = q.concentration, q.rate
    # The two-point Gauss-Laguerre rule.
    root = jnp.sqrt(shape + 1)
    nodes = jnp.stack([shape * root / (root + 1), shape + 1 + root]) / rate
    weights = jnp.stack([1 + 1 / root, shape / (root * (root + 1))]) / 2
    return Marginal(nodes, weights, digamma(shape) - jnp.log(rate))


def beta_marginals(q: dist.Beta) -> tuple[Marginal, Marginal]:
    """Describe a Beta variable and one minus it."""
    a, b = q.concentration1, q.concentration0
    total = a + b
    sd = jnp.sqrt(a * b / (total + 1)) / total
    half_skew = (b - a) / (total * (total + 2) * sd)
    # The two-point Gauss rule, which matches the mean, the variance and the skew.
    root = jnp.sqrt(1 + half_skew**2)
    offsets = sd * jnp.stack([half_skew - root, half_skew + root])
    weights = jnp.stack([root + half_skew, root - half_skew]) / (2 * root)
    log_a, log_b, log_total = digamma(jnp.stack([a, b, total]))
    return Marginal(a / total + offsets, weights, log_a - log_total), Marginal(
        b / total - offsets, weights, log_b - log_total
    )


def gamma_divergence(q: dist.Gamma, prior: dist.Gamma, x: Marginal) -> Array:
    """Return KL(q ‖ prior). NumPyro's own would repeat the special functions that `x` holds."""
    return _gamma_log_density(q, x) - _gamma_log_density(prior, x)


def beta_divergence(q: dist.Beta, prior: dist.Beta, x: Marginal, complement: Marginal) -> Array:
    """Return KL(q ‖ prior). NumPyro's own takes seconds to compile."""
    return beta_log_density(q, x.log, complement.log) - beta_log_density(prior, x.log, complement.log)


def beta_log_density(beta: dist.Beta, log_x: Array, log_complement: Array) -> Array:
    """Return the log density from the logs of a value and of one minus it, or its mean from their means."""
    a, b = beta.concentration1, beta.concentration0
    log_a, log_b, log_total = gammaln(jnp.stack([a, b, a + b]))
    return (a - 1) * log_x + (b - 1) * log_complement - log_a - log_b + log_total


def _gamma_log_density(gamma: dist.Gamma, x: Marginal) -> Array:
    shape, rate = gamma.concentration, gamma.rate
    return (shape - 1) * x.log - rate * x.mean + shape * jnp.log(rate) - gammaln(shape)

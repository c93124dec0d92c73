"""The factor model as a NumPyro program, its noise-free ELBO, and the natural-gradient steps of SVI.

Given the genes, cells are independent, and given the cells, genes are. So SVI updates one of the two at a time, on a
slab of the matrix, and the natural gradient of each cell or gene is a small Newton step.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.example_libraries.optimizers import Optimizer
from jax.nn import sigmoid, softplus
from numpyro import handlers
from numpyro.infer import SVI

from ..._svi._program import Params, Program, QuadratureELBO, at_means
from ._state import Cells, Gaussian, Genes

_LONGEST_STEP = 3.0  # in any log mean; further out, the curvature no longer holds
_LONGEST_BIAS_STEP = 1.0
_ROUNDING = 1e-5  # added to a Hessian's diagonal, so that it stays positive definite in float32


class Data(NamedTuple):
    """A slab of the matrix, with the current posterior."""

    cells: Cells
    z: Gaussian
    genes: Genes


@dataclass
class Uncertain:
    """Stands in for an array when the model is run on the guide's moments. Operands must be independent."""

    mean: Array
    var: Array

    def __getitem__(self, index: Any) -> "Uncertain":
        return Uncertain(self.mean[index], self.var[index])

    def __add__(self, other: Any) -> "Uncertain":
        if isinstance(other, Uncertain):
            return Uncertain(self.mean + other.mean, self.var + other.var)
        return Uncertain(self.mean + other, self.var)

    def __matmul__(self, other: "Uncertain") -> "Uncertain":
        variance = jnp.hstack([self.mean**2 + self.var, self.var]) @ jnp.vstack([other.var, other.mean**2])
        return Uncertain(self.mean @ other.mean, variance)

    def transpose(self) -> "Uncertain":
        return Uncertain(self.mean.T, self.var.T)


class NegativeBinomial(dist.Distribution):
    """Counts with shape `r` and these log odds. The density leaves out the coefficient, a constant for a given `r`."""

    support = dist.constraints.nonnegative_integer

    def __init__(self, r: Any, log_odds: Any) -> None:
        self.r = r
        self.log_odds = log_odds if isinstance(log_odds, Uncertain) else Uncertain(log_odds, jnp.zeros_like(log_odds))
        super().__init__(self.log_odds.mean.shape)

    def log_prob(self, value: Any) -> Array:
        return _expected_log_prob(value, self.r, self.log_odds.mean, self.log_odds.var)

    def curvature(self, value: Any) -> Array:
        return _derivatives(value, self.r, self.log_odds.mean, self.log_odds.var)[1]


@jax.custom_jvp
def _expected_log_prob(count: Any, r: Any, mean: Array, var: Array) -> Array:
    """Bound the mean over normal log odds from below, as Knowles and Minka do. Without variance it is exact."""
    tilt = sigmoid(mean)
    return count * mean - (count + r) * (tilt**2 * var / 2 + softplus(mean + (0.5 - tilt) * var))


def _derivatives(count: Any, r: Any, mean: Array, var: Array) -> tuple[Array, Array]:
    """Return the bound's slope in the mean, and its curvature, which is -2 times its slope in the variance."""
    p = sigmoid(mean + (0.5 - sigmoid(mean)) * var)
    return count - (count + r) * p, (count + r) * p * (1 - p)


@_expected_log_prob.defjvp
def _tangent(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    slope, curvature = _derivatives(*primals)
    return _expected_log_prob(*primals), slope * tangents[2] - curvature / 2 * tangents[3]


def model(data: Data) -> None:
    """Draw factors, loadings and the batches' biases from their priors, and observe the counts."""
    cells, genes = data.cells, data.genes
    z = numpyro.sample("z", dist.Normal(jnp.zeros_like(data.z.mean), 1))
    w: Any = numpyro.sample("w", dist.Normal(0, genes.w_prior_sd))
    log_odds = z @ w[:, 1:].transpose() + w[:, 0] + (cells.log_size[:, None] - jnp.log(genes.r))
    if genes.b is not None:
        b: Any = numpyro.sample("b", dist.Normal(jnp.zeros_like(genes.b.mean), genes.b_prior_sd))
        log_odds += b.transpose()[cells.batch]
    numpyro.sample("counts", NegativeBinomial(genes.r, log_odds), obs=cells.counts)


def guide(data: Data) -> None:
    """Draw each variable from its own normal distribution."""
    for name, q in (("z", data.z), ("w", data.genes.w), ("b", data.genes.b)):
        if q is not None:
            mean, var = numpyro.param(f"{name}_mean", q.mean), numpyro.param(f"{name}_var", q.var)
            numpyro.sample(name, dist.Normal(mean, jnp.sqrt(var)))


def _sites(model: Any, guide: Any, data: Data) -> tuple[dict[str, Any], dict[str, Any]]:
    """Run the model on the guide's moments. Return its sites, and the guide's distributions."""
    drawn = handlers.trace(at_means(guide)).get_trace(data)
    q = {name: site["fn"] for name, site in drawn.items() if site["type"] == "sample"}
    moments = {name: Uncertain(normal.mean, normal.variance) for name, normal in q.items()}
    return handlers.trace(handlers.substitute(model, moments)).get_trace(data), q


def elbo_terms(model: Any, guide: Any, data: Data) -> dict[str, Array]:
    """Return each count's expected log probability, and minus each latent variable's divergence from its prior."""
    sites, q = _sites(model, guide, data)
    return {
        name: -dist.kl_divergence(q[name], site["fn"]) if name in q else site["fn"].log_prob(site["value"])
        for name, site in sites.items()
    }


def elbo(model: Any, guide: Any, data: Data) -> Any:
    """Return the ELBO."""
    return sum(terms.sum() for terms in elbo_terms(model, guide, data).values())


def _newton(name: str, gradient: Array, data: Data) -> tuple[Array, Array]:
    """Return the natural gradient of one site's means, shortened if need be, and the variances that are optimal."""
    sites, _ = _sites(model, guide, data)
    curvature, precision = sites["counts"]["fn"].curvature(data.cells.counts), 1 / sites[name]["fn"].variance
    if name == "b":
        var = 1 / (precision + jax.ops.segment_sum(curvature, data.cells.batch, gradient.shape[1]).T)
        return jnp.clip(var * gradient, -_LONGEST_BIAS_STEP, _LONGEST_BIAS_STEP), var
    design = data.genes.w.at(slice(None), slice(1, None))
    if name == "w":
        ones = jnp.ones_like(data.z.mean[:, :1])
        curvature, design = curvature.T, Gaussian(jnp.hstack([ones, data.z.mean]), jnp.hstack([0 * ones, data.z.var]))
    # All the Hessians are one product: of the curvature with the design's pairs of columns.
    size = gradient.shape[1]
    (first, second), pair = np.triu_indices(size), np.empty((size, size), dtype=int)
    pair[first, second] = pair[second, first] = np.arange(len(first))
    products = (design.mean.T[first] * design.mean.T[second]) @ curvature.T
    diagonal = (precision + curvature @ design.var).T + products[pair.diagonal()] * (1 + _ROUNDING)
    hessian = jnp.where(np.eye(size, dtype=bool)[..., None], diagonal, products[pair])
    step = _solve(hessian, gradient.T).T
    longest = jnp.abs(step @ design.mean.T).max(1, keepdims=True)
    return step * _LONGEST_STEP / jnp.maximum(longest, _LONGEST_STEP), 1 / diagonal.T


def _solve(matrices: Array, vectors: Array) -> Array:
    """Solve positive definite systems side by side, along the last axis, by Gauss-Jordan elimination.

    JAX's LAPACK solvers can deadlock when several threads call them at once.
    """

    def eliminate(k: int, system: Array) -> Array:
        row = system[k] / system[k, k]
        return jnp.where(jnp.arange(len(system))[:, None, None] == k, row, system - system[:, k, None] * row)

    return jax.lax.fori_loop(0, len(vectors), eliminate, jnp.concatenate([matrices, vectors[:, None]], axis=1))[:, -1]


class Step(NamedTuple):
    """The result of updating one site, with a row for each cell or gene."""

    posterior: Gaussian
    gain: Array  # in nats, to first order
    elbo: dict[str, Array] | None  # before the step; each site's terms, summed along its rows or else the updated ones


@partial(jax.jit, static_argnames=("name", "score"))
def step(data: Data, name: str, *, score: bool = False) -> Step:
    """Take one step of SVI on the site `name`."""

    def update(_step: Any, gradient: Params, _params: Any) -> Any:
        natural, var = _newton(name, gradient[f"{name}_mean"], data)
        return Gaussian(before.mean - natural, var), (natural * gradient[f"{name}_mean"]).sum(1) / 2

    before: Any = data.z if name == "z" else getattr(data.genes, name)
    newton = Optimizer(lambda params: params, update, lambda state: state)
    svi = SVI(model, guide, newton, QuadratureELBO(Program(model, guide, elbo, None)))  # type: ignore[arg-type]
    with at_means():
        state = svi.init(jax.random.key(0), data)
    posterior, gain = svi.update(state, data)[0].optim_state[1]
    if not score:
        return Step(posterior, gain, None)
    terms = elbo_terms(model, guide, data)
    terms["counts"] = terms["counts"] if name == "z" else terms["counts"].T
    # A product with ones is several times faster than a sum down the columns.
    return Step(posterior, gain, {site: values @ jnp.ones_like(values[0]) for site, values in terms.items()})

"""The models with a `p` for each gene, a gate, or both, as NumPyro programs.

Cells enter through their weights on a few nodes in log capture. Each gene's guide is one Gaussian block over
(logit gate, logit p, log mean), less what the variant lacks: `r` and `p` alone would be far too correlated.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.nn import log_sigmoid, sigmoid
from jax.scipy.special import logit
from numpyro import handlers
from numpyro.infer.util import log_density

from ..._svi._program import Params, Program
from ..._svi._quadrature import Beta, Gamma
from ..._svi._special import gammaln
from ._cells import capture_terms

_LEAST_CURVATURE = 0.4  # as a multiple of the guide's, so that one step cannot widen the guide much
_BOOST = 1.3  # Adam takes 0.7 of a step; genes are independent, so they can take 0.9


class Data(NamedTuple):
    """The statistics and hyperparameters. Padding has zero weight."""

    gene_weight: Any
    detected: Any  # for each gene: cells with a non-zero count
    molecules: Any
    pair_gene: Any  # for each count above 1
    pair_value: Any
    pair_cells: Any
    nodes: Any  # in log capture
    cells_at: Any  # nodes
    detected_at: Any  # nodes × genes; None without gates
    molecules_at: Any  # nodes × genes
    constant: Any
    r_prior: Any
    p_prior: Any  # Beta, for a shared p; otherwise None
    pooling: Any  # each gene's prior mean of logit p, and one standard deviation; otherwise None
    gate_prior: Any
    start: Any = None


def model(data: Data) -> None:
    """Draw the genes' parameters from their priors, and observe the statistics."""
    shape = data.gene_weight.shape
    if data.pooling is None:
        log_odds = logit(numpyro.sample("p", Beta(*data.p_prior)))
    with handlers.mask(mask=data.gene_weight > 0):
        r = numpyro.sample("r", Gamma(*data.r_prior).expand(shape))
        if data.pooling is not None:
            log_odds = numpyro.sample("logit_p", dist.Normal(*data.pooling).expand(shape))
        gate = None if data.gate_prior is None else numpyro.sample("gate", Beta(*data.gate_prior).expand(shape))
    numpyro.factor("counts", log_likelihood(data, r, log_odds, gate))


def guide(data: Data) -> None:
    """Draw each gene's Gaussian block, and map it to the model's parameters."""
    params = {name: numpyro.param(name, value) for name, value in data.start.items()}

    def standard_normal(name: str, shape: tuple[int, ...]) -> Array:
        return numpyro.sample(name, dist.Normal().expand(shape), infer={"is_auxiliary": True})

    def probability(name: str, log_odds: Array, log_scale: Array | float = 0.0) -> None:
        jacobian = log_scale + log_sigmoid(log_odds) + log_sigmoid(-log_odds)
        numpyro.sample(name, dist.Delta(sigmoid(log_odds), log_density=-jacobian))

    if data.pooling is None:
        log_odds = params["p_loc"] + jnp.exp(params["p_log_scale"]) * standard_normal("p_noise", ())
        probability("p", log_odds, params["p_log_scale"])
    with handlers.mask(mask=data.gene_weight > 0):
        block = params["loc"] + (cholesky(params, jnp) * standard_normal("noise", params["loc"].shape)).sum(1)
        if data.pooling is not None:
            log_odds = numpyro.sample("logit_p", dist.Delta(block[-2]))
        log_r = block[-1] - log_odds
        if data.gate_prior is not None:
            probability("gate", block[0])
            log_r -= log_sigmoid(-block[0])
        numpyro.sample("r", dist.Delta(jnp.exp(log_r), log_density=-log_r - params["log_scale"].sum(0)))


def cholesky(params: Params, xp: Any) -> Any:
    """Return each gene's Cholesky factor, with the genes on the last axis."""
    size = len(params["loc"])
    unit = xp.eye(size)[..., None] + xp.tri(size, k=-1)[..., None] * params["slope"]
    return unit * xp.exp(params["log_scale"])


def log_likelihood(data: Data, r: Array, log_odds: Array, gate: Array | None) -> Array:
    """Return the log-likelihood of all the counts."""
    odds = jnp.exp(log_odds)

    @jax.checkpoint  # node by node, the terms stay in the cache, which is several times faster than one large sum
    def add_node(total: Array, node: tuple[Array, ...]) -> tuple[Array, None]:
        log_capture, cells, detected, molecules = node
        every, detection, molecule = capture_terms(log_capture, r, odds, gate, jnp)
        total += cells * data.gene_weight * every + molecules * molecule
        return total if gate is None else total + detected * detection, None

    per_gene = data.detected * jnp.log(r if gate is None else r * (1 - gate)) + data.molecules * log_odds
    per_gene, _ = jax.lax.scan(add_node, per_gene, (data.nodes, data.cells_at, data.detected_at, data.molecules_at))
    at = r[data.pair_gene]
    return data.constant + per_gene.sum() + data.pair_cells @ (gammaln(data.pair_value + at) - gammaln(1 + at))


def elbo(model: Any, guide: Any, data: Data) -> Array:
    """Return the ELBO, by a cubature rule of degree three. Genes are independent, so all share its points."""
    shape = data.start["loc"].shape
    size = shape[0] + (data.pooling is None)

    def at(point: Array) -> Array:
        noise = {"noise": jnp.broadcast_to(point[: shape[0], None], shape), "p_noise": point[-1]}
        log_q, sites = log_density(guide, (data,), {}, noise)
        return log_density(handlers.replay(model, sites), (data,), {}, {})[0] - log_q

    return jax.vmap(at)(size**0.5 * jnp.concatenate([jnp.eye(size), -jnp.eye(size)])).mean()


def natural_gradient(gradient: Params, params: Params, data: Data) -> Params:
    """Divide by the Fisher information of the Gaussian blocks, which makes a Newton step for each gene."""

    def rescale(name: str) -> Array:
        # The curvature that the gradient shows, as a multiple of that which the guide's width stands for.
        ratio = jnp.maximum(1 + gradient[name], _LEAST_CURVATURE)
        natural[name] = jnp.log(ratio) / 2
        return jnp.maximum(ratio, 1)

    natural: Params = {}
    factor = cholesky(params, jnp)
    damped = factor / rescale("log_scale").max(0)
    below = jnp.tri(len(factor), k=-1)[..., None]
    whitened_slope = below * (factor[:, :, None] * gradient["slope"][:, None]).sum(0)
    natural["loc"] = (damped * (factor * gradient["loc"][:, None]).sum(0)).sum(1)
    natural["slope"] = (damped[:, :, None] * whitened_slope).sum(1) * jnp.exp(-2 * params["log_scale"])
    if data.pooling is None:
        natural["p_loc"] = gradient["p_loc"] * jnp.exp(2 * params["p_log_scale"]) / rescale("p_log_scale")
    return jax.tree.map(lambda step: _BOOST * step, natural)


PROGRAM = Program(model, guide, elbo, natural_gradient)

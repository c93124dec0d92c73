"""The models with a `p` for each gene, a gate, or both, as NumPyro programs.

Cells enter through their weights on a few nodes in log capture. Each gene's guide is one Gaussian block over
(logit gate, logit p, log mean), less what the variant lacks: `r` and `p` alone would be far too correlated.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.nn import log_sigmoid, sigmoid
from jax.scipy.special import logit
from numpyro import handlers
from numpyro.infer.util import log_density

from ..._base._types import Array
from ..._svi._program import Params, Program
from ..._svi._quadrature import Beta, Gamma
from ..._svi._special import gammaln
from ._terms import capture_terms

# The rows of a block, counted from the end that makes them the same in every variant that has them.
_GATE = 0
OWN_P = -2
_MEAN = -1

_LEAST_CURVATURE = 0.4  # as a multiple of the guide's, so that one step cannot widen the guide much
_LONGEST_STEP = 1.0  # in a logit or a log mean, beyond which the curvature has changed; half as much is slower
_BOOST = 1.3  # Adam takes 0.7 of a step; genes are independent, so they can take 0.9


class Pooling(NamedTuple):
    """The normal prior of the genes' logit p."""

    centre: Array  # of each gene
    width: Array


class GeneInputs(NamedTuple):
    """The statistics and hyperparameters. Padding has zero weight, and what a variant lacks is None."""

    gene_weight: Array
    detected: Array  # for each gene: cells with a non-zero count
    molecules: Array
    pair_gene: Array  # for each pair of a gene and a count above 1
    pair_value: Array
    pair_cells: Array
    nodes: Array  # in log capture
    cells_at: Array  # nodes
    detected_at: Array | None  # nodes × genes
    molecules_at: Array  # nodes × genes
    constant: Array
    r_prior: Array
    p_prior: Array | None  # Beta, for a shared p
    pooling: Pooling | None  # for the genes' own
    gate_prior: Array | None
    start: Params


def model(inputs: GeneInputs) -> None:
    """Draw the genes' parameters from their priors, and observe the statistics."""
    shape = inputs.gene_weight.shape
    if inputs.p_prior is not None:
        log_odds = logit(numpyro.sample("p", Beta(*inputs.p_prior)))
    gate = None
    with handlers.mask(mask=inputs.gene_weight > 0):
        r = numpyro.sample("r", Gamma(*inputs.r_prior).expand(shape))
        if inputs.pooling is not None:
            log_odds = jnp.asarray(numpyro.sample("logit_p", dist.Normal(*inputs.pooling).expand(shape)))
        if inputs.gate_prior is not None:
            gate = jnp.asarray(numpyro.sample("gate", Beta(*inputs.gate_prior).expand(shape)))
    numpyro.factor("counts", log_likelihood(inputs, jnp.asarray(r), log_odds, gate))


def guide(inputs: GeneInputs) -> None:
    """Draw each gene's Gaussian block, and map it to the model's parameters."""
    params = {name: numpyro.param(name, value) for name, value in inputs.start.items()}
    if inputs.p_prior is not None:
        log_odds = params["p_loc"] + jnp.exp(params["p_log_scale"]) * _standard_normal("p_noise", ())
        _probability("p", log_odds, params["p_log_scale"])
    with handlers.mask(mask=inputs.gene_weight > 0):
        noise = _standard_normal("noise", params["loc"].shape)
        block = params["loc"] + (cholesky(params, jnp) * noise).sum(1)
        if inputs.pooling is not None:
            log_odds = numpyro.sample("logit_p", dist.Delta(block[OWN_P]))
        log_r = block[_MEAN] - log_odds
        if inputs.gate_prior is not None:
            _probability("gate", block[_GATE])
            log_r -= log_sigmoid(-block[_GATE])
        log_jacobian = log_r + params["log_scale"].sum(0)  # the whole block's scale is charged here
        numpyro.sample("r", dist.Delta(jnp.exp(log_r), log_density=-log_jacobian))


def _standard_normal(name: str, shape: tuple[int, ...]) -> jax.Array:
    return jnp.asarray(numpyro.sample(name, dist.Normal().expand(shape), infer={"is_auxiliary": True}))


def _probability(name: str, log_odds: jax.Array, log_scale: jax.Array | float = 0.0) -> None:
    """Give a site the probability with these log odds, and the density that the change of variables leaves."""
    log_jacobian = log_scale + log_sigmoid(log_odds) + log_sigmoid(-log_odds)
    numpyro.sample(name, dist.Delta(sigmoid(log_odds), log_density=-log_jacobian))


def cholesky(params: Params, xp: ModuleType) -> Array:
    """Return each gene's Cholesky factor, with the genes on the last axis. `xp` is NumPy or its JAX counterpart."""
    size = len(params["loc"])
    diagonal = xp.eye(size)[..., None]
    below = xp.tri(size, k=-1)[..., None]
    return (diagonal + below * params["slope"]) * xp.exp(params["log_scale"])


def log_likelihood(inputs: GeneInputs, r: jax.Array, log_odds: jax.Array, gate: jax.Array | None) -> jax.Array:
    """Return the log-likelihood of all the counts."""
    odds = jnp.exp(log_odds)

    @jax.checkpoint  # node by node, the terms stay in the cache, which is several times faster than one large sum
    def add_node(total: jax.Array, node: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        log_capture, cells, detected, molecules = node
        terms = capture_terms(log_capture, r, odds, gate, jnp)
        total += cells * inputs.gene_weight * terms.of_cell + molecules * terms.of_molecule
        if terms.of_detection is not None:
            total += detected * terms.of_detection
        return total, None

    # The coefficient of a count of 1 is r. That of a higher count is added below, as a ratio to it.
    of_detection = jnp.log(r if gate is None else r * (1 - gate))
    without_capture = inputs.detected * of_detection + inputs.molecules * log_odds
    by_node = (inputs.nodes, inputs.cells_at, inputs.detected_at, inputs.molecules_at)
    per_gene, _ = jax.lax.scan(add_node, without_capture, by_node)
    pair_r = r[inputs.pair_gene]
    of_pairs = inputs.pair_cells @ (gammaln(inputs.pair_value + pair_r) - gammaln(1 + pair_r))
    return inputs.constant + per_gene.sum() + of_pairs


def elbo(model: Callable[[GeneInputs], None], guide: Callable[[GeneInputs], None], inputs: GeneInputs) -> jax.Array:
    """Return the ELBO, by a cubature rule of degree three. Genes are independent, so all share its points."""
    block_size, n_genes = inputs.start["loc"].shape
    n_axes = block_size if inputs.p_prior is None else block_size + 1
    points = n_axes**0.5 * jnp.concatenate([jnp.eye(n_axes), -jnp.eye(n_axes)])

    def at(point: jax.Array) -> jax.Array:
        noise = {"noise": jnp.broadcast_to(point[:block_size, None], (block_size, n_genes)), "p_noise": point[-1]}
        log_guide, sites = log_density(guide, (inputs,), {}, noise)
        log_joint, _ = log_density(handlers.replay(model, sites), (inputs,), {}, {})
        return log_joint - log_guide

    return jax.vmap(at)(points).mean()


def natural_gradient(gradient: Params, params: Params, inputs: GeneInputs) -> Params:
    """Divide by the Fisher information of the Gaussian blocks, which makes a Newton step for each gene.

    Matrix products are spelt as sums over an axis, since the genes are on the last.
    """
    factor = cholesky(params, jnp)
    curvature = _curvature(gradient["log_scale"])
    damped = factor / jnp.maximum(curvature, 1).max(0)
    below = jnp.tri(len(factor), k=-1)[..., None]
    whitened_loc = (factor * gradient["loc"][:, None]).sum(0)
    whitened_slope = below * (factor[:, :, None] * gradient["slope"][:, None]).sum(0)
    # A wide guide reaches where the loss grows exponentially, so it is stiffer than its Fisher information says.
    variance = jnp.exp(2 * params["log_scale"])
    natural = {
        "log_scale": jnp.log(curvature) / 2 / (1 + variance),
        "loc": _within_reach((damped * whitened_loc).sum(1)),
        "slope": (damped[:, :, None] * whitened_slope).sum(1) / variance,
    }
    if inputs.p_prior is not None:
        curvature = _curvature(gradient["p_log_scale"])
        natural["p_log_scale"] = jnp.log(curvature) / 2
        natural["p_loc"] = gradient["p_loc"] * jnp.exp(2 * params["p_log_scale"]) / jnp.maximum(curvature, 1)
    return {name: _BOOST * step for name, step in natural.items()}


def _within_reach(step: Array) -> Array:
    """Shorten each gene's step as a whole.

    Adam would clip each parameter apart. A long step of an uncertain gate would then drag along a well-known mean, and
    the loss of a few such genes would shorten the steps of all.
    """
    return step / jnp.maximum(jnp.abs(step).max(0) / _LONGEST_STEP, 1)


def _curvature(gradient_of_log_scale: Array) -> jax.Array:
    """Return the curvature that the gradient shows, as a multiple of that which the guide's width stands for."""
    return jnp.maximum(1 + gradient_of_log_scale, _LEAST_CURVATURE)


PROGRAM = Program(model, guide, elbo, natural_gradient)

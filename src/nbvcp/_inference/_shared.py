"""The models with one `p` and no gates (NBVCP, NBDM, groups), as NumPyro programs over sufficient statistics."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.nn import sigmoid
from numpyro import handlers

from . import _quadrature as quadrature
from ._quadrature import Marginal, point
from ._special import gammaln
from ._svi import Params, Program, at_means


class Data(NamedTuple):
    """The statistics and hyperparameters. Padding has zero weight."""

    gene_weight: Any  # 1, or 0 for padding
    detected: Any  # groups × genes: cells with a non-zero count
    pair_slot: Any  # for each count above 1: its index into the flattened groups × genes
    pair_value: Any
    pair_cells: Any
    group: Any  # for each class of cells; NUTS needs a class for each cell
    total: Any
    cells: Any
    constant: Any
    r_prior: Any
    p_prior: Any
    capture_prior: Any  # None if capture is constant
    start: Any = None
    ridge: Any = None
    ridge_precision: Any = None


def model(data: Data) -> None:
    """Draw the parameters from their priors, and observe the statistics."""
    priors = _priors(data)
    p = numpyro.sample("p", priors["p"])
    with handlers.mask(mask=data.gene_weight > 0):
        r = numpyro.sample("r", priors["r"].expand(data.detected.shape))
    capture = jnp.ones_like(data.total)
    if "capture" in priors:
        with handlers.scale(scale=data.cells):
            capture = numpyro.sample("capture", priors["capture"].expand(data.total.shape))
    numpyro.factor("counts", log_likelihood(data, point(r), point(p), point(1 - p), point(capture)))


def guide(data: Data) -> None:
    """Draw from the mean-field Beta, Gamma and Beta posterior."""

    def parameters(name: str) -> tuple[Array, Array]:
        # The log (or logit) mean and the precision on that scale are orthogonal, so each can be stepped alone.
        loc, log_precision = (numpyro.param(key, data.start[key]) for key in (f"{name}_loc", f"{name}_log_precision"))
        return loc, jnp.exp(log_precision)

    def beta(name: str) -> dist.Beta:
        loc, precision = parameters(name)
        return dist.Beta(precision * (1 + jnp.exp(loc)), precision * (1 + jnp.exp(-loc)))

    numpyro.sample("p", beta("p"))
    loc, precision = parameters("r")
    with handlers.mask(mask=data.gene_weight > 0):
        numpyro.sample("r", dist.Gamma(precision, precision * jnp.exp(-loc)))
    if data.capture_prior is not None:
        with handlers.scale(scale=data.cells):
            numpyro.sample("capture", beta("capture"))


def log_likelihood(data: Data, r: Marginal, p: Marginal, not_p: Marginal, capture: Marginal) -> Array:
    """Return the log-likelihood of all the counts, averaged over independent marginals."""
    nodes, weights = (values.reshape(len(values), -1)[:, data.pair_slot] for values in (r.nodes, r.weights))
    repeats = weights * (gammaln(data.pair_value + nodes) - gammaln(1 + nodes))
    genes = (data.detected * r.log).sum() + (data.pair_cells * repeats).sum()

    r_total = (r.mean * data.gene_weight).sum(1)[data.group]
    # log(1 + θ) = log(1 - p + p ν) - log(1 - p)
    grid = jnp.log(not_p.nodes[:, None, None] + p.nodes[:, None, None] * capture.nodes)
    log_rest = (p.weights[:, None, None] * capture.weights * grid).sum((0, 1))
    # The rule errs by the fourth derivative, a known multiple of that of log ν, whose mean is exact.
    error = (1 + not_p.mean / (p.mean * capture.mean)) ** -4 * capture.log_error
    cells = data.total * (p.log + capture.log - log_rest - error)
    # Here the correction must level off, or it would reward a flat guide without bound.
    cells += r_total * (not_p.log - log_rest - error / (1 - 10 * capture.log_error))
    return data.constant + genes + (data.cells * cells).sum()


def elbo(_model: Any, guide: Any, data: Data) -> Array:
    """Return the ELBO: exact in its log terms, and by Gauss quadrature in the rest."""
    sites = handlers.trace(at_means(guide)).get_trace(data)
    priors = _priors(data)
    q = {name: getattr(sites[name]["fn"], "base_dist", sites[name]["fn"]) for name in priors}  # without the mask
    r = quadrature.gamma_marginal(q["r"])
    divergence = (data.gene_weight * quadrature.gamma_divergence(q["r"], priors["r"], r)).sum()
    p = quadrature.beta_marginals(q["p"])
    divergence += quadrature.beta_divergence(q["p"], priors["p"], *p)
    capture = point(jnp.ones_like(data.total))
    if "capture" in priors:
        capture, missed = quadrature.beta_marginals(q["capture"])
        divergence += data.cells @ quadrature.beta_divergence(q["capture"], priors["capture"], capture, missed)
    return log_likelihood(data, r, *p, capture) - divergence


def natural_gradient(gradient: Params, params: Params, data: Data) -> Params:
    """Divide by the guide's Fisher information, and add Newton steps along the ridges that mean-field cannot see."""
    natural = {}
    for name in _priors(data):
        weight = jnp.where(data.cells > 0, data.cells, 1) if name == "capture" else 1
        precision = jnp.exp(params[f"{name}_log_precision"])
        natural[f"{name}_loc"] = gradient[f"{name}_loc"] / (weight * precision)
        natural[f"{name}_log_precision"] = gradient[f"{name}_log_precision"] / weight * (2 - 1 / (1 + precision))

    # Ridges: `growth` raises a group's r and lowers its capture; `scale` raises all capture and lowers the odds of p.
    n_groups = len(data.detected)
    along_growth, along_scale = (data.ridge * gradient["r_loc"]).sum(1), -gradient["p_loc"]
    stiffness = jnp.full(n_groups, 1e30)  # how hard the prior holds each group's capture
    if data.capture_prior is not None:
        missed = sigmoid(-params["capture_loc"])
        r_total = (jnp.exp(params["r_loc"]) * data.gene_weight).sum(1)[data.group]
        of_counts, of_prior = 1 / (1 / data.total + 1 / r_total), data.capture_prior[1] * (1 - missed) / missed**2
        follows = of_counts / (of_counts + of_prior)
        in_group = data.group == jnp.arange(n_groups)[:, None]
        stiffness = in_group @ (data.cells * follows * of_prior)
        along_capture = in_group @ (gradient["capture_loc"] * follows / missed)
        along_growth, along_scale = along_growth - along_capture, along_scale + along_capture.sum()
    tied = stiffness / (stiffness + data.ridge_precision)
    p_stiffness = 0.1 + data.p_prior.sum() * sigmoid(params["p_loc"]) * sigmoid(-params["p_loc"])
    scale = jnp.clip((along_scale + tied @ along_growth) / (tied @ data.ridge_precision + p_stiffness), -0.2, 0.2)
    growth = jnp.clip(along_growth / (stiffness + data.ridge_precision) + tied * scale, -0.2, 0.2)

    natural["r_loc"] += growth[:, None] * data.ridge
    natural["p_loc"] = -scale  # a step of its own would repeat what r and capture correct already
    if data.capture_prior is not None:
        natural["capture_loc"] += (scale - growth[data.group]) * follows / missed
    return natural


def _priors(data: Data) -> dict[str, Any]:
    priors = {"p": dist.Beta(*data.p_prior), "r": dist.Gamma(*data.r_prior)}
    return priors if data.capture_prior is None else priors | {"capture": dist.Beta(*data.capture_prior)}


PROGRAM = Program(model, guide, elbo, natural_gradient)

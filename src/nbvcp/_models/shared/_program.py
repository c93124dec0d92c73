"""The models with one `p` and no gates (NBVCP, NBDM, groups), as NumPyro programs over sufficient statistics."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro
from jax import Array
from jax.nn import sigmoid
from numpyro import handlers

from ..._svi._program import Params, Program
from ..._svi._quadrature import Beta, Gamma, mean_field_elbo
from ..._svi._special import gammaln
from ._totals import saturation_term

_LONGEST_RIDGE_STEP = 0.2  # in log units; further out, the ridges' curvature at the start no longer holds
_LEAST_P_STIFFNESS = 0.1  # keeps the step finite when nothing else holds the scale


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
    ridge: Any = None  # see `Estimate`
    ridge_precision: Any = None


def model(data: Data) -> None:
    """Draw the parameters from their priors, and observe the statistics."""
    p = numpyro.sample("p", Beta(*data.p_prior))
    with handlers.mask(mask=data.gene_weight > 0):
        r = numpyro.sample("r", Gamma(*data.r_prior).expand(data.detected.shape))
    capture = 1.0
    if data.capture_prior is not None:
        with handlers.scale(scale=data.cells):
            capture = numpyro.sample("capture", Beta(*data.capture_prior).expand(data.total.shape))
    numpyro.factor("counts", log_likelihood(data, r, capture * p / (1 - p)))


def guide(data: Data) -> None:
    """Draw from the mean-field Beta, Gamma and Beta posterior."""

    def parameters(name: str) -> tuple[Array, Array]:
        # The log (or logit) mean and the precision on that scale are orthogonal, so each can be stepped alone.
        loc, log_precision = (numpyro.param(key, data.start[key]) for key in (f"{name}_loc", f"{name}_log_precision"))
        return loc, jnp.exp(log_precision)

    def beta(name: str) -> Beta:
        loc, precision = parameters(name)
        return Beta(precision * (1 + jnp.exp(loc)), precision * (1 + jnp.exp(-loc)))

    numpyro.sample("p", beta("p"))
    loc, precision = parameters("r")
    with handlers.mask(mask=data.gene_weight > 0):
        numpyro.sample("r", Gamma(precision, precision * jnp.exp(-loc)))
    if data.capture_prior is not None:
        with handlers.scale(scale=data.cells):
            numpyro.sample("capture", beta("capture"))


def log_likelihood(data: Data, r: Array, theta: Array) -> Array:
    """Return the log-likelihood of all the counts. Each lgamma(k + r) - lgamma(r) is split as log r and the rest."""
    at = r.ravel()[data.pair_slot]
    genes = (data.detected * jnp.log(r)).sum() + data.pair_cells @ (gammaln(data.pair_value + at) - gammaln(1 + at))
    r_total = (r * data.gene_weight).sum(1)[data.group]
    cells = data.total * jnp.log(theta) + saturation_term(data.total, r_total, theta, jnp)
    return data.constant + genes + data.cells @ cells


def natural_gradient(gradient: Params, params: Params, data: Data) -> Params:
    """Divide by the guide's Fisher information, and add Newton steps along the ridges."""
    natural = {}
    for name in (key.removesuffix("_loc") for key in params if key.endswith("_loc")):
        weight = jnp.where(data.cells > 0, data.cells, 1) if name == "capture" else 1
        precision = jnp.exp(params[f"{name}_log_precision"])
        natural[f"{name}_loc"] = gradient[f"{name}_loc"] / (weight * precision)
        # The information on a log precision falls from 1, for a very skewed factor, to 1/2 for a Gaussian one.
        natural[f"{name}_log_precision"] = gradient[f"{name}_log_precision"] / weight * (2 - 1 / (1 + precision))
    return natural | _with_ridge_steps(natural, gradient, params, data)


def _with_ridge_steps(natural: Params, gradient: Params, params: Params, data: Data) -> Params:
    """Step along the two directions in which the likelihood is nearly flat, and mean-field steps therefore crawl.

    `growth` raises a group's r and lowers its capture. `scale` raises all capture and lowers the odds of p.
    """
    n_groups = len(data.detected)
    along_growth, along_scale = (data.ridge * gradient["r_loc"]).sum(1), -gradient["p_loc"]
    stiffness = jnp.full(n_groups, 1e30)  # the prior's curvature in each group's log capture; endless if it is fixed
    if data.capture_prior is not None:
        missed = sigmoid(-params["capture_loc"])  # 1 - ν, which turns a step in logit ν into one in log ν
        r_total = (jnp.exp(params["r_loc"]) * data.gene_weight).sum(1)[data.group]
        of_counts, of_prior = 1 / (1 / data.total + 1 / r_total), data.capture_prior[1] * (1 - missed) / missed**2
        follows = of_counts / (of_counts + of_prior)  # the share of a ridge step that a cell's capture goes along with
        in_group = data.group == jnp.arange(n_groups)[:, None]
        stiffness = in_group @ (data.cells * follows * of_prior)
        along_capture = in_group @ (gradient["capture_loc"] * follows / missed)
        along_growth, along_scale = along_growth - along_capture, along_scale + along_capture.sum()
    # Solve the Newton system for `scale` with the growths eliminated, and then for those.
    tied = stiffness / (stiffness + data.ridge_precision)
    p_stiffness = _LEAST_P_STIFFNESS + data.p_prior.sum() * sigmoid(params["p_loc"]) * sigmoid(-params["p_loc"])
    limits = -_LONGEST_RIDGE_STEP, _LONGEST_RIDGE_STEP
    scale = jnp.clip((along_scale + tied @ along_growth) / (tied @ data.ridge_precision + p_stiffness), *limits)
    growth = jnp.clip(along_growth / (stiffness + data.ridge_precision) + tied * scale, *limits)
    # A step of p's own would repeat what r and capture correct already.
    steps = {"r_loc": natural["r_loc"] + growth[:, None] * data.ridge, "p_loc": -scale}
    if data.capture_prior is not None:
        steps["capture_loc"] = natural["capture_loc"] + (scale - growth[data.group]) * follows / missed
    return steps


PROGRAM = Program(model, guide, mean_field_elbo, natural_gradient)

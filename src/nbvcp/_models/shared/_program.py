"""The models with one `p` and no gates (NBVCP, NBDM, groups), as NumPyro programs over sufficient statistics."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
from jax.nn import sigmoid
from numpyro import handlers

from ..._base._types import Array
from ..._svi._program import Params, Program
from ..._svi._quadrature import Beta, Gamma, mean_field_elbo
from ..._svi._special import gammaln
from ._totals import saturation_term

_LONGEST_RIDGE_STEP = 0.2  # in log units; further out, the ridges' curvature at the start no longer holds
_LEAST_P_STIFFNESS = 0.1  # keeps the step finite when nothing else holds the scale
_RIGID = 1e30  # the stiffness of a capture that is fixed; infinity would give inf / inf


class SharedInputs(NamedTuple):
    """The statistics and hyperparameters. Padding has zero weight. In a compiled step, JAX traces every array."""

    gene_weight: np.ndarray  # 1, or 0 for padding
    detected: np.ndarray  # groups × genes: cells with a non-zero count
    # For each count above 1; see `Pairs`.
    pair_slot: np.ndarray
    pair_value: np.ndarray
    pair_cells: np.ndarray
    # For each of the `DepthClasses`. NUTS needs a class for each cell.
    group: np.ndarray
    total: np.ndarray
    cells: np.ndarray

    constant: float  # the terms of the ELBO that no parameter changes
    r_prior: np.ndarray  # Gamma
    p_prior: np.ndarray  # Beta
    capture_prior: np.ndarray | None  # Beta; None if capture is constant
    start: Params
    # See `Estimate`.
    ridge: np.ndarray
    ridge_precision: np.ndarray


def model(inputs: SharedInputs) -> None:
    """Draw the parameters from their priors, and observe the statistics."""
    p = numpyro.sample("p", Beta(*inputs.p_prior))
    with handlers.mask(mask=inputs.gene_weight > 0):
        r = numpyro.sample("r", Gamma(*inputs.r_prior).expand(inputs.detected.shape))
    capture = 1.0
    if inputs.capture_prior is not None:
        with handlers.scale(scale=inputs.cells):
            capture = numpyro.sample("capture", Beta(*inputs.capture_prior).expand(inputs.total.shape))
    theta = capture * p / (1 - p)
    numpyro.factor("counts", log_likelihood(inputs, r, theta))


def guide(inputs: SharedInputs) -> None:
    """Draw from the mean-field Beta, Gamma and Beta posterior."""

    def parameters(name: str) -> tuple[Array, Array]:
        # The log (or logit) mean and the precision on that scale are orthogonal, so each can be stepped alone.
        loc = numpyro.param(f"{name}_loc", inputs.start[f"{name}_loc"])
        log_precision = numpyro.param(f"{name}_log_precision", inputs.start[f"{name}_log_precision"])
        return loc, jnp.exp(log_precision)

    def beta(name: str) -> Beta:
        loc, precision = parameters(name)
        return Beta(precision * (1 + jnp.exp(loc)), precision * (1 + jnp.exp(-loc)))

    numpyro.sample("p", beta("p"))
    loc, precision = parameters("r")
    with handlers.mask(mask=inputs.gene_weight > 0):
        numpyro.sample("r", Gamma(precision, precision * jnp.exp(-loc)))
    if inputs.capture_prior is not None:
        with handlers.scale(scale=inputs.cells):
            numpyro.sample("capture", beta("capture"))


def log_likelihood(inputs: SharedInputs, r: Array, theta: Array) -> Array:
    """Return the log-likelihood of all the counts. Each lgamma(k + r) - lgamma(r) is split as log r and the rest."""
    at = r.ravel()[inputs.pair_slot]
    first_molecules = (inputs.detected * jnp.log(r)).sum()
    further_molecules = inputs.pair_cells @ (gammaln(inputs.pair_value + at) - gammaln(1 + at))
    of_genes = first_molecules + further_molecules
    r_total = (r * inputs.gene_weight).sum(1)[inputs.group]
    of_each_cell = inputs.total * jnp.log(theta) + saturation_term(inputs.total, r_total, theta, jnp)
    return inputs.constant + of_genes + inputs.cells @ of_each_cell


def natural_gradient(gradient: Params, params: Params, inputs: SharedInputs) -> Params:
    """Divide by the guide's Fisher information, and add Newton steps along the ridges."""
    # How many variables each element of a site stands for.
    weights: dict[str, Array | int] = {"p": 1, "r": 1}
    if inputs.capture_prior is not None:
        weights["capture"] = jnp.where(inputs.cells > 0, inputs.cells, 1)
    natural = {}
    for name, weight in weights.items():
        precision = jnp.exp(params[f"{name}_log_precision"])
        natural[f"{name}_loc"] = gradient[f"{name}_loc"] / (weight * precision)
        # The information on a log precision falls from 1, for a very skewed distribution, to 1/2 for a Gaussian one.
        inverse_information = 2 - 1 / (1 + precision)
        natural[f"{name}_log_precision"] = gradient[f"{name}_log_precision"] / weight * inverse_information
    return natural | _with_ridge_steps(natural, gradient, params, inputs)


def _with_ridge_steps(natural: Params, gradient: Params, params: Params, inputs: SharedInputs) -> Params:
    """Step along the two directions in which the likelihood is nearly flat, and mean-field steps therefore crawl.

    `growth` raises a group's r and lowers its capture. `scale` raises all capture and lowers the odds of p.
    """
    n_groups = len(inputs.detected)
    # The gradient along each, and the prior's curvature in each group's log capture.
    along_growth = (inputs.ridge * gradient["r_loc"]).sum(1)
    along_scale = -gradient["p_loc"]
    stiffness = jnp.full(n_groups, _RIGID)
    if inputs.capture_prior is not None:
        missed = sigmoid(-params["capture_loc"])  # 1 - ν, which turns a step in logit ν into one in log ν
        r_total = (jnp.exp(params["r_loc"]) * inputs.gene_weight).sum(1)[inputs.group]
        # The curvatures in a cell's log capture decide the share of a ridge step that it goes along with.
        of_counts = 1 / (1 / inputs.total + 1 / r_total)
        of_prior = inputs.capture_prior[1] * (1 - missed) / missed**2
        follows = of_counts / (of_counts + of_prior)
        in_group = inputs.group == jnp.arange(n_groups)[:, None]
        stiffness = in_group @ (inputs.cells * follows * of_prior)
        along_capture = in_group @ (gradient["capture_loc"] * follows / missed)
        along_growth = along_growth - along_capture
        along_scale = along_scale + along_capture.sum()

    # Solve the Newton system for `scale` with the growths eliminated, and then for those.
    growth_stiffness = stiffness + inputs.ridge_precision
    tied = stiffness / growth_stiffness  # how far each group's growth follows the scale
    p_stiffness = _LEAST_P_STIFFNESS + inputs.p_prior.sum() * sigmoid(params["p_loc"]) * sigmoid(-params["p_loc"])
    scale = _clipped((along_scale + tied @ along_growth) / (tied @ inputs.ridge_precision + p_stiffness))
    growth = _clipped(along_growth / growth_stiffness + tied * scale)

    # A step of p's own would repeat what r and capture correct already.
    steps = {"r_loc": natural["r_loc"] + growth[:, None] * inputs.ridge, "p_loc": -scale}
    if inputs.capture_prior is not None:
        steps["capture_loc"] = natural["capture_loc"] + (scale - growth[inputs.group]) * follows / missed
    return steps


def _clipped(step: Array) -> Array:
    return jnp.clip(step, -_LONGEST_RIDGE_STEP, _LONGEST_RIDGE_STEP)


PROGRAM = Program(model, guide, mean_field_elbo, natural_gradient)

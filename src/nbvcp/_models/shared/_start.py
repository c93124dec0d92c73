"""The guide's first parameters: for each variable, its log (or logit) mean and its log precision on that scale."""

import numpy as np
from scipy.special import logit

from ..._svi._program import Params
from .._plan import Plan
from ._estimate import DepthClasses, Estimate
from ._program import SharedInputs

# Counts do not fix the scale of capture, and it is set after the fit. So without a prior from the user, the fit puts
# the deepest cell where the limit of 1 cannot squeeze it, under a prior that weighs a tenth of a molecule.
_DEEPEST_CAPTURE = 0.01
_WEAK_SHAPE = 0.1
_HIGHEST_START = 0.95  # of capture, under a prior that would push cells past 1


def start_at_estimate(first: Estimate, classes: DepthClasses, plan: Plan) -> tuple[Params, np.ndarray | None]:
    """Return the parameters, and the Beta prior on capture that goes with them, unless capture is constant."""
    start: Params = {"r_loc": np.log(first.r), "r_log_precision": np.log(first.precision)}
    theta = classes.total / first.r.sum(1)[classes.group]
    information = classes.total / (1 + theta)  # Fisher's, on log θ
    odds = np.average(theta, weights=classes.cells)

    capture_prior = None
    if plan.variable_capture:
        capture_prior = np.array(plan.priors.capture or _weak_prior(odds, theta.max()))
        a, b = capture_prior
        odds *= (a + b) / a  # θ is capture times the odds, so this puts the mean cell at the prior's mean
        # Each cell's own θ / odds, drawn towards that mean.
        capture = (information * theta / odds + a) / (information + a + b * theta / odds)
        capture = np.minimum(capture, _HIGHEST_START)
        precision = information * (1 - capture) ** 2 + (a + b) * capture * (1 - capture)
        start["capture_loc"] = logit(capture)
        start["capture_log_precision"] = np.log(precision)

    start["p_loc"] = np.log(odds)
    start["p_log_precision"] = np.log(1 + classes.cells @ information)
    return start, capture_prior


def _weak_prior(mean_theta: float, highest_theta: float) -> tuple[float, float]:
    mean_capture = _DEEPEST_CAPTURE * mean_theta / highest_theta
    return _WEAK_SHAPE, _WEAK_SHAPE * (1 / mean_capture - 1)


def start_at_priors(inputs: SharedInputs) -> Params:
    """Return the parameters at which the guide is the prior."""
    shape, rate = inputs.r_prior
    values = {"r_loc": np.log(shape / rate), "r_log_precision": np.log(shape)}
    for name, prior in (("p", inputs.p_prior), ("capture", inputs.capture_prior)):
        if prior is not None:
            a, b = prior
            values[f"{name}_loc"] = np.log(a / b)
            values[f"{name}_log_precision"] = np.log(a * b / (a + b))
    return {name: np.full_like(inputs.start[name], value) for name, value in values.items()}

"""What a cell's total says of its capture."""

from typing import Any, NamedTuple

import numpy as np

from .._capture import Posterior, first_guess, integrate


class Solution(NamedTuple):
    """The genes' posterior, at the scale of the prior on capture that goes with it."""

    r: np.ndarray  # genes × groups
    r_sd: np.ndarray
    odds: float  # of p
    log_odds_sd: float
    capture_prior: np.ndarray | None


def saturation_term(total: Any, r_total: Any, theta: Any, xp: Any) -> Any:
    """Return a cell's part of the log-likelihood, besides total · log θ. `xp` is NumPy or its JAX counterpart."""
    return -(total + r_total) * xp.log1p(theta)


def given_totals(totals: np.ndarray, r_total: np.ndarray, odds: float, prior: Any) -> Posterior:
    """Return the posterior of capture."""
    guess = first_guess(totals, r_total * odds)
    return integrate(totals, lambda x: saturation_term(totals, r_total, odds * np.exp(x), np), guess, prior)


def capture_from_totals(totals: np.ndarray, group: np.ndarray, solution: Solution) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the coefficient of variation of capture, solving each distinct case once."""
    r_total = np.nansum(solution.r, 0)
    keys, members = np.unique(totals * len(r_total) + group, return_inverse=True)
    posterior = given_totals(keys // len(r_total), r_total[keys % len(r_total)], solution.odds, solution.capture_prior)
    capture, cv = posterior.moments()
    return capture[members], cv[members]

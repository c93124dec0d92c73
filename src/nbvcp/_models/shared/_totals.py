"""What a cell's total says of its capture."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from ..._base._types import Array
from .._capture import BetaPrior, Posterior, first_guess, integrate


class Solution(NamedTuple):
    """The genes' posterior, at the scale of the prior on capture that goes with it."""

    r: np.ndarray  # genes × groups
    r_sd: np.ndarray
    odds: float  # of p
    log_odds_sd: float
    capture_prior: np.ndarray | None

    @property
    def r_total(self) -> np.ndarray:
        """Each group's sum of `r` over the genes in the fit."""
        return np.nansum(self.r, 0)


def saturation_term[ArrayT: Array](total: Array, r_total: Array, theta: ArrayT, xp: ModuleType) -> ArrayT:
    """Return a cell's part of the log-likelihood, besides total · log θ. `xp` is NumPy or its JAX counterpart."""
    return -(total + r_total) * xp.log1p(theta)


def given_totals(totals: np.ndarray, r_total: np.ndarray, odds: float, prior: BetaPrior | None) -> Posterior:
    """Return the posterior of capture."""

    def rest(log_capture: np.ndarray) -> np.ndarray:
        return saturation_term(totals, r_total, odds * np.exp(log_capture), np)

    return integrate(totals, rest, first_guess(totals, r_total * odds), prior)


def capture_from_totals(totals: np.ndarray, group: np.ndarray, solution: Solution) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the coefficient of variation of capture, solving each distinct case once."""
    r_total = solution.r_total
    n_groups = len(r_total)
    cases, case_of_cell = np.unique(totals * n_groups + group, return_inverse=True)
    case_total, case_group = np.divmod(cases, n_groups)
    posterior = given_totals(case_total, r_total[case_group], solution.odds, solution.capture_prior)
    capture, cv = posterior.moments()
    return capture[case_of_cell], cv[case_of_cell]

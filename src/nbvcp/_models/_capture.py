"""Each cell's capture given the genes, by Gauss-Hermite quadrature. Fitting, projecting and scoring all end here."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import betaln, logit

DIFFERENCE = 1e-3  # the step of finite differences in log or logit capture
_NODES, _WEIGHTS = hermegauss(11)
_NEWTON_STEPS, _SETTLED = 30, 1e-4  # at most so many, until none is longer than this
_LEAST_CURVATURE = 0.01  # keeps a step finite where the density is flat
_NARROWEST = 1e-9


class Posterior(NamedTuple):
    """A weighted set of values of log capture for each cell."""

    nodes: np.ndarray  # along the first axis
    weights: np.ndarray
    log_evidence: np.ndarray

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the coefficient of variation of capture."""
        capture = np.exp(self.nodes)
        mean = (self.weights * capture).sum(0)
        return mean, np.sqrt((self.weights * (capture / mean - 1) ** 2).sum(0))


def integrate(totals: np.ndarray, rest: Callable[[np.ndarray], np.ndarray], guess: np.ndarray, prior: Any) -> Posterior:
    """Integrate a likelihood of the form ν^total · exp(rest(log ν)) against a Beta `prior`, or at ν = 1 without."""
    if prior is None:
        zero = np.zeros((1, *guess.shape))
        return Posterior(zero, zero + 1, rest(zero)[0])
    a, b = prior

    def log_density(y: np.ndarray) -> np.ndarray:  # of y = logit ν
        x = -np.logaddexp(0, -y)
        return (totals + a) * x + b * (x - y) + rest(x)

    mode = logit(np.clip(guess, 1e-300, 0.99))
    for _ in range(_NEWTON_STEPS):
        below, at, above = log_density(np.add.outer([-DIFFERENCE, 0, DIFFERENCE], mode))
        curvature = np.maximum((2 * at - below - above) / DIFFERENCE**2, _LEAST_CURVATURE)
        step = np.clip((above - below) / (2 * DIFFERENCE * curvature), -1, 1)
        mode = mode + step
        if np.abs(step).max() < _SETTLED:
            break
    y = mode + np.multiply.outer(_NODES, curvature**-0.5)
    log_weights = (log_density(y).T + np.log(_WEIGHTS) + _NODES**2 / 2).T
    peak = log_weights.max(0)
    weights = np.exp(log_weights - peak)
    log_evidence = peak + np.log(weights.sum(0)) - np.log(curvature) / 2 - betaln(a, b)
    return Posterior(-np.logaddexp(0, -y), weights / weights.sum(0), log_evidence)


def first_guess(totals: np.ndarray, expected_total: Any) -> np.ndarray:
    """Return the capture at which the totals would be expected, kept above 0 for empty cells."""
    return (totals + 0.1) / expected_total


def capture_beta(mean: np.ndarray, cv: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the Beta distribution of each cell's capture; a very narrow one if it is constant or capped."""
    mean = np.minimum(mean, 1 - _NARROWEST)
    # No Beta is as wide as sqrt(mean (1 - mean)), and one near a mean of 1 must be far narrower to have a peak.
    widest = np.sqrt(mean * (1 - mean)) * np.minimum(0.7, 10 * np.sqrt(1 - mean))
    size = mean * (1 - mean) / np.clip(mean * cv, _NARROWEST * mean, widest) ** 2 - 1
    return mean * size, (1 - mean) * size

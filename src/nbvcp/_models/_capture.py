"""Each cell's capture given the genes, by Gauss-Hermite quadrature. Fitting, projecting and scoring all end here."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import betaln, logit

type BetaPrior = np.ndarray | tuple[float, float]  # its two shapes; an array may have a column for each group

DIFFERENCE = 1e-3  # the step of finite differences in log or logit capture; the error goes with its square
_NODES, _WEIGHTS = hermegauss(11)  # leave a mean within 0.02% from one molecule up; seven would leave 2%
_MOST_NEWTON_STEPS = 30  # each is at most 1 in logit capture, so a first guess may be that far off
_SETTLED = 1e-4  # a step this short is far within the narrowest posterior, that of a million molecules
_LEAST_CURVATURE = 0.01  # keeps a step finite where the density is flat
_GUESS_RANGE = (1e-300, 0.99)  # in which the logit is finite, and not so high that the density is flat
_EMPTY_TOTAL = 0.1  # molecules, so that an empty cell's first guess has a logarithm
_NARROWEST = 1e-9  # the coefficient of variation of a Beta that stands for a constant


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


def integrate(
    totals: np.ndarray, rest: Callable[[np.ndarray], np.ndarray], guess: np.ndarray, prior: BetaPrior | None
) -> Posterior:
    """Integrate a likelihood of the form ν^total · exp(rest(log ν)) against a Beta `prior`, or at ν = 1 without."""
    if prior is None:
        log_capture = np.zeros((1, *guess.shape))
        return Posterior(log_capture, np.ones_like(log_capture), rest(log_capture)[0])
    a, b = prior

    def log_density(logit_capture: np.ndarray) -> np.ndarray:
        log_capture = _log_expit(logit_capture)
        log_missed = log_capture - logit_capture
        return (totals + a) * log_capture + b * log_missed + rest(log_capture)

    # The nodes are those of the Gaussian that has the density's mode and curvature.
    mode, curvature = _find_mode(log_density, logit(np.clip(guess, *_GUESS_RANGE)))
    nodes = mode + np.multiply.outer(_NODES, curvature**-0.5)
    log_weights = (log_density(nodes).T + np.log(_WEIGHTS) + _NODES**2 / 2).T
    peak = log_weights.max(0)
    weights = np.exp(log_weights - peak)
    log_evidence = peak + np.log(weights.sum(0)) - np.log(curvature) / 2 - betaln(a, b)
    return Posterior(_log_expit(nodes), weights / weights.sum(0), log_evidence)


def _find_mode(log_density: Callable[[np.ndarray], np.ndarray], mode: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Take Newton steps by finite differences, and return the mode with the curvature there."""
    for _ in range(_MOST_NEWTON_STEPS):
        below, at, above = log_density(np.add.outer([-DIFFERENCE, 0, DIFFERENCE], mode))
        curvature = np.maximum((2 * at - below - above) / DIFFERENCE**2, _LEAST_CURVATURE)
        step = np.clip((above - below) / (2 * DIFFERENCE * curvature), -1, 1)
        mode = mode + step
        if np.abs(step).max() < _SETTLED:
            break
    return mode, curvature


def _log_expit(x: np.ndarray) -> np.ndarray:
    return -np.logaddexp(0, -x)


def first_guess(totals: np.ndarray, expected_total: np.ndarray | float) -> np.ndarray:
    """Return the capture at which the totals would be expected."""
    return (totals + _EMPTY_TOTAL) / expected_total


def capture_beta(mean: np.ndarray, cv: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the Beta distribution of each cell's capture; a very narrow one if it is constant or capped."""
    mean = np.minimum(mean, 1 - _NARROWEST)
    # No Beta is as wide as sqrt(mean (1 - mean)), and one near a mean of 1 must be far narrower to have a peak.
    widest = np.sqrt(mean * (1 - mean)) * np.minimum(0.7, 10 * np.sqrt(1 - mean))
    sd = np.clip(mean * cv, _NARROWEST * mean, widest)
    size = mean * (1 - mean) / sd**2 - 1
    return mean * size, (1 - mean) * size

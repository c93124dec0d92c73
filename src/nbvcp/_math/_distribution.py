"""The distribution of a count given all parameters, in the one form that covers every model."""

from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy import stats
from scipy.special import expit, gammaln, logit
from scipy.stats.distributions import rv_frozen

from .._base._types import Array

_LOGIT_NORMAL_NODES = 15  # of the Gauss-Hermite rule; up to a scale of 3, moments are within 1%, against 9% with seven
_LOCATION_STEPS = 10  # up to a scale of 3 they reach the mean within 0.1%, and five within 2%
_LEAST_BETA_SIZE = 0.1  # a + b; the widest deviation that a probability can have would make it 0


class CountDistribution(NamedTuple):
    """Zero with probability `gate`, and otherwise negative binomial with shape `r` and odds `theta`."""

    r: np.ndarray
    theta: np.ndarray
    gate: np.ndarray = np.zeros(())

    @property
    def mean(self) -> np.ndarray:
        return (1 - self.gate) * self.r * self.theta

    @property
    def variance(self) -> np.ndarray:
        return self.mean * (1 + self.theta + self.gate * self.r * self.theta)

    @property
    def kurtosis(self) -> np.ndarray:
        """The fourth moment of the Pearson residual."""
        r, theta, gate = self
        # The negative binomial's central moments.
        second = r * theta * (1 + theta)
        third = second * (1 + 2 * theta)
        fourth = second * (1 + 6 * theta * (1 + theta)) + 3 * second**2
        # Its fourth moment about the overall mean, which the gate has shifted down.
        shift = gate * r * theta
        expressed = fourth + 4 * shift * third + 6 * shift**2 * second + shift**4
        return (gate * self.mean**4 + (1 - gate) * expressed) / self.variance**2

    @property
    def zero_probability(self) -> np.ndarray:
        return np.exp(log_zero_probability(self.r * np.log1p(self.theta), self.gate, np))

    def small_count_probabilities(self, n: int) -> list[np.ndarray]:
        """Return the probabilities of the counts 0 to n - 1."""
        probability = (1 - self.gate) * (1 + self.theta) ** -self.r
        probabilities = [self.gate + probability]
        p = self.theta / (1 + self.theta)
        for count in range(1, n):
            probability = probability * p * ((self.r + count - 1) / count)
            probabilities.append(probability)
        return probabilities

    def expressed(self, counts: np.ndarray) -> np.ndarray | float:
        """Return the probability that each count is not a structural zero."""
        if not self.gate.any():
            return 1.0
        return np.where(counts > 0, 1, 1 - self.gate / self.zero_probability)

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        rates = rng.gamma(*np.broadcast_arrays(self.r, self.theta))
        counts = rng.poisson(rates)
        counts[rng.random(counts.shape) < self.gate] = 0
        return counts


def log_zero_probability[ArrayT: Array](exposure: ArrayT, gate: Array, xp: ModuleType) -> ArrayT:
    """Return log P(0), given `exposure` = r log(1 + θ). `xp` is NumPy or its JAX counterpart."""
    with np.errstate(divide="ignore"):
        return xp.log(gate + (1 - gate) * xp.exp(-exposure))


def log_coefficient(count: np.ndarray, r: np.ndarray) -> np.ndarray:
    """Return the log of the negative binomial coefficient, Γ(count + r) / (Γ(r) count!)."""
    return gammaln(count + r) - gammaln(r) - gammaln(count + 1)


def logit_normal_moments(location: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation of a probability whose logit is normal."""
    nodes, weights = hermegauss(_LOGIT_NORMAL_NODES)
    weights = weights / weights.sum()
    values = expit(location + np.outer(nodes, scale))
    mean = weights @ values
    return mean, np.sqrt(weights @ (values - mean) ** 2)


def logit_normal_location(mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return the location of the logit-normal distribution with this mean, by fixed-point iteration."""
    location = logit(mean)
    for _ in range(_LOCATION_STEPS):
        reached, _ = logit_normal_moments(location, scale)
        location = location + logit(mean) - logit(reached)
    return location


def beta_with(mean: float, sd: float) -> rv_frozen:
    """Return SciPy's Beta distribution with this mean, and this deviation or as near as it can have."""
    size = max(mean * (1 - mean) / sd**2 - 1, _LEAST_BETA_SIZE)
    return stats.beta(mean * size, (1 - mean) * size)

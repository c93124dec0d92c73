"""What the models have in common in which cells of one kind differ in nothing but capture."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import stats
from scipy.special import expit, logit
from scipy.stats.distributions import rv_frozen

from .._base._fields import stored
from .._math._chebyshev import Chebyshev
from .._math._distribution import CountDistribution, beta_with
from ._capture import capture_beta
from ._interface import Fit, Marginal, Representatives

_CELLS_AT_ONCE = 200_000  # bounds the cells × nodes matrix of weights
_LEAST_SPREAD = 1e-4  # the squared coefficient of variation of capture, where noise explains all that is seen
_LEAST_CELLS = 3  # of one kind, to show a spread of their own


@dataclass(frozen=True, kw_only=True)
class Proportional(Fit):
    """A model in which a count's mean is its cell's capture times a profile of the genes."""

    p: Any = stored("uns")  # a float or an array over the genes, as the model has it
    p_sd: Any = stored("uns")
    r_total: np.ndarray | float = stored(
        "uns"
    )  # over all fitted genes, whichever a slice has kept; for groups, one each
    expected_total: np.ndarray = stored("uns")  # likewise: the total count at a relative capture of 1
    capture_prior: np.ndarray | None = stored("uns", optional=True)  # Beta; None if capture is constant
    prior_scale: float = stored("uns")  # the mean capture at which that prior applied

    @property
    def theta(self) -> Any:
        """The odds of a count's negative binomial at a relative capture of 1."""
        return self.mean_capture * self.p / (1 - self.p)

    @property
    def kinds(self) -> np.ndarray:
        """The number of each cell's profile."""
        return np.zeros(len(self.mass), dtype=np.int64)

    def rates(self) -> CountDistribution:
        return CountDistribution(1 / self.dispersion, np.outer(self.relative_capture, self.mean * self.dispersion))

    def representatives(self) -> Iterator[Representatives]:
        """Let a few values of log capture stand for all the cells of each kind."""
        for kind in np.unique(self.kinds):
            alike = np.flatnonzero(self.kinds == kind)
            for cells in np.array_split(alike, math.ceil(len(alike) / _CELLS_AT_ONCE)):
                nodes, weights = _interpolation(np.log(self.relative_capture[cells]))
                at_nodes = self.subset(cells[: len(nodes)]).with_capture(np.exp(nodes), 0)
                yield Representatives(cells, weights, at_nodes.of_all_counts())

    def rescaled(self, unit: float, mean_capture: float) -> Self:
        # The odds of p make up for the change in capture, since only their product matters.
        p = expit(logit(self.p) + np.log(unit * self.mean_capture / mean_capture))
        fit = super().rescaled(unit, mean_capture)
        return fit.changed(
            p=p,
            p_sd=self.p_sd * p * (1 - p) / (self.p * (1 - self.p)),  # the deviation of logit p stays
            prior_scale=self.prior_scale * unit,
            expected_total=self.expected_total * unit,
        )

    def variables(self) -> dict[str, tuple[Any, dict[str, Any]]]:
        axes = {"gene": None} if np.ndim(self.p) else {}
        return {"p": (self.p, axes)} | super().variables()

    def prior_of_capture(self) -> rv_frozen | None:
        if self.capture_prior is None or self.spike_capture is not None:
            return None
        return stats.beta(*self.capture_prior, scale=self.mean_capture / self.prior_scale)

    def population_prior(self, n_kinds: int = 1) -> np.ndarray | None:
        """Return the Beta distribution that each kind's captures seem to come from, at the prior's scale: 2 × kinds.

        The weak prior of the fit would charge each held-out cell for a range of captures that no cell has.
        """
        if self.capture_prior is None:
            return None
        priors = []
        for kind in range(n_kinds):
            alike = self.kinds == kind
            cells = self.subset(alike) if np.count_nonzero(alike) >= _LEAST_CELLS else self
            priors.append(_population_beta(cells.relative_capture * self.prior_scale, cells.capture_cv))
        return np.array(priors).T

    def with_drawn_capture(self, rng: np.random.Generator) -> Self:
        if self.capture_prior is None:
            return self
        drawn = rng.beta(*capture_beta(self.capture_from_depth, self.capture_cv))
        return self.changed(relative_capture=self.relative_capture * drawn / self.capture_from_depth)

    def marginal_of_shared_p(self) -> Marginal:
        def prior(p: np.ndarray) -> np.ndarray:  # carried from the scale of the fit to the stored one
            fitted = expit(logit(p) + np.log(self.mean_capture / self.prior_scale))
            jacobian = fitted * (1 - fitted) / (p * (1 - p))
            return stats.beta.pdf(fitted, *self.params["priors"]["p"]) * jacobian

        return Marginal("p", {"": beta_with(np.max(self.p), np.max(self.p_sd))}, prior)

    def marginal_of_r(self, gene: int, posteriors: dict[str, rv_frozen]) -> Marginal:
        shape, rate = self.params["priors"]["r"]
        return Marginal("r", posteriors, stats.gamma(shape, scale=1 / rate).pdf, gene=gene)


def _interpolation(log_capture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return some nodes, and each cell's weights on them. A few cells are their own nodes."""
    grid = Chebyshev.spanning(log_capture)
    if len(log_capture) <= grid.size:
        return log_capture, np.eye(len(log_capture))
    return grid.nodes, grid.weights(log_capture)


def _population_beta(capture: np.ndarray, cv: np.ndarray) -> tuple[float, float]:
    """Match the captures' mean and variance, less the variance that is only the error of each."""
    mean = capture.mean()
    squared_cv = max(capture.var() / mean**2 - (cv**2).mean(), _LEAST_SPREAD)
    size = max((1 / mean - 1) / squared_cv - 1, 1)
    return size * mean, size * (1 - mean)

"""The Dirichlet-multinomial estimate of `r`, from which every variant starts."""

from typing import NamedTuple

import numpy as np
from scipy.special import digamma, polygamma

from ..._counts import Histogram

_SEARCH_WIDTH = 14.0  # in log R, to either side of the mean total
_BISECTIONS = 11  # which leave R within 1%
_LONGEST_STEP = 3  # in log r, so that a poor start cannot throw a gene far off


class DepthClasses(NamedTuple):
    """Cells of one group with one total. They have the same posterior, so they share the guide's parameters."""

    group: np.ndarray
    total: np.ndarray
    cells: np.ndarray

    @classmethod
    def of(cls, group: np.ndarray, total: np.ndarray, cells: np.ndarray | None = None) -> "DepthClasses":
        """Collect cells, or fractions of cells, leaving out the empty ones."""
        n_groups = group.max() + 1
        keys, members = np.unique(total * n_groups + group, return_inverse=True)
        filled = keys >= n_groups
        sizes = np.bincount(members, cells).astype(float)
        return cls(keys[filled] % n_groups, (keys[filled] // n_groups).astype(float), sizes[filled])

    def sums(self, values: np.ndarray | float, n_groups: int) -> np.ndarray:
        """Sum over each group's cells."""
        return np.bincount(self.group, self.cells * values, n_groups)

    def pooled(self, n_groups: int) -> "DepthClasses":
        """Return one class for each group, which is exact when capture is constant."""
        cells = self.sums(1, n_groups)
        return DepthClasses(np.arange(n_groups), self.sums(self.total, n_groups) / np.maximum(cells, 1e-300), cells)


class Estimate(NamedTuple):
    """The mode of `r`, and the ridge of the posterior along which a group's `r` all rise as its θ falls."""

    r: np.ndarray  # groups × genes
    precision: np.ndarray  # of each log r, given θ
    ridge: np.ndarray  # d log r / d log R
    ridge_precision: np.ndarray  # of each group's log R


def estimate(
    histogram: Histogram,
    classes: DepthClasses,
    shape: tuple[int, int],
    prior: tuple[float, float],
    *,
    shared_theta: bool,
) -> Estimate:
    """Search for each group's R = Σ r by bisection, around Newton steps for r / R; plain Newton can diverge."""
    n_groups = shape[0]
    slot = histogram.group * shape[1] + histogram.gene

    def by_slot(slots: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(slots, values, shape[0] * shape[1]).reshape(shape)

    detected = prior[0] + by_slot(slot, histogram.cells)
    r = prior[0] + by_slot(slot, histogram.cells * histogram.value)
    repeated = histogram.value > 1
    slot, value, cells = slot[repeated], histogram.value[repeated], histogram.cells[repeated]
    log_r_total = np.log(np.maximum(classes.pooled(n_groups).total, 1))

    for halving in range(1, _BISECTIONS + 1):
        r_total = np.exp(log_r_total)
        for _ in range(2):
            r *= (r_total / r.sum(1))[:, None]
            at = r.ravel()[slot]
            # The first and second derivatives in log r of the genes' terms; at the mode, pull is proportional to r.
            pull = detected + by_slot(slot, cells * at * (digamma(value + at) - digamma(1 + at)))
            curvature = detected + by_slot(slot, cells * at**2 * (1 / (at + 0.5) - 1 / (value + at - 0.5)))
            excess = np.log(pull / r * (r_total / pull.sum(1))[:, None])
            r *= np.exp(np.clip(excess * pull / curvature, -_LONGEST_STEP, _LONGEST_STEP))
        own = r_total[classes.group]
        exposure = np.log1p(classes.total / own) if shared_theta else digamma(classes.total + own) - digamma(own)
        slope = pull.sum(1) - r_total * (prior[1] + classes.sums(exposure, n_groups))
        log_r_total += np.sign(slope.sum() if shared_theta else slope) * _SEARCH_WIDTH / 2**halving

    r *= (np.exp(log_r_total) / r.sum(1))[:, None]
    at, r_total = r.ravel()[slot], r.sum(1)
    precision = detected + by_slot(slot, cells * at**2 * (polygamma(1, 1 + at) - polygamma(1, value + at)))
    own = r_total[classes.group]
    # The Hessian is diagonal plus rank one, so the Sherman-Morrison formula gives the ridge.
    coupling = classes.sums(classes.total / (own * (classes.total + own)), n_groups)
    variance = (r**2 / precision).sum(1)
    ridge_precision = np.maximum(r_total**2 * (1 / variance - coupling), 1 + prior[1] * r_total)
    return Estimate(r, precision, r / precision * (r_total / variance)[:, None], ridge_precision)

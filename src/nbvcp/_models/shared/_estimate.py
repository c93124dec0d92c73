"""The Dirichlet-multinomial estimate of `r`, from which every variant starts."""

from typing import NamedTuple

import numpy as np
from scipy.special import digamma, polygamma

from ..._counts import Histogram

_SEARCH_WIDTH = 14.0  # in log R, to either side of the mean total: a factor of a million
_BISECTIONS = 11  # which leave R within 1%
_NEWTON_STEPS = 2  # for r / R in each bisection; with one, R can end 40% short
_LONGEST_STEP = 3  # in log r, so that a poor start cannot throw a gene far off


class DepthClasses(NamedTuple):
    """Cells of one group with one total. They have the same posterior, so they share the guide's parameters."""

    group: np.ndarray
    total: np.ndarray
    cells: np.ndarray

    @classmethod
    def of(cls, group: np.ndarray, total: np.ndarray, cells: np.ndarray | None = None) -> DepthClasses:
        """Collect cells, or fractions of cells, leaving out the empty ones."""
        n_groups = group.max() + 1
        keys, class_of_cell = np.unique(total * n_groups + group, return_inverse=True)
        total, group = np.divmod(keys, n_groups)
        sizes = np.bincount(class_of_cell, cells).astype(float)
        filled = total > 0
        return cls(group[filled], total[filled].astype(float), sizes[filled])

    def sums(self, values: np.ndarray | float, n_groups: int) -> np.ndarray:
        """Sum over each group's cells."""
        return np.bincount(self.group, self.cells * values, n_groups)

    def pooled(self, n_groups: int) -> DepthClasses:
        """Return one class for each group, which is exact when capture is constant."""
        cells = self.sums(1, n_groups)
        mean_total = self.sums(self.total, n_groups) / np.maximum(cells, 1e-300)  # 0 in an empty group
        return DepthClasses(np.arange(n_groups), mean_total, cells)


class Pairs(NamedTuple):
    """A histogram's (gene, count) pairs, each with its slot in a flattened table of groups × genes."""

    slot: np.ndarray
    value: np.ndarray
    cells: np.ndarray
    shape: tuple[int, int]  # of the table

    @classmethod
    def of(cls, histogram: Histogram, shape: tuple[int, int]) -> Pairs:
        _, n_genes = shape
        return cls(histogram.group * n_genes + histogram.gene, histogram.value, histogram.cells, shape)

    def above_one(self) -> Pairs:
        """Leave out the counts of 1, whose term in the log-likelihood is just log r."""
        kept = self.value > 1
        return Pairs(self.slot[kept], self.value[kept], self.cells[kept], self.shape)

    def table(self, terms: np.ndarray) -> np.ndarray:
        """Add up a term for each pair into groups × genes."""
        n_groups, n_genes = self.shape
        return np.bincount(self.slot, terms, n_groups * n_genes).reshape(self.shape)


class Estimate(NamedTuple):
    """The mode of `r`, and the ridge of the posterior along which a group's `r` all rise as its θ falls."""

    r: np.ndarray  # groups × genes
    precision: np.ndarray  # of each log r, given θ
    ridge: np.ndarray  # d log r / d log R
    ridge_precision: np.ndarray  # of each group's log R


def estimate(pairs: Pairs, classes: DepthClasses, prior: tuple[float, float], *, shared_theta: bool) -> Estimate:
    """Search for each group's R = Σ r by bisection, around Newton steps for r / R; plain Newton can diverge."""
    n_groups, _ = pairs.shape
    prior_shape, prior_rate = prior
    detected = prior_shape + pairs.table(pairs.cells)  # the weight of log r in the log posterior
    repeated = pairs.above_one()
    r = prior_shape + pairs.table(pairs.cells * pairs.value)
    log_r_total = np.log(np.maximum(classes.pooled(n_groups).total, 1))

    for halving in range(1, _BISECTIONS + 1):
        r_total = np.exp(log_r_total)
        for _ in range(_NEWTON_STEPS):
            r = _summing_to(r_total, r)
            pull, curvature = _gene_derivatives(r, detected, repeated)
            # At the mode, each gene's pull is proportional to its r.
            excess = np.log(pull / r * (r_total / pull.sum(1))[:, None])
            r *= np.exp(np.clip(excess * pull / curvature, -_LONGEST_STEP, _LONGEST_STEP))

        # The cells' totals pull R down.
        of_class = r_total[classes.group]
        if shared_theta:
            exposure = np.log1p(classes.total / of_class)
        else:
            exposure = digamma(classes.total + of_class) - digamma(of_class)
        slope = pull.sum(1) - r_total * (prior_rate + classes.sums(exposure, n_groups))
        direction = np.sign(slope.sum() if shared_theta else slope)  # one θ makes all groups move together
        log_r_total += direction * _SEARCH_WIDTH / 2**halving

    r = _summing_to(np.exp(log_r_total), r)
    return _with_ridge(r, _precision(r, detected, repeated), classes, prior_rate)


def _summing_to(r_total: np.ndarray, r: np.ndarray) -> np.ndarray:
    return r * (r_total / r.sum(1))[:, None]


def _gene_derivatives(r: np.ndarray, detected: np.ndarray, repeated: Pairs) -> tuple[np.ndarray, np.ndarray]:
    """Return the slope of the genes' terms in log r, and a cheap approximation of `_precision`."""
    slot, value, cells, _ = repeated
    at = r.ravel()[slot]
    pull = detected + repeated.table(cells * at * (digamma(value + at) - digamma(1 + at)))
    # Trigamma(x) is about 1 / (x - 1/2).
    curvature = detected + repeated.table(cells * at**2 * (1 / (at + 0.5) - 1 / (value + at - 0.5)))
    return pull, curvature


def _precision(r: np.ndarray, detected: np.ndarray, repeated: Pairs) -> np.ndarray:
    slot, value, cells, _ = repeated
    at = r.ravel()[slot]
    return detected + repeated.table(cells * at**2 * (polygamma(1, 1 + at) - polygamma(1, value + at)))


def _with_ridge(r: np.ndarray, precision: np.ndarray, classes: DepthClasses, prior_rate: float) -> Estimate:
    """Find the ridge by the Sherman-Morrison formula, since the Hessian is diagonal plus rank one."""
    r_total = r.sum(1)
    of_class = r_total[classes.group]
    coupling = classes.sums(classes.total / (of_class * (classes.total + of_class)), len(r))
    variance = (r**2 / precision).sum(1)  # of R, given θ
    ridge = r / precision * (r_total / variance)[:, None]
    from_prior = 1 + prior_rate * r_total  # holds R where the counts look Poisson, and so do not
    ridge_precision = np.maximum(r_total**2 * (1 / variance - coupling), from_prior)
    return Estimate(r, precision, ridge, ridge_precision)

"""A negative binomial regression of summed counts on the side, with a free level for each block of sums.

A block is one sample's two sums, or all the unpaired sums together.
"""

from math import lgamma
from typing import Any, NamedTuple

import numba
import numpy as np

_LEVEL_STEPS, _CHANGE_STEPS = 100, 50
_SETTLED = 1e-3  # the size of a last step
_LONGEST_STEP = 2.0
_FAR = 15.0  # a log fold change that leaves a side without molecules as good as fitted


class Regression(NamedTuple):
    """Arrays of genes × sums, and of sums. The sums are ordered by block."""

    counts: np.ndarray
    dispersion: np.ndarray
    size: np.ndarray
    in_group: np.ndarray  # 1 for the group, 0 for the reference
    starts: np.ndarray  # of the blocks, and the end of the last

    def at(self, change: np.ndarray, genes: np.ndarray) -> np.ndarray:
        """Fit the levels, and return the deviance, and the slope and the curvature of the likelihood in the change."""
        found = np.empty((3, len(genes)))
        _profile(*self, change, genes, np.empty((1, len(self.size))), found)
        return found

    def best_change(self, start: np.ndarray) -> np.ndarray:
        """Maximise the likelihood, which is concave, by Newton steps that stay within a bracket."""
        seen = [self.counts @ side > 0 for side in (self.in_group, 1 - self.in_group)]
        change = np.where(seen[0] & seen[1], start, _FAR * (1.0 * seen[0] - seen[1]))
        genes, low, high = np.flatnonzero(seen[0] & seen[1]), change - 2 * _FAR, change + 2 * _FAR
        for _ in range(_CHANGE_STEPS):
            at = change[genes]
            _, slope, information = self.at(at, genes)
            low[genes], high[genes] = np.where(slope > 0, at, low[genes]), np.where(slope < 0, at, high[genes])
            newton = at + np.clip(slope / (information + 1e-9), -_LONGEST_STEP, _LONGEST_STEP)
            inside = (low[genes] < newton) & (newton < high[genes]) | (np.abs(newton - at) < _SETTLED)
            change[genes] = np.where(inside, newton, (low[genes] + high[genes]) / 2)
            genes = genes[np.abs(change[genes] - at) > _SETTLED]
        return change

    def fitted_means(self, change: np.ndarray) -> np.ndarray:
        """Return the sums' means, with the levels that fit best."""
        means = np.empty_like(self.counts)
        _profile(*self, change, np.arange(len(means)), means, np.empty((3, len(means))))
        return means

    def adjusted_likelihoods(self, means: np.ndarray, added: np.ndarray) -> np.ndarray:
        """Return genes × `added` log-likelihoods of raising the dispersion, less Cox and Reid's term for the means."""
        found = np.zeros((len(means), len(added)))
        _likelihoods(self.counts, self.dispersion, self.in_group, self.starts, means, added, found)
        return found


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _profile(
    counts: Any, dispersion: Any, size: Any, in_group: Any, starts: Any, change: Any, genes: Any, means: Any, found: Any
) -> None:
    """`means` has a row for each gene, or one row that all of them use as scratch space."""
    for i in range(len(genes)):
        u, phi, mean, fold = counts[genes[i]], dispersion[genes[i]], means[i % len(means)], np.exp(change[i])
        deviance = slope = information = 0.0
        for block in range(len(starts) - 1):
            members = range(starts[block], starts[block + 1])
            level = 0.0
            for _ in range(_LEVEL_STEPS):  # from the Poisson's solution, each sum is reweighted by 1 / (1 + φ μ)
                seen = expected = 0.0
                for j in members:
                    mean[j] = size[j] * (fold if in_group[j] else 1.0)
                    weight = 1 / (1 + phi[j] * level * mean[j])
                    seen, expected = seen + weight * u[j], expected + weight * mean[j]
                last, level = level, seen / expected
                if abs(level - last) <= _SETTLED * level:
                    break
            of_group = of_all = 1e-300
            for j in members:
                mean[j] *= level
                weight, r = 1 / (1 + phi[j] * mean[j]), 1 / phi[j]
                deviance += 2 * u[j] * np.log(u[j] / mean[j]) if u[j] > 0 else 0.0
                deviance -= 2 * (u[j] + r) * np.log1p((u[j] - mean[j]) / (mean[j] + r))
                slope += in_group[j] * weight * (u[j] - mean[j])
                curvature = weight**2 * mean[j] * (1 + phi[j] * u[j])
                of_group, of_all = of_group + in_group[j] * curvature, of_all + curvature
            information += of_group * (1 - of_group / of_all)
        found[0, i], found[1, i], found[2, i] = deviance, slope, information


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _likelihoods(counts: Any, dispersion: Any, in_group: Any, starts: Any, means: Any, added: Any, found: Any) -> None:
    for gene in range(len(counts)):
        u, mean = counts[gene], means[gene]
        for k in range(len(added)):
            total, information = 0.0, 1e-300
            for block in range(len(starts) - 1):
                of_group = of_all = 1e-300
                for j in range(starts[block], starts[block + 1]):
                    r = 1 / (dispersion[gene, j] + added[k])
                    total -= (u[j] + r) * np.log1p(mean[j] / r)
                    total += lgamma(u[j] + r) - lgamma(r) - u[j] * np.log(r) if u[j] > 1 else 0.0
                    weight = mean[j] / (1 + mean[j] / r)
                    of_group, of_all = of_group + in_group[j] * weight, of_all + weight
                total -= np.log(of_all) / 2
                information += of_group * (1 - of_group / of_all)
            found[gene, k] = total - np.log(information) / 2

"""A quasi-likelihood test of a gene's share of the molecules, with cells as the replicates.

A side's molecules U have the mean μ = share · Σx, and the variance μ (a + φ μ Σx² / (Σx)²). The first term is that of
sampling, in which a is 1 for UMIs and more for reads; thinning a side changes that term alone. The statistic is the
sum of the sides' deviances, given their Fano factors: the variance over the mean. The dispersion φ is taken around the
fold change that is being tested, as a permutation test would, so that a few unusual cells make no marker.
"""

from operator import itemgetter
from typing import NamedTuple

import numba
import numpy as np

from ._contrast import Contrast, invert, log_ratio
from ._offset import LEAST_GENES, common_change
from ._sums import Sums

_CERTAIN = 5.0  # the z of a p-value of 6e-7, which is significant at 0.05 even if it is the only one in 80,000 genes

_compiled = numba.njit(nogil=True, cache=True, error_model="numpy")


class Baseline(NamedTuple):
    """What all the genes of a comparison share."""

    reads: float  # for each molecule: the factor a
    offset: float  # the log ratio of shares that counts as no change
    dispersion: float  # how much the offset's own noise adds to φ
    extra_reads: tuple[float, ...] = (0, 0)  # a - 1 on each side, since their libraries may differ

    @classmethod
    def of(cls, group: Sums, reference: Sums, genes: np.ndarray, *, composition: bool) -> "Baseline":
        """Learn it from these genes. Without `composition`, shares are compared as they are."""
        genes = np.flatnonzero(genes & (group.u + reference.u > 0))
        if not len(genes):
            return cls(1, 0, 0)
        sides = group.map(lambda *both: np.stack(both), reference).of_genes(genes)
        molecules = sides.u.sum(0)
        reads = sides.reads_per_molecule()
        offset = common_change(*sides.u / reads) - np.log(group.x[0] / reference.x[0]) if composition else np.nan
        extra = tuple(sides.map(itemgetter([k])).reads_per_molecule() - 1 for k in range(2))
        if np.isnan(offset):
            return cls(reads, 0, 0, extra)
        # The share of most genes together varies from cell to cell, but hardly more than the steadier genes do.
        abundant = molecules >= np.sort(molecules)[-LEAST_GENES:][0]
        return cls(reads, offset, np.quantile(sides.of_genes(abundant).dispersion(reads), 0.25), extra)


class _Side(NamedTuple):
    """The sums that the test needs, named as in `Sums`."""

    u: np.ndarray
    uu: np.ndarray
    ux: np.ndarray
    x: float
    xx: float
    own_fano: np.ndarray  # around this side's own share, whatever the model says

    @classmethod
    def of(cls, sums: Sums, extra_reads: float) -> "_Side":
        own_fano = np.maximum(sums.squares / np.maximum(sums.u, 1), extra_reads)
        return cls(sums.u, sums.uu, sums.ux, float(sums.x[0]), float(sums.xx[0]), own_fano)


def contrast_cells(group: Sums, reference: Sums, baseline: Baseline) -> Contrast:
    """Contrast genes that have molecules on some side."""
    first = _Side.of(group, baseline.extra_reads[0])
    second = _Side.of(reference, baseline.extra_reads[1])
    sampling = np.clip((group.squares + reference.squares) / (group.u + reference.u), 1, baseline.reads)

    def test(change: np.ndarray, genes: np.ndarray) -> np.ndarray:
        return _z(first, second, sampling, float(baseline.dispersion), np.exp(change + baseline.offset), genes)

    change = log_ratio(first.u, first.x * np.exp(baseline.offset), second.u, second.x)
    variance = sum(np.maximum(side.own_fano, sampling) / np.maximum(side.u, 1) for side in (first, second))
    contrast = invert(test, change, np.sqrt(variance), (first.u > 0, second.u > 0))
    higher_mean = np.where(change > 0, group.u / group.cells, reference.u / reference.cells) / baseline.reads
    return contrast._replace(score=_ranking_score(contrast, higher_mean))


def _ranking_score(contrast: Contrast, higher_mean: np.ndarray) -> np.ndarray:
    """Stretch the part of z² that is beyond doubt by the size of the change, as a difference in log(1 + mean count).

    A dispersion around no change includes the change itself, so z levels off: all clean markers of a group get about
    the same, and the least variable would lead. The stretch changes no interval, and no p-value above 6e-7.
    """
    lower_mean = higher_mean * np.exp(-np.abs(contrast.change))
    gap = np.log1p(higher_mean) - np.log1p(lower_mean)
    beyond_doubt = np.maximum(contrast.score**2 - _CERTAIN**2, 0)
    return np.sign(contrast.score) * np.sqrt(contrast.score**2 + gap**2 * beyond_doubt)


@_compiled
def _z(
    first: _Side, second: _Side, sampling: np.ndarray, added: float, folds: np.ndarray, genes: np.ndarray
) -> np.ndarray:
    """Test whether the first side's share of each gene is its fold times the second's."""
    z = np.empty(len(genes))
    for i, gene in enumerate(genes):
        fold = folds[i]
        u1 = first.u[gene]
        u2 = second.u[gene]
        share2 = (u1 + u2) / (fold * first.x + second.x)
        share1 = fold * share2

        squared_means = share1**2 * first.xx + share2**2 * second.xx
        products = share1 * first.ux[gene] + share2 * second.ux[gene]
        squared_residuals = first.uu[gene] + second.uu[gene] - 2 * products + squared_means
        dispersion = added + max(squared_residuals - sampling[gene] * (u1 + u2), 0) / squared_means
        fano1 = sampling[gene] + dispersion * share1 * first.xx / first.x
        fano2 = sampling[gene] + dispersion * share2 * second.xx / second.x

        weighted_share = (u1 / fano1 + u2 / fano2) / (fold * first.x / fano1 + second.x / fano2)
        mean1 = fold * weighted_share * first.x
        mean2 = weighted_share * second.x
        deviance = _deviance(u1, mean1, fano1, sampling[gene]) + _deviance(u2, mean2, fano2, sampling[gene])
        # The log ratio's variance from the sides' own residuals counts where it is the larger: a sandwich estimate.
        sandwich = first.own_fano[gene] / mean1 + second.own_fano[gene] / mean2
        modelled = fano1 / mean1 + fano2 / mean2
        z[i] = np.sqrt(max(deviance, 0) / max(sandwich / modelled, 1))
    return z


@_compiled
def _deviance(count: float, mean: float, fano: float, sampling: float) -> float:
    """Return the deviance of a scaled negative binomial, in which scale and shape share the excess variance equally.

    With the scale alone the upper tail would be too short for real counts, and with the shape alone the lower one.
    """
    scale = np.sqrt(fano * sampling)
    r = mean / max(fano / scale - 1, 1e-9)  # in units of the count; without any excess this is the Poisson
    saturated = count * np.log(count / mean) if count > 0 else 0.0
    return 2 * (saturated - (count + r) * np.log1p((count - mean) / (mean + r))) / scale

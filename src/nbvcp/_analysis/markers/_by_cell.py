"""A quasi-likelihood test of a gene's share of the molecules, with cells as the replicates.

A side's molecules U have the mean μ = share · Σx, and the variance μ (a + φ μ Σx² / (Σx)²). The first term is that of
sampling, in which a is 1 for UMIs and more for reads; thinning a side changes that term alone. The statistic is the
sum of the sides' deviances, given their Fano factors: the variance over the mean. The dispersion φ is taken around the
fold change that is being tested, as a permutation test would, so that a few unusual cells make no marker.
"""

from typing import NamedTuple

import numba
import numpy as np

from ._contrast import Contrast, invert, log_ratio
from ._offset import LEAST_GENES, common_change, most_abundant
from ._sums import Sums

_CERTAIN = 5.0  # the z of a p-value of 6e-7, which is significant at 0.05 even if it is the only one in 80,000 genes
_STEADY_QUANTILE = 0.25  # of the abundant genes' dispersions; the higher ones are those of markers

_compiled = numba.njit(nogil=True, cache=True, error_model="numpy")


class Baseline(NamedTuple):
    """What all the genes of a comparison share."""

    reads_per_molecule: float = 1  # the factor a
    offset: float = 0  # the log ratio of shares that counts as no change
    offset_dispersion: float = 0  # how much the offset's own noise adds to φ; without it, more hits are false
    # a - 1 on each side. Their libraries may differ, and a small side's residuals may not show it in one gene.
    extra_reads_of_group: float = 0
    extra_reads_of_reference: float = 0

    @classmethod
    def of(cls, group: Sums, reference: Sums, genes: np.ndarray, *, composition: bool) -> Baseline:
        """Learn it from these genes. Without `composition`, shares are compared as they are."""
        genes = np.flatnonzero(genes & (group.u + reference.u > 0))
        if not len(genes):
            return cls()
        sides = group.above(reference).of_genes(genes)
        reads = sides.reads_per_molecule()
        baseline = cls(
            reads_per_molecule=reads,
            extra_reads_of_group=sides.of_rows([0]).reads_per_molecule() - 1,
            extra_reads_of_reference=sides.of_rows([1]).reads_per_molecule() - 1,
        )
        if not composition:
            return baseline
        in_group, in_reference = sides.u / reads
        offset = common_change(in_group, in_reference) - np.log(group.x[0] / reference.x[0])
        if np.isnan(offset):
            return baseline
        return baseline._replace(offset=offset, offset_dispersion=_offset_dispersion(sides, reads))


def _offset_dispersion(sides: Sums, reads_per_molecule: float) -> float:
    """Return how much the share of most genes together varies between cells: about as much as a steady gene's."""
    abundant = most_abundant(sides.u.sum(0), LEAST_GENES)
    return float(np.quantile(sides.of_genes(abundant).dispersion(reads_per_molecule), _STEADY_QUANTILE))


class _Side(NamedTuple):
    """The sums that the test needs, named as in `Sums`."""

    u: np.ndarray
    uu: np.ndarray
    ux: np.ndarray
    x: float
    xx: float
    own_fano: np.ndarray  # around this side's own share, whatever the model says

    @classmethod
    def of(cls, sums: Sums, extra_reads: float) -> _Side:
        own_fano = np.maximum(sums.squared_residuals / np.maximum(sums.u, 1), extra_reads)
        return cls(sums.u, sums.uu, sums.ux, float(sums.x[0]), float(sums.xx[0]), own_fano)


def contrast_cells(group: Sums, reference: Sums, baseline: Baseline) -> Contrast:
    """Contrast genes that have molecules on some side."""
    first = _Side.of(group, baseline.extra_reads_of_group)
    second = _Side.of(reference, baseline.extra_reads_of_reference)
    # Sampling cannot account for more variance than a gene shows.
    observed_fano = (group.squared_residuals + reference.squared_residuals) / (group.u + reference.u)
    sampling_fano = np.clip(observed_fano, 1, baseline.reads_per_molecule)

    def test(change: np.ndarray, genes: np.ndarray) -> np.ndarray:
        folds = np.exp(change + baseline.offset)
        return _z(first, second, sampling_fano, float(baseline.offset_dispersion), folds, genes)

    change = log_ratio(first.u, first.x * np.exp(baseline.offset), second.u, second.x)
    variance = sum(np.maximum(side.own_fano, sampling_fano) / np.maximum(side.u, 1) for side in (first, second))
    contrast = invert(test, change, np.sqrt(variance), seen=(first.u > 0, second.u > 0))
    higher_mean = np.where(change > 0, group.u / group.cells, reference.u / reference.cells)
    return contrast._replace(score=_ranking_score(contrast, higher_mean / baseline.reads_per_molecule))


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
    first: _Side,
    second: _Side,
    sampling_fano: np.ndarray,
    offset_dispersion: float,
    folds: np.ndarray,
    genes: np.ndarray,
) -> np.ndarray:
    """Test whether the first side's share of each gene is its fold times the second's."""
    z = np.empty(len(genes))
    for i, gene in enumerate(genes):
        fold = folds[i]
        sampling = sampling_fano[gene]
        u1 = first.u[gene]
        u2 = second.u[gene]
        share2 = (u1 + u2) / (fold * first.x + second.x)
        share1 = fold * share2

        # φ by moments, from Σ (u - share · x)² over the cells of both sides.
        squared_means = share1**2 * first.xx + share2**2 * second.xx
        products = share1 * first.ux[gene] + share2 * second.ux[gene]
        squared_residuals = first.uu[gene] + second.uu[gene] - 2 * products + squared_means
        dispersion = offset_dispersion + max(squared_residuals - sampling * (u1 + u2), 0) / squared_means
        fano1 = sampling + dispersion * share1 * first.xx / first.x
        fano2 = sampling + dispersion * share2 * second.xx / second.x

        # The quasi-likelihood's estimate of the shares, in which each side is weighted by 1 / its Fano factor.
        weighted_share = (u1 / fano1 + u2 / fano2) / (fold * first.x / fano1 + second.x / fano2)
        mean1 = fold * weighted_share * first.x
        mean2 = weighted_share * second.x
        deviance = _deviance(u1, mean1, fano1, sampling) + _deviance(u2, mean2, fano2, sampling)
        # The log ratio's variance from the sides' own residuals counts where it is the larger: a sandwich estimate.
        # Without it, a small group that varies more than the rest gets false markers.
        sandwich = first.own_fano[gene] / mean1 + second.own_fano[gene] / mean2
        modelled = fano1 / mean1 + fano2 / mean2
        inflation = max(sandwich / modelled, 1)
        z[i] = np.sqrt(max(deviance, 0) / inflation)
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

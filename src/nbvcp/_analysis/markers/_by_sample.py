"""A likelihood-ratio test on each sample's summed counts, with samples as the replicates.

A sum with the mean μ has the relative variance 1 / μ + φ_cells / n + φ_samples. The second term, for its n cells,
is measured within the samples, so that a sample of few cells weighs less. The third is moderated across genes, and
estimated apart for pairs and for unpaired samples, since only those also differ by their donors.
"""

import numpy as np

from ._contrast import Contrast, invert, log_ratio
from ._glm import Estimate, Regression
from ._layout import Layout
from ._moderation import DISPERSIONS, moderated
from ._offset import common_change
from ._sums import Sums

_TYPICAL_DISPERSION = 0.05  # for the means from which dispersions are estimated; it matters little
# The share of a gene's overall rate that doublets and mislabelled cells can bring into a sample that lacks the gene.
_STRAY_SHARE = 0.05
# The likelihood ratio overstates the evidence of a few molecules, so it is scaled by I / (I + this), for the Poisson
# information I. A 1 would match the exact binomial test; more allows for bursts that so few molecules cannot reveal.
_DOUBTED_INFORMATION = 3
# Genes vary together, so thousands do not fix the prior's scale if they all come from a few samples. For d residual
# degrees of freedom, this over d² is added to 1 / the t's. With less, arbitrary splits of five donors give more hits.
_SHARED_NOISE = 0.1
_FOREIGN_VARIANCE = 30  # times the ordinary one; with much less, the bursts of ordinary cells would pass too
_LEAST_INFORMATION = 0.1  # an estimate with less has a standard error of over 3, and may be on its way to infinity


def size_offsets(sums: Sums, genes: np.ndarray) -> np.ndarray:
    """Return the log of each sum's share in most `genes`, relative to that of all the sums together."""
    sums = sums.of_genes(genes)
    counts, totals = sums.u / sums.reads_per_molecule(), sums.x[:, 0]
    pooled = counts.sum(0)
    changes = np.array([common_change(row, pooled - row) for row in counts])
    # Against the others together, a sum with the odds e^change holds this part of a typical gene.
    return np.nan_to_num(-np.logaddexp(0, -changes) - np.log(totals / totals.sum()))


def contrast_samples(sums: Sums, size: np.ndarray, layout: Layout) -> Contrast:
    """Contrast genes that have molecules."""
    if not sums.u.size:
        return Contrast(*np.empty((4, 0)))
    counts = np.ascontiguousarray(sums.u.T)
    in_group = counts @ layout.in_group
    in_reference = counts @ ~layout.in_group
    rough = log_ratio(in_group, size @ layout.in_group, in_reference, size @ ~layout.in_group)
    between_cells = _between_cells(sums, size, layout.in_group)
    dispersion, freedom = _dispersions(counts, between_cells, size, layout, rough)

    regression = Regression(counts, dispersion, size, layout)
    best = regression.fit(rough)
    share = size @ layout.in_group / size.sum()
    trust = 1 / (1 + _DOUBTED_INFORMATION / (counts.sum(1) * share * (1 - share)))

    def test(change: np.ndarray, genes: np.ndarray) -> np.ndarray:
        t_squared = np.maximum(regression.deviance_at(change, genes, best) - best.deviance[genes], 0) * trust[genes]
        n = freedom[genes]
        return (8 * n + 1) / (8 * n + 3) * np.sqrt(n * np.log1p(t_squared / n))  # Wallace's z for a t

    change = _finite_change(best, counts, dispersion, size, layout)
    return invert(test, change, 1 / np.sqrt(best.information + 0.5), (in_group > 0, in_reference > 0))


def _between_cells(sums: Sums, size: np.ndarray, in_group: np.ndarray) -> np.ndarray:
    """Return the relative variance that each sum has from its cells, as genes × sums.

    It is the gene's dispersion over the sum's cells. Where a few foreign cells give a sum far more variance than that,
    its own counts as well, so that those cells cannot set the mean of their side.
    """
    relative = np.outer(sums.xx / sums.x**2, sums.dispersion())
    own = sums.squares
    for side in (in_group, ~in_group):
        means = np.maximum(np.outer(size[side], sums.u[side].sum(0) / size[side].sum()), 1)
        ordinary = means + relative[side] * means**2
        relative[side] += np.maximum(own[side] - _FOREIGN_VARIANCE * ordinary, 0) / means**2
    return relative.T


def _finite_change(
    best: Estimate, counts: np.ndarray, dispersion: np.ndarray, size: np.ndarray, layout: Layout
) -> np.ndarray:
    """Where zeros leave the change unbounded, fit it with one small rate added to every sum.

    That rate gives the lower side half a molecule, as in `log_ratio`. A change that a covariate can explain goes to 0.
    """
    change = best.coefficients[:, -1].copy()
    genes = np.flatnonzero(best.information < _LEAST_INFORMATION)
    lower_size = np.where(change[genes] > 0, size @ ~layout.in_group, size @ layout.in_group)
    padded = Regression(counts[genes] + 0.5 * size / lower_size[:, None], dispersion[genes], size, layout)
    change[genes] = padded.fit(np.zeros(len(genes))).coefficients[:, -1]
    return change


def _dispersions(
    counts: np.ndarray, between_cells: np.ndarray, size: np.ndarray, layout: Layout, rough: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each sum's dispersion for each gene, and each gene's degrees of freedom (Satterthwaite's)."""
    dispersion = between_cells.copy()
    information = np.zeros(len(counts))
    unreliability = np.zeros(len(counts))
    for sums, part in layout.parts():
        between, freedom, variance = _between_samples(counts[:, sums], between_cells[:, sums], size[sums], part, rough)
        dispersion[:, sums] += between[:, None]
        # Parts that are each confounded with a covariate can still show the change together.
        weight = max(part.side_information(), _LEAST_INFORMATION) / variance
        information += weight
        unreliability += weight**2 / freedom
    return dispersion, information**2 / unreliability


def _between_samples(
    counts: np.ndarray, between_cells: np.ndarray, size: np.ndarray, layout: Layout, rough: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the dispersion between samples, its degrees of freedom, and a typical sum's whole relative variance."""
    typical = between_cells + _TYPICAL_DISPERSION
    means = Regression(counts, typical, size, layout).fit(rough).means
    level = (counts.sum(1, keepdims=True) + 0.5) * size / size.sum()
    # Where a gene is all but off, stray molecules vary a lot, which says nothing of how it varies where it is on.
    stray = (_STRAY_SHARE * level / np.maximum(means, 1e-6 * level)) ** 2  # kept finite for a mean of 0
    likelihoods = Regression(counts, between_cells + stray, size, layout).adjusted_likelihoods(means, DISPERSIONS)
    sampling = 1 / (1 / (1 / level + typical)).mean(1) - _TYPICAL_DISPERSION
    between, freedom = moderated(likelihoods, counts.sum(1), sampling)
    between += _STRAY_SHARE**2  # what the strays add where there is no change
    freedom = 1 / (1 / freedom + _SHARED_NOISE / layout.residual_freedom() ** 2)
    return between, freedom, sampling + between

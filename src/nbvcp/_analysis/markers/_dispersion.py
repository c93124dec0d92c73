"""The dispersion of each sample's sum.

A sum with the mean μ has the relative variance 1 / μ + φ_cells / n + φ_samples. The second term, for its n cells,
is measured within the samples, so that a sample of few cells weighs less. The third is moderated across genes, and
estimated apart for pairs and for unpaired samples, since only those also differ by their donors.
"""

import numpy as np

from ._glm import Regression
from ._layout import Layout
from ._moderation import DISPERSIONS, moderated
from ._sums import Sums

_TYPICAL_DISPERSION = 0.05  # for the means from which dispersions are estimated; it matters little
# The share of a gene's overall rate that doublets and mislabelled cells can bring into a sample that lacks the gene.
_STRAY_SHARE = 0.05
# Genes vary together, so thousands do not fix the prior's scale if they all come from a few samples. For d residual
# degrees of freedom, this over d² is added to 1 / the t's. With less, arbitrary splits of five donors give more hits.
_SHARED_NOISE = 0.1
_FOREIGN_VARIANCE = 30  # times the ordinary one; with much less, the bursts of ordinary cells would pass too
_LEAST_WEIGHT = 0.1  # parts that are each confounded with a covariate can still show the change together


def dispersions(sums: Sums, size: np.ndarray, layout: Layout, rough: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the dispersions as genes × sums, and each gene's degrees of freedom (Satterthwaite's).

    `rough` is a guess at the log fold changes.
    """
    counts = sums.u.T
    between_cells = _between_cells(sums, size, layout.in_group)
    dispersion = between_cells.copy()
    information = np.zeros(len(counts))
    unreliability = np.zeros(len(counts))
    for rows, part in layout.parts():
        between, freedom, variance = _between_samples(counts[:, rows], between_cells[:, rows], size[rows], part, rough)
        dispersion[:, rows] += between[:, None]
        weight = max(part.side_information(), _LEAST_WEIGHT) / variance
        information += weight
        unreliability += weight**2 / freedom
    return dispersion, information**2 / unreliability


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

"""The dispersion of each pseudobulk.

One with the mean μ has the relative variance 1 / μ + φ_cells / n + φ_samples. The second term, for its n cells, is
measured within the samples, so that a sample of few cells weighs less. The third is moderated across genes, and
estimated apart for pairs and for unpaired samples, since only those also differ by their donors.
"""

from typing import NamedTuple

import numpy as np

from ._glm import Regression
from ._layout import Layout
from ._moderation import DISPERSIONS, moderated
from ._sums import Sums

_TYPICAL_DISPERSION = 0.05  # for the means from which dispersions are estimated; it matters little
# The share of a gene's overall rate that doublets and mislabelled cells can bring into a sample that lacks the gene.
# Without it, a few such molecules hide a gene that a condition switches on.
_FOREIGN_SHARE = 0.05
# Genes vary together, so thousands do not fix the prior's scale if they all come from a few samples. For d residual
# degrees of freedom, this over d² is added to 1 / the t's. With less, arbitrary splits of five donors give more hits.
_SHARED_NOISE = 0.1
_FOREIGN_VARIANCE = 30  # times the ordinary one; with much less, the bursts of ordinary cells would pass too
_LEAST_WEIGHT = 0.1  # parts that are each confounded with a covariate can still show the change together


class _BetweenSamples(NamedTuple):
    """For each gene."""

    dispersion: np.ndarray
    freedom: np.ndarray
    whole_variance: np.ndarray  # of a typical pseudobulk, relative to its squared mean


def dispersions(
    sums: Sums, size: np.ndarray, layout: Layout, rough_change: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the dispersions as genes × pseudobulks, and each gene's degrees of freedom.

    Those of pairs and of unpaired samples are combined as by Satterthwaite: (Σ w)² / Σ (w² / freedom), where w is
    what each part says of the fold change.
    """
    counts = sums.u.T
    between_cells = _between_cells(sums, size, layout.in_group)
    dispersion = between_cells.copy()
    summed_weights = np.zeros(len(counts))
    summed_squares = np.zeros(len(counts))
    for rows, part in layout.parts():
        between_samples = _between_samples(counts[:, rows], between_cells[:, rows], size[rows], part, rough_change)
        dispersion[:, rows] += between_samples.dispersion[:, None]
        weight = max(part.side_information(), _LEAST_WEIGHT) / between_samples.whole_variance
        summed_weights += weight
        summed_squares += weight**2 / between_samples.freedom
    return dispersion, summed_weights**2 / summed_squares


def _between_cells(sums: Sums, size: np.ndarray, in_group: np.ndarray) -> np.ndarray:
    """Return the relative variance that each pseudobulk has from its cells, as genes × pseudobulks.

    It is the gene's dispersion over the effective number of cells, (Σx)² / Σx². Where a few foreign cells give far
    more variance than that, the excess counts as well, so that those cells cannot set the mean of their side.
    """
    relative = np.outer(sums.xx / sums.x**2, sums.dispersion())
    observed = sums.squared_residuals
    for side in (in_group, ~in_group):
        rate = sums.u[side].sum(0) / size[side].sum()
        means = np.maximum(np.outer(size[side], rate), 1)
        ordinary = means + relative[side] * means**2
        excess = np.maximum(observed[side] - _FOREIGN_VARIANCE * ordinary, 0)
        relative[side] += excess / means**2
    return relative.T


def _between_samples(
    counts: np.ndarray, between_cells: np.ndarray, size: np.ndarray, layout: Layout, rough_change: np.ndarray
) -> _BetweenSamples:
    first_guess = between_cells + _TYPICAL_DISPERSION
    means = Regression(counts, first_guess, size, layout).fit(rough_change).means
    means_without_change = (counts.sum(1, keepdims=True) + 0.5) * size / size.sum()

    # Where a gene is all but off, foreign molecules vary a lot, which says nothing of how it varies where it is on.
    nonzero_means = np.maximum(means, 1e-6 * means_without_change)
    from_foreign = (_FOREIGN_SHARE * means_without_change / nonzero_means) ** 2
    regression = Regression(counts, between_cells + from_foreign, size, layout)
    log_likelihoods = regression.adjusted_likelihoods(means, DISPERSIONS)

    precision = 1 / (1 / means_without_change + first_guess)
    within_samples = 1 / precision.mean(1) - _TYPICAL_DISPERSION
    dispersion, freedom = moderated(log_likelihoods, counts.sum(1), within_samples)
    dispersion += _FOREIGN_SHARE**2  # what foreign molecules add where there is no change
    freedom = 1 / (1 / freedom + _SHARED_NOISE / layout.residual_freedom() ** 2)
    return _BetweenSamples(dispersion, freedom, within_samples + dispersion)

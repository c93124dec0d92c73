"""A likelihood-ratio test on each sample's summed counts, with samples as the replicates.

A sum with the mean μ has the relative variance 1 / μ + φ_cells / n + φ_samples. The second term, for its n cells,
is measured within the samples, so that a sample of few cells weighs less. The third is moderated across genes, and
estimated apart for pairs and for unpaired samples, since only those also differ by their donors.
"""

import numpy as np

from ._contrast import Contrast, invert, log_ratio
from ._glm import Regression
from ._moderation import DISPERSIONS, moderated
from ._offset import common_change
from ._sums import Sums

_TYPICAL_DISPERSION = 0.05  # for the means from which dispersions are estimated; it matters little


def size_offsets(sums: Sums, genes: np.ndarray) -> np.ndarray:
    """Return the log of each sum's share in most `genes`, relative to that of all the sums together."""
    sums = sums.of_genes(genes)
    counts, totals = sums.u / sums.reads_per_molecule(), sums.x[:, 0]
    pooled = counts.sum(0)
    changes = np.array([common_change(row, pooled - row) for row in counts])
    # Against the others together, a sum with the odds e^change holds this part of a typical gene.
    return np.nan_to_num(-np.logaddexp(0, -changes) - np.log(totals / totals.sum()))


def contrast_samples(sums: Sums, size: np.ndarray, in_group: np.ndarray, n_pairs: int) -> Contrast:
    """Contrast genes that have molecules. The first sums are the pairs, side by side; the others are unpaired."""
    if not sums.u.size:
        return Contrast(*np.empty((4, 0)))
    counts, side = np.ascontiguousarray(sums.u.T), in_group.astype(float)
    dispersion = np.outer(sums.dispersion(), sums.xx / sums.x**2)
    starts = np.unique(np.append(np.arange(0, 2 * n_pairs + 1, 2), len(size)))
    sides = counts @ side, counts @ (1 - side)
    rough = log_ratio(sides[0], size @ side, sides[1], size @ (1 - side))

    information, unreliability = np.zeros((2, len(counts)))
    for blocks in (starts[: n_pairs + 1], starts[n_pairs:]):
        if len(blocks) > 1:
            part = slice(blocks[0], blocks[-1])
            of_counts, of_cells = (np.ascontiguousarray(table[:, part]) for table in (counts, dispersion))
            alone = Regression(of_counts, of_cells, size[part], side[part], blocks - blocks[0])
            between, freedom, weight = _between_samples(alone, rough)
            dispersion[:, part] += between[:, None]
            information, unreliability = information + weight, unreliability + weight**2 / freedom
    freedom = information**2 / unreliability  # Satterthwaite's

    regression, seen = Regression(counts, dispersion, size, side, starts), (sides[0] > 0, sides[1] > 0)
    best = regression.best_change(rough)
    least_deviance, _, information = regression.at(best, np.arange(len(counts)))
    # The likelihood ratio overstates the evidence of a few molecules. This brings its small p-values to the exact
    # binomial test's: 11 molecules against none get 0.001, not 0.0001.
    share = size @ side / size.sum()
    trust = 1 / (1 + 1 / (counts.sum(1) * share * (1 - share)))

    def test(change: np.ndarray, genes: np.ndarray) -> np.ndarray:
        t_squared = np.maximum(regression.at(change, genes)[0] - least_deviance[genes], 0) * trust[genes]
        n = freedom[genes]
        return (8 * n + 1) / (8 * n + 3) * np.sqrt(n * np.log1p(t_squared / n))  # Wallace's z for a t

    return invert(test, np.where(seen[0] & seen[1], best, rough), 1 / np.sqrt(information + 0.5), seen)


def _between_samples(sums: Regression, start: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the dispersion to add to that between cells, its degrees of freedom, and the information in the `sums`."""
    typical = sums._replace(dispersion=sums.dispersion + _TYPICAL_DISPERSION)
    likelihoods = sums.adjusted_likelihoods(typical.fitted_means(typical.best_change(start)), DISPERSIONS)
    level = (sums.counts.sum(1, keepdims=True) + 0.5) * sums.size / sums.size.sum()
    sampling = 1 / (1 / (1 / level + typical.dispersion)).mean(1) - _TYPICAL_DISPERSION
    between, freedom = moderated(likelihoods, sums.counts.sum(1), sampling)
    in_group = sums.in_group.mean()
    return between, freedom, len(sums.size) * in_group * (1 - in_group) / (sampling + between)

"""A likelihood-ratio test on each sample's summed counts, with samples as the replicates."""

import numpy as np

from ._contrast import Contrast, invert, log_ratio
from ._dispersion import dispersions
from ._glm import Estimate, Regression
from ._layout import Layout
from ._offset import common_change
from ._sums import Sums

# The likelihood ratio overstates the evidence of a few molecules, so it is scaled by I / (I + this), for the Poisson
# information I. A 1 would match the exact binomial test; more allows for bursts that so few molecules cannot reveal.
_DOUBTED_INFORMATION = 3
_LEAST_INFORMATION = 0.1  # an estimate with less has a standard error of over 3, and may be on its way to infinity


def size_offsets(sums: Sums, genes: np.ndarray) -> np.ndarray:
    """Return the log of each sum's share in most `genes`, relative to that of all the sums together."""
    sums = sums.of_genes(genes)
    counts = sums.u / sums.reads_per_molecule()
    totals = sums.x[:, 0]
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
    dispersion, freedom = dispersions(sums, size, layout, rough)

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

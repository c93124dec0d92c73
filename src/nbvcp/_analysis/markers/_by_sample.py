"""A likelihood-ratio test with samples as the replicates. A pseudobulk is the sum of a sample's cells on one side."""

import numpy as np

from ._contrast import Contrast, invert, log_ratio, poisson_information
from ._dispersion import dispersions
from ._glm import Estimate, Regression
from ._layout import Layout
from ._offset import common_change
from ._sums import Sums

# The likelihood ratio overstates the evidence of a few molecules, so it is scaled by I / (I + this), for the Poisson
# information I. A 1 would match the exact binomial test; more allows for bursts that so few molecules cannot reveal.
# With less, such genes crowd the top of the ranking, and false discoveries rise.
_DOUBTED_INFORMATION = 3
_LEAST_INFORMATION = 0.1  # an estimate with less has a standard error of over 3, and may be on its way to infinity
_PSEUDOCOUNT = 0.5  # molecules, as in `log_ratio`


def size_offsets(sums: Sums, genes: np.ndarray) -> np.ndarray:
    """Return the log of each pseudobulk's share in most `genes`, relative to that of all of them together."""
    sums = sums.of_genes(genes)
    counts = sums.u / sums.reads_per_molecule()
    totals = sums.x[:, 0]
    pooled = counts.sum(0)
    changes = np.array([common_change(row, pooled - row) for row in counts])
    # Against the others together, a pseudobulk with the odds e^change holds this part of a typical gene.
    log_part_of_gene = -np.logaddexp(0, -changes)
    log_part_of_total = np.log(totals / totals.sum())
    return np.nan_to_num(log_part_of_gene - log_part_of_total)


def contrast_samples(sums: Sums, size: np.ndarray, layout: Layout) -> Contrast:
    """Contrast genes that have molecules. `size` is each pseudobulk's total, with its offset."""
    if not sums.u.size:
        nothing = np.empty(0)
        return Contrast(nothing, nothing, nothing, nothing)
    counts = np.ascontiguousarray(sums.u.T)
    in_group = counts @ layout.in_group
    in_reference = counts @ ~layout.in_group
    rough_change = log_ratio(in_group, size @ layout.in_group, in_reference, size @ ~layout.in_group)
    dispersion, freedom = dispersions(sums, size, layout, rough_change)

    regression = Regression(counts, dispersion, size, layout)
    best = regression.fit(rough_change)
    information = poisson_information(counts.sum(1), size @ layout.in_group / size.sum())
    trust = 1 / (1 + _DOUBTED_INFORMATION / information)

    def test(change: np.ndarray, genes: np.ndarray) -> np.ndarray:
        likelihood_ratio = np.maximum(regression.deviance_at(change, genes, best) - best.deviance[genes], 0)
        return _t_as_z(likelihood_ratio * trust[genes], freedom[genes])

    change = _finite_change(best, counts, dispersion, size, layout)
    rough_error = 1 / np.sqrt(best.information + _PSEUDOCOUNT)
    return invert(test, change, rough_error, seen=(in_group > 0, in_reference > 0))


def _t_as_z(t_squared: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    """Return the z that has the tail of a t, by Wallace's approximation."""
    return (8 * freedom + 1) / (8 * freedom + 3) * np.sqrt(freedom * np.log1p(t_squared / freedom))


def _finite_change(
    best: Estimate, counts: np.ndarray, dispersion: np.ndarray, size: np.ndarray, layout: Layout
) -> np.ndarray:
    """Where zeros leave the change unbounded, fit it with one small rate added to every pseudobulk.

    That rate gives the lower side half a molecule. A change that a covariate can explain goes to 0.
    """
    change = best.change.copy()
    genes = np.flatnonzero(best.information < _LEAST_INFORMATION)
    lower_size = np.where(change[genes] > 0, size @ ~layout.in_group, size @ layout.in_group)
    padded_counts = counts[genes] + _PSEUDOCOUNT * size / lower_size[:, None]
    padded = Regression(padded_counts, dispersion[genes], size, layout)
    change[genes] = padded.fit(np.zeros(len(genes))).change
    return change

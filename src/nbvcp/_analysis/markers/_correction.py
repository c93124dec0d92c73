"""P-values, and their correction for testing many genes."""

import numpy as np
from scipy import special, stats

from ._contrast import poisson_information
from ._sums import Sums

# The information at which counting noise gives a doubling a z of 4, about what a hit among 10,000 genes needs.
_HALF_WEIGHT_INFORMATION = (4 / np.log(2)) ** 2


def power_weights(group: Sums, reference: Sums) -> np.ndarray:
    """Weigh genes by whether they have the molecules to show a change, so that the rare ones do not dilute the others.

    It is a smooth form of DESeq2's independent filtering, and like that ignores which side the molecules are on.
    With equal weights, about a quarter fewer changes are found.
    """
    information = poisson_information(group.u + reference.u, group.x / (group.x + reference.x))
    return information**2 / (information**2 + _HALF_WEIGHT_INFORMATION**2)


def p_values(scores: np.ndarray) -> np.ndarray:
    """Return the two-sided p-values of z scores."""
    return 2 * special.ndtr(-np.abs(scores))


def adjusted(pvals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Apply Benjamini and Hochberg's correction with weights (Genovese et al. 2006). A weight of 0 means no test."""
    tested = weights > 0
    pvals_adj = np.ones(len(pvals))
    if tested.any():
        weighted = np.minimum(pvals[tested] * weights[tested].mean() / weights[tested], 1)
        pvals_adj[tested] = np.maximum(stats.false_discovery_control(weighted), pvals[tested])
    return pvals_adj

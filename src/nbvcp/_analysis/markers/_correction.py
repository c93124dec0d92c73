"""P-values, and their correction for testing many genes."""

import numpy as np
from scipy import special, stats


def p_values(scores: np.ndarray) -> np.ndarray:
    """Return the two-sided p-values of z scores."""
    return 2 * special.ndtr(-np.abs(scores))


def adjusted(pvals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Apply Benjamini and Hochberg's correction with weights (Genovese et al. 2006). A weight of 0 means no test."""
    tested = weights > 0
    found = np.ones(len(pvals))
    if tested.any():
        weighted = np.minimum(pvals[tested] * weights[tested].mean() / weights[tested], 1)
        found[tested] = np.maximum(stats.false_discovery_control(weighted), pvals[tested])
    return found

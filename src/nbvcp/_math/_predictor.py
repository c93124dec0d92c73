"""The factor model's linear predictor: log mean = log size + intercept + factors · loadings.

It is the cells' terms times the genes' terms, as one matrix product. A gene's `coefficients` are its intercept, and
then its loadings.
"""

import numpy as np


def cell_terms(factors: np.ndarray, log_size: np.ndarray | float) -> np.ndarray:
    """Return a row for each cell: its log size, 1, and its factors."""
    return after(log_size, after(1, factors))


def gene_terms(coefficients: np.ndarray) -> np.ndarray:
    """Return a row for each gene: 1, its intercept, and its loadings."""
    return after(1, coefficients)


def log_rates(factors: np.ndarray, coefficients: np.ndarray, log_size: np.ndarray | float = 0) -> np.ndarray:
    """Return the product, cells × genes."""
    return cell_terms(factors, log_size) @ gene_terms(coefficients).T


def after(first: np.ndarray | float, columns: np.ndarray) -> np.ndarray:
    """Put one column before the others, in float32."""
    joined = np.empty((len(columns), 1 + columns.shape[1]), np.float32)
    joined[:, 0] = first
    joined[:, 1:] = columns
    return joined

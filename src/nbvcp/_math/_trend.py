"""The trend of a genes' parameter with expression, around which rare genes are pooled."""

import numpy as np


def expression_trend(values: np.ndarray, weights: np.ndarray, molecules: np.ndarray) -> np.ndarray:
    """Return the parabola in log expression through Σ values / Σ weights, flattened where weights are few."""
    x = np.log(molecules)
    # Thus scaled, x spans about ±1, so the ridge penalty weighs as much as one gene, except on the intercept.
    basis = np.vander((x - np.average(x, weights=weights + 1e-9)) / 3, 3)
    return basis @ np.linalg.solve(basis.T * weights @ basis + np.diag([1, 1, 1e-3]), values @ basis)

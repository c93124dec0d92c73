"""The trend of a gene's parameter with expression, around which rare genes are pooled."""

import numpy as np

_HALF_RANGE = 3  # of log expression, roughly; divided by it, the genes span about ±1
# A ridge penalty on the square, the slope and the intercept. The first two weigh as much as one gene, which decides
# them only where hardly a gene is measured; the last merely keeps the system solvable.
_PENALTY = np.diag([1, 1, 1e-3])


def expression_trend(values: np.ndarray, weights: np.ndarray, molecules: np.ndarray) -> np.ndarray:
    """Return the parabola in log expression through Σ values / Σ weights, flattened where weights are few."""
    log_expression = np.log(molecules)
    middle = np.average(log_expression, weights=weights + 1e-9)  # every weight may be 0
    basis = np.vander((log_expression - middle) / _HALF_RANGE, 3)
    coefficients = np.linalg.solve(basis.T * weights @ basis + _PENALTY, values @ basis)
    return basis @ coefficients

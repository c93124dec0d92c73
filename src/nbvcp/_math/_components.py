"""Principal components of a subsample of cells."""

import numpy as np
from scipy import sparse

_GENES = 2000  # as in Scanpy's tutorials


def principal_components(values: sparse.csr_array, n_components: int, seed: int = 0) -> np.ndarray:
    """Return the cells' scores on the leading components of the genes that vary most, centred and unscaled."""
    variance = (values * values).mean(0) - values.mean(0) ** 2
    most_variable = np.argsort(-variance, kind="stable")[:_GENES]
    dense = values[:, np.sort(most_variable)].toarray()
    scores, _ = leading_components(dense - dense.mean(0), min(n_components, *dense.shape), seed)
    return scores


def leading_components(centred: np.ndarray, n: int, seed: int, iterations: int = 4) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores (cells × n) and the axes (genes × n)."""
    from sklearn.utils.extmath import randomized_svd

    vectors, scales, axes = randomized_svd(centred, n, n_iter=iterations, random_state=seed)
    return vectors * scales, axes.T


def explained_by_depth(scores: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return the squared correlation of each column with the log total."""
    log_total = np.log(totals)
    centred = log_total - log_total.mean()
    sums_of_squares = (centred @ centred) * len(centred) * scores.var(0, dtype=float)
    return (centred @ scores) ** 2 / np.maximum(sums_of_squares, 1e-12)  # 0 where either is constant

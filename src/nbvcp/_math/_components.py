"""Principal components of a sample of cells."""

import numpy as np
from scipy import sparse

_GENES = 2000  # as in Scanpy's tutorials


def principal_components(values: sparse.csr_array, n_components: int, seed: int = 0) -> np.ndarray:
    """Return the cells' scores on the leading components of the genes that vary most, centred and unscaled."""
    variance = (values * values).mean(0) - values.mean(0) ** 2
    dense = values[:, np.sort(np.argsort(-variance, kind="stable")[:_GENES])].toarray()
    return leading_components(dense - dense.mean(0), min(n_components, *dense.shape), seed)[0]


def leading_components(centred: np.ndarray, n: int, seed: int, iterations: int = 4) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores (cells × n) and the axes (genes × n)."""
    from sklearn.utils.extmath import randomized_svd

    vectors, scales, axes = randomized_svd(centred, n, n_iter=iterations, random_state=seed)
    return vectors * scales, axes.T


def explained_by_depth(scores: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return the squared correlation of each column with the log total."""
    depth = np.log(totals) - np.log(totals).mean()
    return (depth @ scores) ** 2 / np.maximum((depth @ depth) * len(depth) * scores.var(0, dtype=float), 1e-12)

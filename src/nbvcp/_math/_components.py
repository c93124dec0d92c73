"""Principal components of a sample of cells."""

import numpy as np
from scipy import sparse

_GENES = 2000  # as in Scanpy's tutorials


def principal_components(values: sparse.csr_array, n_components: int, seed: int = 0) -> np.ndarray:
    """Return the cells' scores on the leading components of the genes that vary most, centred and unscaled."""
    from sklearn.utils.extmath import randomized_svd

    variance = (values * values).mean(0) - values.mean(0) ** 2
    dense = values[:, np.sort(np.argsort(-variance, kind="stable")[:_GENES])].toarray()
    dense -= dense.mean(0)
    vectors, scales, _ = randomized_svd(dense, min(n_components, *dense.shape), n_iter=4, random_state=seed)
    return vectors * scales

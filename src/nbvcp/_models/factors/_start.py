"""Where the factors start, and how many of them rise above noise."""

import numpy as np
from scipy import sparse

from ..._counts import with_values
from ..._math._components import leading_components
from ..._normalise._expected_log import expected_log
from ..._normalise._reference import default_reference_depth

_VARIANCE_FLOOR = 0.02  # keeps the start from scaling up genes that are hardly detected


def principal_components(
    block: sparse.csr_array, totals: np.ndarray, n_factors: int, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """Return the cells' scores on the components of the scaled `log1p` output, and how many are above noise."""
    logged = with_values(block, expected_log(block, default_reference_depth(totals) / totals)).toarray()
    logged -= logged.mean(0)
    variance = np.einsum("cg,cg->g", logged, logged) / len(logged)
    logged /= np.sqrt(variance + np.float32(_VARIANCE_FLOOR))
    scores, _ = leading_components(logged, n_factors, int(rng.integers(2**32)), iterations=3)
    edge = _largest_of_noise(variance / (variance + _VARIANCE_FLOOR), len(logged))
    # Shallow cells are noisier, and a component that rests on them is larger for that reason alone.
    of_cells = np.vecdot(logged, logged)
    noisiness = of_cells @ scores**2 / (of_cells.mean() * np.sum(scores**2, axis=0) + 1e-12)
    return scores, int(np.count_nonzero(scores.var(0) > edge * noisiness))


def _largest_of_noise(variances: np.ndarray, n_cells: int) -> float:
    """Return the variance of the first component of independent genes: the edge of Marchenko and Pastur's law."""
    trials = (variances.max() + 1e-12) * (1 + np.geomspace(1e-3, 1e2, 100))
    # A true component of a variance `trial` would be seen with this variance. The least of those is the edge.
    seen = trials * (1 + (variances / (trials[:, None] - variances)).sum(1) / n_cells)
    return float(seen.min())

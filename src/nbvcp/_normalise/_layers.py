"""The outputs that keep zeros zero. They need only each cell's total, so they are the same for every model."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse

from .._base._types import Matrix
from .._counts import Counts, fingerprint, per_entry, rounded_up, with_values
from ._depth import Depth
from ._expected_log import ExpectedLog
from ._resampling import resample

SPARSE = ("norm", "log1p", "resampled", "resampled_log1p")


def sparse_output(name: str, counts: Counts, depth: Depth) -> Matrix:
    """Return one of `SPARSE` as a whole layer. Only the resampled ones need seeds."""
    ratio = depth.ratio
    if name == "norm":
        return counts.sparse_layer(partial(_interpolated, rescaled), ratio, never_zero=True)
    if name == "log1p":
        return counts.sparse_layer(partial(_interpolated, ExpectedLog(ratio)), ratio, never_zero=True)
    draw = resample if name == "resampled" else _resampled_log1p
    return counts.sparse_layer(partial(_interpolated, partial(draw, gene_seed=depth.gene_seed)), ratio, depth.seed)


def log1p_fingerprint(matrix: Matrix, depth: Depth) -> np.ndarray:
    """Return the fingerprint of the `log1p` layer of these counts."""
    ratio = depth.ratio
    expected_log = ExpectedLog(ratio)
    return fingerprint(matrix, lambda block, rows: _interpolated(expected_log, block, ratio[rows]))


def rescaled(block: sparse.csr_array, ratio: np.ndarray) -> np.ndarray:
    """Return each non-zero times its row's ratio."""
    return np.multiply(block.data, per_entry(block, ratio.astype(np.float32)), dtype=np.float32)


def _resampled_log1p(
    block: sparse.csr_array, ratio: np.ndarray, cell_seed: np.ndarray, gene_seed: np.ndarray
) -> np.ndarray:
    return np.log1p(resample(block, ratio, cell_seed, gene_seed))


def _interpolated(of_counts: Callable[..., np.ndarray], block: sparse.csr_array, *per_cell: np.ndarray) -> np.ndarray:
    """Apply a function of counts, interpolating it for the fractions that features outside the fit may hold."""
    above = rounded_up(block)
    at_above = of_counts(above, *per_cell)
    if above is block:
        return at_above
    at_below = of_counts(with_values(block, above.data - 1), *per_cell)
    return at_above + (above.data - block.data) * (at_below - at_above)

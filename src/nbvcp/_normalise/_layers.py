"""The outputs that keep zeros zero. They need only each cell's total, so they are the same for every model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from .._counts import Counts, per_entry, rounded_up, with_values
from ._depth import Depth
from ._expected_log import ExpectedLog
from ._resampling import resample

SPARSE = ("norm", "log1p", "resampled")


def sparse_output(name: str, counts: Counts, depth: Depth) -> Any:
    """Return one of `SPARSE` as a whole layer. Only `resampled` needs seeds."""
    ratio = depth.ratio
    if name == "resampled":
        return counts.sparse_layer(partial(_of_any, partial(resample, gene_seed=depth.gene_seed)), ratio, depth.seed)
    return counts.sparse_layer(partial(_of_any, rescaled if name == "norm" else ExpectedLog(ratio)), ratio)


def rescaled(block: sparse.csr_array, ratio: np.ndarray) -> np.ndarray:
    """Return each non-zero times its row's ratio."""
    return np.multiply(block.data, per_entry(block, ratio.astype(np.float32)), dtype=np.float32)


def _of_any(of_counts: Callable[..., np.ndarray], block: sparse.csr_array, *per_cell: Any) -> np.ndarray:
    """Apply a function of counts, interpolating it for the fractions that features outside the fit may hold."""
    above = rounded_up(block)
    values = of_counts(above, *per_cell)
    if above is block:
        return values
    return values + (above.data - block.data) * (of_counts(with_values(block, above.data - 1), *per_cell) - values)

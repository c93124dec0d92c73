"""The outputs that keep zeros zero. They need only each cell's total, so they are the same for every model."""

from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from .._counts import Counts, per_entry
from .._fit import Depths
from ._expected_log import ExpectedLog
from ._resampling import resample

SPARSE = ("norm", "log1p", "resampled")


def sparse_output(name: str, counts: Counts, depths: Depths, gene_seed: np.ndarray | None = None) -> Any:
    """Return one of `SPARSE` as a whole layer. Only `resampled` needs seeds."""
    ratio = depths.ratio
    if name == "resampled":
        return counts.sparse_layer(partial(resample, gene_seed=gene_seed), ratio, depths.seed)  # type: ignore[arg-type]
    return counts.sparse_layer(rescaled if name == "norm" else ExpectedLog(ratio), ratio)


def rescaled(block: sparse.csr_array, ratio: np.ndarray) -> np.ndarray:
    """Return each non-zero times its row's ratio."""
    return np.multiply(block.data, per_entry(block, ratio.astype(np.float32)), dtype=np.float32)

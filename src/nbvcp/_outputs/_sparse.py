"""The outputs that keep zeros zero. They need only each cell's total, so they are the same for every model."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from .._counts import per_entry
from .._fit import Depths
from ._expected_log import expected_log
from ._resampling import resample


def _norm(block: sparse.csr_array, depths: Depths, gene_seed: np.ndarray | None = None) -> np.ndarray:
    return np.multiply(block.data, per_entry(block, depths.ratio.astype(np.float32)), dtype=np.float32)


def _log1p(block: sparse.csr_array, depths: Depths, gene_seed: np.ndarray | None = None) -> np.ndarray:
    return expected_log(block, depths.ratio)


def _resampled(block: sparse.csr_array, depths: Depths, gene_seed: np.ndarray) -> np.ndarray:
    return resample(block, depths.ratio, depths.seed, gene_seed)


SPARSE: dict[str, Callable[..., np.ndarray]] = {"norm": _norm, "log1p": _log1p, "resampled": _resampled}

"""How well batches are mixed."""

import numpy as np

from .._math._neighbours import nearest_others

_NEIGHBOURS = 15  # as in Scanpy's graph


def mixing(points: np.ndarray, batch: np.ndarray) -> np.ndarray:
    """Return each cell's share of neighbours from other batches, over the share that shuffling them would give."""
    neighbours = nearest_others(points, _NEIGHBOURS).indices
    foreign = len(batch) - np.bincount(batch)[batch]
    observed = (batch[neighbours] != batch[:, None]).mean(1)
    return observed * (len(batch) - 1) / np.maximum(foreign, 1)

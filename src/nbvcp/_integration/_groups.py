"""Groups of batches that mix within themselves but not with the rest, as the samples of one kit or site do."""

import numpy as np
from scipy.cluster import hierarchy

from .._math._neighbours import nearest

_NEIGHBOURS = 15  # as in Scanpy's graph
# Neighbours are sought among so many landmarks, of so many batches, which keeps hundreds of batches cheap.
_POOL = 4000
_POOL_BATCHES = 64
# The distance between two batches is the share of their neighbours that come from different batches.
_LEAST_DISTANCE = 0.15  # chance alone reaches this among a dozen batches
_WITHIN_GROUP = 0.6  # of the distance between the two most distant groups


def groups_of_batches(points: np.ndarray, batch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each landmark's group. If no batches stand out from the others, they are all one group."""
    _, number = np.unique(batch, return_inverse=True)
    n_batches = int(number.max()) + 1
    number = rng.permutation(n_batches)[number]
    pool = rng.permutation(np.flatnonzero(number < _POOL_BATCHES))[:_POOL]
    neighbours = pool[nearest(points, points[pool], _NEIGHBOURS + 1).indices[:, 1:]]  # the first may be itself
    company = np.zeros((n_batches, min(n_batches, _POOL_BATCHES)))
    np.add.at(company, (number[:, None], number[neighbours]), 1)
    company /= company.sum(1, keepdims=True)

    tree = hierarchy.linkage(company / 2, method="average", metric="cityblock")
    largest_distance = hierarchy.maxdists(tree)[-1]
    if largest_distance < _LEAST_DISTANCE:
        return np.zeros_like(number)
    return hierarchy.fcluster(tree, _WITHIN_GROUP * largest_distance, criterion="distance")[number]

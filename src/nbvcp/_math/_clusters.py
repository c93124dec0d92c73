"""Small clusters of points, and sums over groups of rows."""

import numpy as np
from scipy import sparse

from ._neighbours import nearest


def seeded_clusters(points: np.ndarray, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Return each point's nearest k-means++ seed, numbered without gaps. The seeds cover rare populations too."""
    squares = np.vecdot(points, points)
    cluster = np.zeros(len(points), dtype=np.intp)
    distance = np.full(len(points), np.inf, points.dtype)
    seed = rng.integers(len(points))
    for number, draw in enumerate(rng.random(n_clusters)):
        to_seed = np.maximum(squares + squares[seed] - 2 * (points @ points[seed]), 0)
        cluster[to_seed < distance] = number
        np.minimum(to_seed, distance, out=distance)
        # The next seed is drawn with a probability proportional to the squared distance from the nearest so far.
        cumulative = np.cumsum(distance, dtype=float)
        seed = np.searchsorted(cumulative, draw * cumulative[-1])
    return _without_gaps(cluster)


def membership(group: np.ndarray, weights: np.ndarray | None = None, n_groups: int | None = None) -> sparse.csr_array:
    """Return the groups × rows matrix that sums rows by group, leaving out those numbered -1."""
    rows = np.flatnonzero(group >= 0).astype(np.int32)
    entries = np.ones(len(rows), np.float32) if weights is None else weights[rows]
    shape = (n_groups or group.max() + 1, len(group))
    return sparse.csr_array((entries, (group[rows].astype(np.int32), rows)), shape=shape)


def group_means(group: np.ndarray, values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the mean row of each group, none of which may be empty."""
    members = membership(group, weights)
    return members @ values / members.sum(1)[:, None]


def members_of(group: np.ndarray, n_groups: int) -> list[np.ndarray]:
    """Return the rows of each group, leaving out those numbered -1."""
    order = np.argsort(group, kind="stable")
    starts = np.searchsorted(group[order], np.arange(n_groups))
    _left_out, *members = np.split(order, starts)
    return members


def even_clusters(points: np.ndarray, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Return `seeded_clusters` after one step of k-means, which evens out their sizes."""
    centres = group_means(seeded_clusters(points, n_clusters, rng), points)
    return _without_gaps(nearest(points, centres, 1).indices[:, 0])


def _without_gaps(cluster: np.ndarray) -> np.ndarray:
    _, renumbered = np.unique(cluster, return_inverse=True)
    return renumbered

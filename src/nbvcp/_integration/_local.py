"""The moves that remain after a translation, since a batch's effect differs between cell types.

Each landmark is pulled towards its mutual neighbours in other batches. Three things keep types apart: a pair must be
about as close as cells of one batch are, both must be short of other batches' company, and no move may follow a
direction in which the cells around it differ within their own batches.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._counts import in_threads
from .._math._clusters import group_means, membership, seeded_clusters
from .._math._neighbours import Neighbours, nearest, nearest_others, within

_ROUNDS = 6
_STRIDE = 0.65  # where both sides move, each goes a little over half of the way

# Finding pairs.
_POOL = 4000  # landmarks among which neighbours are sought, so that the time is linear in batches
_NEIGHBOURS = 20  # in other batches
_OWN_NEIGHBOURS = 15  # in a landmark's own batch, for its mixing

# Weighing them.
_SPACING_NEIGHBOURS = 5  # in its own batch, for the distance between like cells
_FARTHEST = 1.1  # times that distance: a pair's weight halves here. At 1.3, related types begin to merge.
_SHARPNESS = 8  # the power by which the weight then falls with the squared distance
_WELL_MIXED = 1.2  # pulls fade as a landmark's mixing rises from 0.9 to this
_FADING = 0.3
_LEAST_PULL = 0.25  # what remains of them, which lets a noisier batch close in on a tighter one
_UNSUPPORTED = 0.1  # the weight of not moving, against that of a landmark's pairs

# Smoothing the pulls.
_GRAPH_NEIGHBOURS = 10  # in its own batch, or a tenth of a smaller batch
_SMOOTHING_STEPS = 3

# Taking the biology out of them.
_REGIONS = 48  # in each of which the directions of biology are found
_REGION_CELLS = 150  # five for each factor, or a seventh of a smaller study
_BIOLOGY = 3  # a move is halved along a direction with this many times the average variance


class _Pairs(NamedTuple):
    """Landmarks and their neighbours in other batches."""

    mover: np.ndarray
    partner: np.ndarray
    squared_distance: np.ndarray


def local_moves(points: np.ndarray, batch: np.ndarray, free: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the move of each landmark of one family. Only the `free` ones move."""
    order = np.argsort(batch, kind="stable")
    landmarks = _Landmarks(points[order], batch[order], rng)
    biology = _BiologyFilter(points[order], batch[order], rng)
    stride = np.where(free[order, None], _STRIDE if free.all() else 1, 0).astype(np.float32)
    moves = np.zeros_like(points)
    for _ in range(_ROUNDS):
        moves += biology.removed_from(stride * landmarks.pulls(points[order] + moves))
    return moves[np.argsort(order)]


class _Landmarks:
    """What stays the same while landmarks move: their neighbours in their own batch. They are sorted by `batch`."""

    def __init__(self, points: np.ndarray, batch: np.ndarray, rng: np.random.Generator) -> None:
        self._batch = batch
        self._members = np.split(np.arange(len(batch)), np.flatnonzero(np.diff(batch)) + 1)
        self._own = list(in_threads(lambda rows: nearest_others(points[rows], _OWN_NEIGHBOURS), self._members))
        self._graph = sparse.block_diag([_smoothing_graph(found) for found in self._own], format="csr")
        self._pool = np.sort(rng.permutation(len(batch))[:_POOL])
        # The squared distance between like cells. A tiny batch's own would span cell types, so it is capped.
        in_batch = np.concatenate([found.squared_distance[:, :_SPACING_NEIGHBOURS].mean(1) for found in self._own])
        in_pool = nearest(points, points[self._pool], _SPACING_NEIGHBOURS + 1).squared_distance[:, 1:].mean(1)
        self._spacing = np.minimum(in_batch, 2 * in_pool)

    def pulls(self, points: np.ndarray) -> np.ndarray:
        """Return the smoothed mean of the ways from each landmark to its partners."""
        pairs, mutuality, mixing = self._mutual_pairs(points)
        mover, partner, squared_distance = pairs
        half_weight_at = (self._spacing[mover] + self._spacing[partner]) / 2 * _FARTHEST**2
        remoteness = np.minimum(squared_distance / (half_weight_at + 1e-12), 100)  # so that the power stays finite
        weight = mutuality / (1 + remoteness**_SHARPNESS)
        # A type that only one batch holds is unmixed, but its partners of another type are not.
        smooth_mixing = self._graph @ (self._graph @ mixing)
        need = np.clip((_WELL_MIXED - smooth_mixing) / _FADING, _LEAST_PULL, 1)
        strength = weight * np.minimum(need[mover], need[partner])

        links = sparse.csr_array((strength.astype(np.float32), (mover, partner)), shape=self._graph.shape)
        ways = links @ points - links.sum(1)[:, None] * points
        support = np.bincount(mover, weight, len(points)).astype(np.float32)
        for _ in range(_SMOOTHING_STEPS):
            ways = self._graph @ ways
            support = self._graph @ support
        return ways / (support[:, None] + _UNSUPPORTED)

    def _mutual_pairs(self, points: np.ndarray) -> tuple[_Pairs, np.ndarray, np.ndarray]:
        """Return the pairs that are within each other's reach, how fully they are, and each landmark's mixing."""
        reach = np.empty(len(points), np.float32)
        mixing = np.empty(len(points))

        def search(number: int) -> _Pairs:
            rows = self._members[number]
            others = self._pool[self._batch[self._pool] != self._batch[rows[0]]]
            found = nearest(points[rows], points[others], _NEIGHBOURS + 1)  # the last only marks the reach
            reach[rows] = found.squared_distance[:, -1]
            expected = len(others) / (len(others) + len(rows) - 1)
            mixing[rows] = _foreign_share(found.squared_distance, self._own[number].squared_distance) / expected
            movers = np.repeat(rows, found.indices.shape[1])
            return _Pairs(movers, others[found.indices.ravel()], found.squared_distance.ravel())

        by_batch = in_threads(search, list(range(len(self._members))))
        pairs = _Pairs(*(np.concatenate(column) for column in zip(*by_batch, strict=True)))
        mutuality = within(pairs.squared_distance, np.minimum(reach[pairs.mover], reach[pairs.partner]))
        mutual = mutuality > 0
        return _Pairs(*(column[mutual] for column in pairs)), mutuality[mutual], mixing


def _foreign_share(foreign: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Return the share of each row's nearest neighbours that are foreign, given both kinds' sorted distances."""
    k = min(foreign.shape[1], _OWN_NEIGHBOURS)
    own = np.pad(own, [(0, 0), (0, k)], constant_values=np.inf)  # a tiny batch has too few
    rivals = own[:, :k][:, ::-1]  # the nearest foreigner must beat the last own neighbour, and so on
    return within(foreign[:, :k], rivals).mean(1)


def _smoothing_graph(own: Neighbours) -> sparse.csr_array:
    """Return the matrix that averages each landmark of a batch with its neighbours."""
    n = len(own.indices)
    indices = own.indices[:, : np.clip(n // 10, 2, _GRAPH_NEIGHBOURS)]
    indptr = np.arange(n + 1) * indices.shape[1]
    links = sparse.csr_array((np.ones(indices.size, np.float32), indices.ravel(), indptr), shape=(n, n))
    mutual = links.minimum(links.T)
    weights = links + mutual + sparse.eye_array(n, dtype=np.float32)  # a one-way neighbour may be of another type
    return sparse.diags_array(1 / weights.sum(1)) @ weights


class _BiologyFilter:
    """Shortens moves along the directions in which the cells of a region differ within their own batches."""

    def __init__(self, points: np.ndarray, batch: np.ndarray, rng: np.random.Generator) -> None:
        region = seeded_clusters(points, min(_REGIONS, len(points) // 20 + 1), rng)
        self._members = [np.flatnonzero(region == number) for number in range(region.max() + 1)]
        n_cells = np.clip(len(points) // 7, 2, _REGION_CELLS)
        around_centres = nearest(group_means(region, points), points, n_cells).indices
        scatters = [_scatter_within_batches(points[rows], batch[rows]) for rows in around_centres]
        variance, directions = np.linalg.eigh(scatters)
        halved_at = _BIOLOGY * variance.mean(1, keepdims=True) + 1e-12
        kept = 1 / (1 + (variance / halved_at) ** 2)
        self._matrices = (directions * kept[:, None]) @ directions.mT

    def removed_from(self, moves: np.ndarray) -> np.ndarray:
        filtered = np.empty_like(moves)
        for rows, matrix in zip(self._members, self._matrices, strict=True):
            filtered[rows] = moves[rows] @ matrix
        return filtered


def _scatter_within_batches(points: np.ndarray, batch: np.ndarray) -> np.ndarray:
    centred = points - points.mean(0)
    by_batch = membership(batch)
    # One imaginary cell at the centre keeps a batch's only cell from being explained away.
    batch_means = by_batch @ centred / (by_batch.sum(1)[:, None] + 1)
    residuals = centred - batch_means[batch]
    return residuals.T @ residuals

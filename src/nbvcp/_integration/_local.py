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
from .._math._neighbours import Neighbours, nearest, nearest_others

_ROUNDS = 6
_POOL = 4000  # landmarks among which neighbours are sought, so that the time is linear in batches
_NEIGHBOURS = 20  # in other batches; fewer if those are small, so that they stay within a cell type
_LEAST_POPULATION = 1 / 25  # of a pool, which the neighbours should not exceed
_OWN_NEIGHBOURS = 15  # in a landmark's own batch, for its mixing
_GRAPH_NEIGHBOURS = 10  # of those, for smoothing
_SPACING_NEIGHBOURS = 5  # and for the distance between like cells
_FARTHEST = 1.1  # times that distance: a pair's weight halves here. At 1.3, related types begin to merge.
_SHARPNESS = 8  # the power by which the weight then falls with the squared distance
_ONE_WAY = 0.3  # the weight in the graph of a neighbour that is not mutual, which may be of another type
_SMOOTHING_STEPS = 3
_WELL_MIXED = 1.2  # pulls fade as a landmark's mixing rises from 0.9 to this
_FADING = 0.3
_LEAST_PULL = 0.25  # what remains of them, which lets a noisier batch close in on a tighter one
_UNSUPPORTED = 0.1  # the weight of not moving, against that of a landmark's pairs
_REGIONS = 48  # in each of which the directions of biology are found
_REGION_CELLS = 150
_BIOLOGY = 3  # a move is halved along a direction with this many times the average variance


class _Pairs(NamedTuple):
    """Mutual neighbours in different batches, and every landmark's mixing."""

    mover: np.ndarray
    partner: np.ndarray
    squared_distance: np.ndarray
    mixing: np.ndarray


def local_moves(points: np.ndarray, batch: np.ndarray, free: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each landmark's move. They are of one family, and sorted by `batch`. Only the `free` ones move."""
    members = np.split(np.arange(len(batch)), np.flatnonzero(np.diff(batch)) + 1)
    own = list(in_threads(lambda rows: nearest_others(points[rows], _OWN_NEIGHBOURS), members))
    graph = sparse.block_diag([_smoothing_graph(found) for found in own], format="csr")
    pool = np.sort(rng.permutation(len(batch))[:_POOL])
    spacing = _spacing(points, own, pool)
    region, filters = _biology_filters(points, batch, rng)
    # Where both sides move, each goes a little over half of the way.
    stride = free[:, None] * np.float32(0.65 if free.all() else 1)
    moves = np.zeros_like(points)
    for _ in range(_ROUNDS):
        moved = points + moves
        pairs = _mutual_pairs(moved, batch, members, own, pool)
        pulls = stride * _pulls(moved, pairs, spacing, graph)
        for number, matrix in enumerate(filters):
            moves[region == number] += pulls[region == number] @ matrix
    return moves


def _mutual_pairs(
    points: np.ndarray, batch: np.ndarray, members: list[np.ndarray], own: list[Neighbours], pool: np.ndarray
) -> _Pairs:
    reach = np.empty(len(points), np.float32)

    def search(number: int) -> _Pairs:
        rows = members[number]
        others = pool[batch[pool] != batch[rows[0]]]
        found = nearest(points[rows], points[others], np.clip(int(len(others) * _LEAST_POPULATION), 3, _NEIGHBOURS))
        reach[rows] = found.squared_distance[:, -1]
        expected = len(others) / (len(others) + len(rows) - 1)
        mixing = _share_of_nearest(found.squared_distance, own[number].squared_distance) / expected
        movers = np.repeat(rows, found.indices.shape[1])
        return _Pairs(movers, others[found.indices.ravel()], found.squared_distance.ravel(), mixing)

    pairs = _Pairs(*map(np.concatenate, zip(*in_threads(search, list(range(len(members)))), strict=True)))
    mutual = pairs.squared_distance <= 1.0001 * reach[pairs.partner]  # the two ways round differently
    return _Pairs(pairs.mover[mutual], pairs.partner[mutual], pairs.squared_distance[mutual], pairs.mixing)


def _share_of_nearest(foreign: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Return the share of each row's nearest neighbours that are foreign, given both kinds' sorted distances."""
    k = min(foreign.shape[1], _OWN_NEIGHBOURS)
    farthest = np.partition(np.hstack([foreign[:, :k], own]), k - 1, axis=1)[:, k - 1 : k]
    return (foreign[:, :k] <= farthest).mean(1)


def _pulls(points: np.ndarray, pairs: _Pairs, spacing: np.ndarray, graph: sparse.csr_array) -> np.ndarray:
    """Return the smoothed mean of the ways from each landmark to its partners."""
    mover, partner = pairs.mover, pairs.partner
    usual = (spacing[mover] + spacing[partner]) / 2 * _FARTHEST**2
    weight = 1 / (1 + np.minimum(pairs.squared_distance / (usual + 1e-12), 100) ** _SHARPNESS)
    # A type that only one batch holds is unmixed, but its partners of another type are not.
    need = np.clip((_WELL_MIXED - graph @ (graph @ pairs.mixing)) / _FADING, _LEAST_PULL, 1)
    strength = (weight * np.minimum(need[mover], need[partner])).astype(np.float32)
    links = sparse.csr_array((strength, (mover, partner)), shape=graph.shape)
    ways = links @ points - links.sum(1)[:, None] * points
    support = np.bincount(mover, weight, len(points)).astype(np.float32)
    for _ in range(_SMOOTHING_STEPS):
        ways = graph @ ways
        support = graph @ support
    return ways / (support[:, None] + _UNSUPPORTED)


def _smoothing_graph(own: Neighbours) -> sparse.csr_array:
    """Return the matrix that averages each landmark of a batch with its neighbours."""
    n = len(own.indices)
    indices = own.indices[:, : np.clip(n // 10, 2, _GRAPH_NEIGHBOURS)]
    indptr = np.arange(n + 1) * indices.shape[1]
    links = sparse.csr_array((np.ones(indices.size, np.float32), indices.ravel(), indptr), shape=(n, n))
    links = links.minimum(links.T) + links * np.float32(_ONE_WAY) + sparse.eye_array(n, dtype=np.float32)
    return sparse.diags_array(1 / links.sum(1)) @ links


def _spacing(points: np.ndarray, own: list[Neighbours], pool: np.ndarray) -> np.ndarray:
    """Return the squared distance between like cells. A tiny batch's own would span cell types, so it is capped."""
    in_batch = np.concatenate([found.squared_distance[:, :_SPACING_NEIGHBOURS].mean(1) for found in own])
    in_pool = nearest(points, points[pool], _SPACING_NEIGHBOURS + 1).squared_distance[:, 1:].mean(1)
    return np.minimum(in_batch, 2 * in_pool)


def _biology_filters(points: np.ndarray, batch: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return each landmark's region, and for each region the matrix that takes the biology out of a move."""
    region = seeded_clusters(points, min(_REGIONS, len(points) // 20 + 1), rng)
    scatters = []
    for rows in nearest(group_means(region, points), points, np.clip(len(points) // 7, 2, _REGION_CELLS)).indices:
        centred = points[rows] - points[rows].mean(0)
        by_batch = membership(batch[rows])
        # One imaginary cell at the centre keeps a batch's only cell from being explained away.
        within = centred - (by_batch @ centred / (by_batch.sum(1)[:, None] + 1))[batch[rows]]
        scatters.append(within.T @ within)
    variance, directions = np.linalg.eigh(scatters)
    kept = 1 / (1 + (variance / (_BIOLOGY * variance.mean(1, keepdims=True) + 1e-12)) ** 2)
    return region, (directions * kept[:, None]) @ directions.mT

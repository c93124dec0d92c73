"""Approximate nearest neighbours, in a time for each point that does not grow with the number searched among."""

import numpy as np

from ..._counts import even_slices, in_threads
from ..._math._clusters import group_means, members_of, seeded_clusters
from ..._math._neighbours import Neighbours, nearest

MOST_POINTS = 100_000  # among which a region's candidates are still several times its own points
_CANDIDATES = 1200  # that the points of one region are compared with
_REGION_SIZE = 200  # a sixth of the candidates, so that those of a point at its edge are among them
_EXTRA_REGIONS = 32  # for rare populations
_MOST_REGIONS = 384  # with more, finding a point's region would cost as much as searching it
_POINTS_FOR_REGIONS = 10_000  # a few dozen for each centre
_POINTS_IN_TASK = 4096  # enough to repay handing them to a thread


class Index:
    """Cuts the space into regions, and looks for a point's neighbours among those nearest to its region's centre."""

    def __init__(self, points: np.ndarray, rng: np.random.Generator) -> None:
        self.points = points
        n_regions = min(len(points) // _REGION_SIZE + _EXTRA_REGIONS, _MOST_REGIONS)
        if len(points) <= _CANDIDATES:
            n_regions = 1
        some = points[rng.permutation(len(points))[:_POINTS_FOR_REGIONS]]
        self._centres = group_means(seeded_clusters(some, n_regions, rng), some)
        squares = np.vecdot(points, points)
        n_candidates = min(_CANDIDATES, len(points))

        def around(centre: np.ndarray) -> np.ndarray:
            return np.argpartition(squares - 2 * (points @ centre), n_candidates - 1)[:n_candidates].copy()

        self._candidates = list(in_threads(around, list(self._centres)))

    def nearest(self, points: np.ndarray, k: int) -> Neighbours:
        """Find each point's `k` nearest, or all if they are fewer."""
        k = min(k, len(self.points))
        found = Neighbours(np.empty((len(points), k), np.int32), np.empty((len(points), k), np.float32))

        def region_of(rows: slice) -> np.ndarray:
            return nearest(points[rows], self._centres, 1).indices[:, 0]

        def search(task: tuple[np.ndarray, np.ndarray]) -> None:
            rows, candidates = task
            indices, found.squared_distance[rows] = nearest(points[rows], self.points[candidates], k)
            found.indices[rows] = candidates[indices]

        region = np.concatenate(list(in_threads(region_of, even_slices(len(points), _POINTS_IN_TASK))))
        tasks = []
        for rows, candidates in zip(members_of(region, len(self._centres)), self._candidates, strict=True):
            tasks += [(rows[part], candidates) for part in even_slices(len(rows), _POINTS_IN_TASK)]
        list(in_threads(search, tasks))
        return found

"""Exact nearest neighbours among a few thousand points."""

from typing import NamedTuple

import numba
import numpy as np

_DISTANCES_AT_ONCE = 2**17  # which stay in the cache
_LEAST_POINTS_AT_ONCE = 64  # a thinner matrix product would spend its time reading the other side
_SOFT_EDGE = 0.08  # of a limit on the squared distance; a narrower edge magnifies rounding


class Neighbours(NamedTuple):
    """For each point, its neighbours from the nearest outwards."""

    indices: np.ndarray
    squared_distance: np.ndarray


def nearest(points: np.ndarray, among: np.ndarray, k: int) -> Neighbours:
    """Find each point's `k` nearest rows of `among`, or all of them if they are fewer."""
    k = min(k, len(among))
    indices = np.empty((len(points), k), np.intp)
    scores = np.empty((len(points), k), np.float32)
    # |a - b|² = |a|² + (a, 1) · (-2 b, |b|²), and the first term does not change the order.
    left = np.column_stack([points, np.ones(len(points))]).astype(np.float32)
    right = np.vstack([-2 * among.T, np.vecdot(among, among)]).astype(np.float32)
    step = max(_DISTANCES_AT_ONCE // len(among), _LEAST_POINTS_AT_ONCE)
    for first in range(0, len(points), step):
        rows = slice(first, first + step)
        _smallest(left[rows] @ right, indices[rows], scores[rows])
    squared_distance = scores + np.vecdot(points, points)[:, None]
    return Neighbours(indices, np.maximum(squared_distance, 0))  # rounding can make it negative


def nearest_others(points: np.ndarray, k: int) -> Neighbours:
    """Find each point's `k` nearest among the rest. A lone point has none."""
    found = nearest(points, points, k + 1)
    return Neighbours(found.indices[:, 1:], found.squared_distance[:, 1:])


def within(squared_distance: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """Return 1 inside the limit and 0 beyond it. Its edge is soft, so that rounding cannot switch a neighbour off."""
    room = 1 - squared_distance / (limit + 1e-12)
    return np.clip(room / _SOFT_EDGE, 0, 1)


@numba.njit(nogil=True, cache=True)
def _smallest(values: np.ndarray, indices: np.ndarray, smallest: np.ndarray) -> None:
    """Fill in each row's smallest values in order, by insertion."""
    k = indices.shape[1]
    minima = np.empty((k // 22 + 1) * 64, np.float32)  # about three times k, in whole vectors of 64
    for row in range(len(values)):
        bound = _bound_on_smallest(values[row], k, minima)  # so that few values are ever inserted
        smallest[row] = np.inf
        for column in range(values.shape[1]):
            value = values[row, column]
            if value <= bound and value < smallest[row, k - 1]:
                place = k - 1
                while place and smallest[row, place - 1] > value:
                    smallest[row, place] = smallest[row, place - 1]
                    indices[row, place] = indices[row, place - 1]
                    place -= 1
                smallest[row, place] = value
                indices[row, place] = column


@numba.njit(inline="always")
def _bound_on_smallest(values: np.ndarray, k: int, minima: np.ndarray) -> np.float32:
    """Return a number that at least `k` values do not exceed: the k-th lowest of the minima of interleaved parts.

    `minima` is scratch space. These loops do more comparisons than a sort would, but are vectorised.
    """
    minima[:] = np.inf
    for first in range(0, len(values), len(minima)):
        part = values[first : first + len(minima)]
        for i in range(len(part)):
            minima[i] = part[i] if part[i] < minima[i] else minima[i]
    bound = np.float32(np.inf)
    for i in range(len(minima)):
        rank = np.int32(0)
        for j in range(len(minima)):
            rank += np.int32(minima[j] <= minima[i])
        bound = min(bound, minima[i]) if rank >= k else bound
    return bound

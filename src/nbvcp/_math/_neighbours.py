"""Exact nearest neighbours among a few thousand points."""

from typing import NamedTuple

import numba
import numpy as np

_DISTANCES_AT_ONCE = 2**17  # which stay in the cache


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
    step = max(_DISTANCES_AT_ONCE // len(among), 64)
    for first in range(0, len(points), step):
        rows = slice(first, first + step)
        _smallest(left[rows] @ right, indices[rows], scores[rows])
    return Neighbours(indices, np.maximum(scores + np.vecdot(points, points)[:, None], 0))


def nearest_others(points: np.ndarray, k: int) -> Neighbours:
    """Find each point's `k` nearest among the rest. A lone point has none."""
    found = nearest(points, points, k + 1)
    return Neighbours(found.indices[:, 1:], found.squared_distance[:, 1:])


@numba.njit(nogil=True, cache=True)
def _smallest(values: np.ndarray, indices: np.ndarray, smallest: np.ndarray) -> None:
    """Fill in each row's smallest values in order, by insertion."""
    k = indices.shape[1]
    lowest = np.empty((k // 22 + 1) * 64, np.float32)  # about three times k, in whole vectors
    for row in range(len(values)):
        # The k-th lowest of the minima of interleaved parts bounds the answer, so few values are ever inserted.
        lowest[:] = np.inf
        for first in range(0, values.shape[1], len(lowest)):
            part = values[row, first : first + len(lowest)]
            for i in range(len(part)):
                lowest[i] = part[i] if part[i] < lowest[i] else lowest[i]
        bound = np.float32(np.inf)
        for i in range(len(lowest)):
            at_most = np.int32(0)
            for j in range(len(lowest)):
                at_most += np.int32(lowest[j] <= lowest[i])
            bound = min(bound, lowest[i]) if at_most >= k else bound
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

"""The stored correction: a translation of each batch's factors, and then a smooth move of its coordinates.

Batches that match form a family, and are corrected only towards one another. Each batch keeps some of its cells as
landmarks, from which any other cell takes its move, and with which new batches are matched.
"""

from typing import NamedTuple

import numpy as np

from .._counts import even_slices, in_threads
from .._math._neighbours import nearest, nearest_others
from ._families import LEAST_CELLS, Families, Space, most_diverse_first
from ._groups import groups_of_batches
from ._local import local_moves

_LANDMARKS = 4000  # in all; a large study gets a tenth of its cells, up to three times as many, for its rarer types
_LEAST_LANDMARKS = 60  # in a batch, however many batches there are
_MAP_NEIGHBOURS = 8  # landmarks that a cell takes its move from
_CELLS_IN_TASK = 2048  # enough to repay handing them to a thread
_AT_HOME = 1.1  # squared distance to the landmarks, over theirs to one another, of cells from their own batch


class BatchMap(NamedTuple):
    """The first four fields have a row for each batch, and the others one for each landmark, sorted by batch."""

    shift: np.ndarray
    family: np.ndarray  # numbered from 0; or -1 for a batch that is too small
    one_population: np.ndarray  # whether its match rests on one
    same_genes: np.ndarray  # whether it expresses those of its best match, even if that was refused
    batch: np.ndarray
    factors: np.ndarray  # shifted
    points: np.ndarray  # coordinates, before the move
    moves: np.ndarray

    @classmethod
    def empty(cls, n_factors: int) -> BatchMap:
        vectors = np.empty((0, n_factors), np.float32)
        numbers = np.empty(0, np.int32)
        flags = np.empty(0, bool)
        return cls(vectors, numbers, flags, flags, numbers, vectors, vectors, vectors)

    def translated(
        self,
        factors: np.ndarray,
        members: list[np.ndarray],
        space: Space,
        rng: np.random.Generator,
        earlier: np.ndarray | None = None,
    ) -> tuple[BatchMap, np.ndarray]:
        """Add new batches, given as rows of `factors`. Also return the rows of their landmarks, which `settled` needs.

        `earlier` holds these cells' corrected coordinates from a fit of more cell types, if there was one.
        """
        n_known = len(self.family)
        members = [rng.permutation(rows) for rows in members]
        families = Families(self.factors, self.family[self.batch], factors, space, rng, earlier)
        shift = np.zeros((len(members), factors.shape[1]), np.float32)
        family = np.full(len(members), -1, np.int32)
        one_population = np.zeros(len(members), dtype=bool)
        same_genes = np.zeros(len(members), dtype=bool)
        for new in most_diverse_first(factors, members, space.weights):
            family[new], found = families.admit(members[new])
            shift[new] = found.shift
            one_population[new] = found.one_population
            same_genes[new] = found.same_genes
        sizes = np.array([len(rows) for rows in members])
        for number in np.setdiff1d(family, [-1, *self.family]):  # a new family stays where its cells were
            relatives = family == number
            shift[relatives] -= np.average(shift[relatives], 0, sizes[relatives])

        most = _landmarks_per_batch(sizes)
        landmarks = np.concatenate([rows[:most] for rows in members])
        of_landmarks = np.repeat(np.arange(len(members), dtype=np.int32), np.minimum(sizes, most))
        shifted = factors[landmarks] + shift[of_landmarks]
        unset = np.zeros_like(shifted)
        added = BatchMap(
            shift=shift,
            family=family,
            one_population=one_population,
            same_genes=same_genes,
            batch=of_landmarks + n_known,
            factors=shifted,
            points=unset,
            moves=unset,
        )
        joined = BatchMap(*(np.concatenate(both) for both in zip(self, added, strict=True)))
        return joined, landmarks

    def settled(self, points: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> BatchMap:
        """Find the moves of the landmarks that were last added, given their coordinates and the factors' weights."""
        is_new = np.arange(len(self.batch)) >= len(self.batch) - len(points)
        points = np.concatenate([self.points[~is_new], points])
        moves = self.moves.copy()
        # What was corrected before counts as one batch, which stays put.
        batch = np.where(is_new, self.batch + 1, 0)
        shifts = np.vstack([np.zeros_like(weights), self.shift * weights])
        for number in np.setdiff1d(self.family[self.batch[is_new]], [-1]):
            rows = np.flatnonzero(self.family[self.batch] == number)
            moves[rows] += _moves_in_family(points[rows] + moves[rows], batch[rows], is_new[rows], shifts, rng)
        return self._replace(points=points, moves=moves)

    def correct(self, points: np.ndarray, members: list[np.ndarray]) -> None:
        """Move any cells' coordinates, in place. `members` has the rows of each batch."""
        ends = np.searchsorted(self.batch, np.arange(len(self.family) + 1))

        def move(task: tuple[np.ndarray, slice]) -> None:
            rows, own = task
            found = nearest(points[rows], self.points[own], _MAP_NEIGHBOURS + 1)
            # The weights reach 0 at the farthest, so that the map is continuous.
            weights = found.squared_distance[:, -1:] - found.squared_distance + np.float32(1e-6)
            weights /= weights.sum(1, keepdims=True)
            points[rows] += np.einsum("cn,cnk->ck", weights, self.moves[own][found.indices])

        tasks = []
        for number, rows in enumerate(members):
            own = slice(ends[number], ends[number + 1])
            if self.moves[own].any():
                tasks += [(rows[part], own) for part in even_slices(len(rows), _CELLS_IN_TASK)]
        list(in_threads(move, tasks))

    def holds(self, factors: np.ndarray, weights: np.ndarray) -> bool:
        """Tell whether these cells lie among the landmarks as they are, so that there is nothing to correct."""
        landmarks = self.factors * weights
        found = nearest(factors * weights, landmarks, LEAST_CELLS)
        spacing = nearest_others(landmarks, LEAST_CELLS).squared_distance.mean(1)
        remoteness = found.squared_distance.mean(1) / (spacing[found.indices].mean(1) + 1e-12)
        return bool(np.median(remoteness) < _AT_HOME)

    @property
    def matched(self) -> np.ndarray:
        """Whether each batch shares a family with another."""
        _, position, sizes = np.unique(self.family, return_inverse=True, return_counts=True)
        return (self.family >= 0) & (sizes[position] > 1)


def _moves_in_family(
    points: np.ndarray, batch: np.ndarray, free: np.ndarray, shifts: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Move the batches, and then any groups of them: samples of one kit find all their neighbours in one another."""
    present, position = np.unique(batch, return_inverse=True)
    if len(present) == 1:
        return np.zeros_like(points)
    moves = local_moves(points, batch, free, rng)
    groups = groups_of_batches(shifts[present])
    if groups is None:
        return moves
    group = groups[position]
    in_free_group = ~np.isin(group, group[~free])
    return moves + local_moves(points + moves, group, in_free_group, rng)


def _landmarks_per_batch(sizes: np.ndarray) -> int:
    """Return the largest quota that keeps the landmarks within their number, of which small batches leave some over."""
    total = np.clip(sizes.sum() // 10, _LANDMARKS, 3 * _LANDMARKS)
    ordered = np.sort(sizes)
    left_by_smaller = total - (np.cumsum(ordered) - ordered)
    quotas = left_by_smaller // np.arange(len(sizes), 0, -1)
    return int(max(quotas.max(), _LEAST_LANDMARKS))

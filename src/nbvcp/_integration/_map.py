"""The stored correction: a translation of each batch's factors, and then a smooth move of its coordinates.

Batches that match form a family, and are corrected only towards one another. Each batch keeps a sample of its cells as
landmarks, from which any other cell takes its move, and with which new batches are matched.
"""

from typing import NamedTuple

import numpy as np

from .._counts import even_slices, in_threads
from .._math._neighbours import nearest, nearest_others
from ._local import local_moves
from ._matching import MOVING_CELLS, TARGET_CELLS, Match, match
from ._mixing import mixing

LEAST_CELLS = 5  # in a batch, to be matched at all
_LANDMARKS = 4000  # in all; a large study gets up to three times as many, for its rarer types
_LEAST_LANDMARKS = 60  # in a batch, however many batches there are
_PSEUDO_CELLS = 3  # a batch of a few cells cannot tell its bias from their biology, so it moves less
_HALF_TRUSTED = 200  # cells, at which a batch's diversity counts half in choosing the order
_FAMILIES_TRIED = 3  # the nearest ones, beside the first, so that the time is linear in batches
_MAP_NEIGHBOURS = 8  # landmarks that a cell takes its move from
_CELLS_IN_TASK = 2048
_MIXED_BEFORE = 0.3  # batches that a parent's fit mixed this well are known to hold the same cells
_AT_HOME = 1.1  # squared distance to the landmarks, over theirs to one another, of cells from their own batch


class Space(NamedTuple):
    """What is needed of the factor model."""

    weights: np.ndarray  # of the factors, while batches are matched
    coefficients: np.ndarray  # of the embedding's genes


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
    def empty(cls, n_factors: int) -> "BatchMap":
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
    ) -> tuple["BatchMap", np.ndarray]:
        """Add new batches, given as rows of `factors`. Also return the rows of their landmarks, which `settled` needs.

        `earlier` holds these cells' corrected coordinates from a fit of more cell types, if there was one.
        """
        n_known = len(self.family)
        members = [rng.permutation(rows) for rows in members]
        families = _Families(self, factors, space, rng, earlier)
        shift = np.zeros((len(members), factors.shape[1]), np.float32)
        family = np.full(len(members), -1, np.int32)
        one_population = np.zeros(len(members), dtype=bool)
        same_genes = np.zeros(len(members), dtype=bool)
        for new in _most_diverse_first(factors, members, space.weights):
            family[new], found = families.admit(members[new])
            shift[new] = found.shift
            one_population[new] = found.one_population
            same_genes[new] = found.same_genes
        sizes = np.array([len(rows) for rows in members])
        for number in np.setdiff1d(family, [-1, *self.family]):  # a new family stays where its cells were
            shift[family == number] -= np.average(shift[family == number], 0, sizes[family == number])

        most = _landmarks_per_batch(sizes)
        landmarks = np.concatenate([rows[:most] for rows in members])
        of_landmarks = np.repeat(np.arange(len(members), dtype=np.int32), np.minimum(sizes, most))
        shifted = factors[landmarks] + shift[of_landmarks]
        unset = np.zeros_like(shifted)
        added = BatchMap(shift, family, one_population, same_genes, of_landmarks + n_known, shifted, unset, unset)
        return BatchMap(*map(np.concatenate, zip(self, added, strict=True))), landmarks

    def settled(self, points: np.ndarray, rng: np.random.Generator) -> "BatchMap":
        """Find the moves of the landmarks that were last added, given their coordinates."""
        is_new = np.arange(len(self.batch)) >= len(self.batch) - len(points)
        points = np.concatenate([self.points[~is_new], points])
        moves = self.moves.copy()
        # What was corrected before counts as one batch, which stays put.
        batch = np.where(is_new, self.batch + 1, 0)
        for number in np.setdiff1d(self.family[self.batch[is_new]], [-1]):
            rows = np.flatnonzero(self.family[self.batch] == number)
            if np.ptp(batch[rows]):
                moves[rows] += local_moves(points[rows] + moves[rows], batch[rows], is_new[rows], rng)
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
        return bool(np.median(found.squared_distance.mean(1) / (spacing[found.indices].mean(1) + 1e-12)) < _AT_HOME)

    @property
    def matched(self) -> np.ndarray:
        """Whether each batch shares a family with another."""
        return (self.family >= 0) & (np.bincount(self.family + 1)[self.family + 1] > 1)


class _Families:
    """A random sample of each family's shifted cells, which grows as batches join."""

    def __init__(
        self, known: BatchMap, factors: np.ndarray, space: Space, rng: np.random.Generator, earlier: np.ndarray | None
    ) -> None:
        self._factors = factors
        self._space = space
        self._rng = rng
        self._earlier = earlier
        self._wary = len(known.family) > 0
        self._samples = []
        for number in range(known.family.max(initial=-1) + 1):
            of_family = known.factors[known.family[known.batch] == number]
            self._samples.append(_Sample.of(of_family, np.full(len(of_family), -1), rng))

    def admit(self, rows: np.ndarray) -> tuple[int, Match]:
        """Put a batch into the family that it matches best, or into a new one. Return that, and how it was moved."""
        rows = rows[:TARGET_CELLS]
        factors = self._factors[rows]
        matches = {number: self._match(rows, self._samples[number]) for number in self._candidates(factors)}
        best = min(matches, key=lambda number: matches[number].doubt, default=None)
        if best is None or matches[best].doubt > 1:
            self._samples.append(_Sample.of(factors, rows, self._rng))
            same_genes = best is not None and matches[best].same_genes
            return len(self._samples) - 1, Match(np.zeros_like(factors[0]), np.inf, False, same_genes)
        shift = matches[best].shift * len(rows) / (len(rows) + _PSEUDO_CELLS)
        self._samples[best] = self._samples[best].joined(_Sample.of(factors + shift, rows, self._rng))
        return best, matches[best]._replace(shift=shift)

    def _candidates(self, factors: np.ndarray) -> list[int]:
        if not self._samples:
            return []
        centres = np.array([sample.centre for sample in self._samples])
        distance = np.linalg.norm((centres - factors.mean(0)) * self._space.weights, axis=1)
        return sorted({0, *np.argsort(distance)[:_FAMILIES_TRIED].tolist()})

    def _match(self, rows: np.ndarray, sample: "_Sample") -> Match:
        found = match(self._factors[rows], sample.factors, *self._space, wary=self._wary)
        if self._earlier is None or not (found.one_population or found.doubt > 1):
            return found
        rows = rows[:MOVING_CELLS]
        is_moving = np.repeat([1, 0], [len(rows), len(sample.rows)])
        before = mixing(self._earlier[np.append(rows, sample.rows)], is_moving).mean()
        return found._replace(doubt=0, one_population=False) if before > _MIXED_BEFORE else found


class _Sample(NamedTuple):
    """The cells with the lowest random keys, which stay a fair sample when two such samples are joined."""

    keys: np.ndarray
    factors: np.ndarray
    rows: np.ndarray
    centre: np.ndarray

    @classmethod
    def of(cls, factors: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> "_Sample":
        return cls._lowest(rng.random(len(rows)), factors, rows)

    def joined(self, other: "_Sample") -> "_Sample":
        return self._lowest(*map(np.concatenate, zip(self[:3], other[:3], strict=True)))

    @classmethod
    def _lowest(cls, keys: np.ndarray, factors: np.ndarray, rows: np.ndarray) -> "_Sample":
        kept = np.argsort(keys)[:TARGET_CELLS]
        return cls(keys[kept], factors[kept], rows[kept], factors[kept].mean(0))


def _most_diverse_first(factors: np.ndarray, members: list[np.ndarray], weights: np.ndarray) -> list[int]:
    """Order the batches that are large enough, so that whole samples found the families and sorted lanes come last."""

    def diversity(number: int) -> float:
        rows = members[number][:TARGET_CELLS]
        return (factors[rows] * weights).var(0).sum() * len(rows) / (len(rows) + _HALF_TRUSTED)

    usable = [number for number, rows in enumerate(members) if len(rows) >= LEAST_CELLS]
    return sorted(usable, key=diversity, reverse=True)


def _landmarks_per_batch(sizes: np.ndarray) -> int:
    """Return the largest quota that keeps the landmarks within their number, of which small batches leave some over."""
    total = np.clip(sizes.sum() // 10, _LANDMARKS, 3 * _LANDMARKS)
    ordered = np.sort(sizes)
    quotas = (total - np.cumsum(ordered) + ordered) // np.arange(len(sizes), 0, -1)
    return int(max(quotas.max(), _LEAST_LANDMARKS))

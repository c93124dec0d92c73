"""Families of batches that match. Each batch in turn joins the family that it matches best, or founds one."""

from typing import NamedTuple

import numpy as np

from ._matching import MOVING_CELLS, TARGET_CELLS, Match, match
from ._mixing import mixing

LEAST_CELLS = 5  # in a batch, to be matched at all
_HALF_TRUSTED = 200  # cells, at which a batch's diversity counts half in choosing the order
_FAMILIES_TRIED = 3  # the nearest ones, beside the first, so that the time is linear in batches
_MIXED_BEFORE = 0.3  # batches that a parent's fit mixed this well are known to hold the same cells


class Space(NamedTuple):
    """What is needed of the factor model."""

    weights: np.ndarray  # of the factors, while batches are matched
    coefficients: np.ndarray  # of the embedding's genes


class _Subsample(NamedTuple):
    """The cells with the lowest random keys, which stay a fair draw when two such subsamples are joined."""

    keys: np.ndarray
    factors: np.ndarray
    rows: np.ndarray
    centre: np.ndarray

    @classmethod
    def of(cls, factors: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> _Subsample:
        return cls._lowest(rng.random(len(rows)), factors, rows)

    def joined(self, other: _Subsample) -> _Subsample:
        keys = np.concatenate([self.keys, other.keys])
        factors = np.concatenate([self.factors, other.factors])
        rows = np.concatenate([self.rows, other.rows])
        return self._lowest(keys, factors, rows)

    @classmethod
    def _lowest(cls, keys: np.ndarray, factors: np.ndarray, rows: np.ndarray) -> _Subsample:
        kept = np.argsort(keys)[:TARGET_CELLS]
        return cls(keys[kept], factors[kept], rows[kept], factors[kept].mean(0))


class Families:
    """A subsample of each family's shifted cells, which grows as batches join.

    The first families are those of the `landmarks`, if there are any. New batches are rows of `factors`.
    """

    def __init__(
        self,
        landmarks: np.ndarray,
        family_of_landmarks: np.ndarray,
        factors: np.ndarray,
        space: Space,
        rng: np.random.Generator,
        earlier: np.ndarray | None,
    ) -> None:
        self._factors = factors
        self._space = space
        self._rng = rng
        self._earlier = earlier
        self._is_query = len(landmarks) > 0
        self._subsamples = []
        for number in range(family_of_landmarks.max(initial=-1) + 1):
            of_family = landmarks[family_of_landmarks == number]
            no_rows = np.full(len(of_family), -1)
            self._subsamples.append(_Subsample.of(of_family, no_rows, rng))

    def admit(self, rows: np.ndarray) -> tuple[int, Match]:
        """Put a batch, whose `rows` are shuffled, into a family. Return that, and how the batch was moved."""
        rows = rows[:TARGET_CELLS]
        factors = self._factors[rows]
        matches = {number: self._match(rows, self._subsamples[number]) for number in self._candidates(factors)}
        best = min(matches, key=lambda number: matches[number].doubt, default=None)
        if best is None or matches[best].doubt > 1:
            self._subsamples.append(_Subsample.of(factors, rows, self._rng))
            same_genes = best is not None and matches[best].same_genes
            unmoved = Match(np.zeros_like(factors[0]), doubt=np.inf, one_population=False, same_genes=same_genes)
            return len(self._subsamples) - 1, unmoved
        shift = matches[best].shift
        self._subsamples[best] = self._subsamples[best].joined(_Subsample.of(factors + shift, rows, self._rng))
        return best, matches[best]

    def _candidates(self, factors: np.ndarray) -> list[int]:
        if not self._subsamples:
            return []
        centres = np.array([subsample.centre for subsample in self._subsamples])
        distance = np.linalg.norm((centres - factors.mean(0)) * self._space.weights, axis=1)
        return sorted({0, *np.argsort(distance)[:_FAMILIES_TRIED].tolist()})

    def _match(self, rows: np.ndarray, family: _Subsample) -> Match:
        """Match a batch with a family. Where the evidence is weak, a parent's fit may settle it."""
        found = match(self._factors[rows], family.factors, *self._space, wary=self._is_query)
        is_weak = found.one_population or found.doubt > 1
        if self._earlier is None or not is_weak:
            return found
        rows = rows[:MOVING_CELLS]
        side = np.repeat([1, 0], [len(rows), len(family.rows)])
        mixed_before = mixing(self._earlier[np.append(rows, family.rows)], side).mean() > _MIXED_BEFORE
        return found._replace(doubt=0, one_population=False) if mixed_before else found


def most_diverse_first(factors: np.ndarray, members: list[np.ndarray], weights: np.ndarray) -> list[int]:
    """Order the batches that are large enough, so that whole samples found the families and sorted lanes come last."""

    def diversity(number: int) -> float:
        rows = members[number][:TARGET_CELLS]
        return (factors[rows] * weights).var(0).sum() * len(rows) / (len(rows) + _HALF_TRUSTED)

    usable = [number for number, rows in enumerate(members) if len(rows) >= LEAST_CELLS]
    return sorted(usable, key=diversity, reverse=True)

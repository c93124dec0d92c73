"""From a test of any fold change to a score and an interval, which therefore always agree."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Given log fold changes and the genes that they are for, this returns the size of each test's z.
type Test = Callable[[np.ndarray, np.ndarray], np.ndarray]

_CRITICAL = 1.959964  # the z of a 95% interval
_TOLERANCE = 0.03  # in z; the secant step that follows leaves far less
_WIDEST = 40.0  # a margin beyond this, a factor of 10¹⁷, is taken to be infinite
_MOST_STEPS = 30  # most genes need two or three
_MOST_GROWTH = 4  # of a margin in one step, since a secant through a flat stretch points too far


class Contrast(NamedTuple):
    """For each gene. Changes are natural logs."""

    change: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    score: np.ndarray


class _Bracket(NamedTuple):
    """For each gene, two distances from its change, between which an end of its interval lies."""

    inside: np.ndarray  # the furthest that the test is known to accept
    outside: np.ndarray  # the nearest that it is known to reject

    def holds(self, distance: np.ndarray) -> np.ndarray:
        return (self.inside < distance) & (distance < self.outside)

    def confined(self, distance: np.ndarray) -> np.ndarray:
        """Bisect where `distance` is not in the bracket, or double while nothing has been rejected."""
        fallback = np.minimum((self.inside + self.outside) / 2, 2 * self.inside + 1)
        return np.where(self.holds(distance), distance, fallback)

    def narrowed(self, distance: np.ndarray, accepted: np.ndarray) -> _Bracket:
        return _Bracket(np.where(accepted, distance, self.inside), np.where(accepted, self.outside, distance))


def log_ratio(first: np.ndarray, first_size: float, second: np.ndarray, second_size: float) -> np.ndarray:
    """Return the log ratio of two rates. A side without molecules gets about half of one."""
    with np.errstate(divide="ignore"):
        ratio = np.log(first * second_size / first_size) - np.log(second)
    ratio = np.where(first == 0, -np.log1p(2 * second * first_size / second_size), ratio)
    return np.where(second == 0, np.log1p(2 * first * second_size / first_size), ratio)


def poisson_information(molecules: np.ndarray, share_of_group: np.ndarray) -> np.ndarray:
    """Return 1 / the variance that counting alone gives a small log fold change, for the molecules of both sides."""
    return molecules * share_of_group * (1 - share_of_group)


def invert(test: Test, change: np.ndarray, error: np.ndarray, seen: tuple[np.ndarray, np.ndarray]) -> Contrast:
    """Score no change, and find the changes that the test would not reject.

    `error` is a rough standard error, from which to start. `seen` marks the genes with molecules on each side; where
    a side has none, one end of the interval is infinite.
    """
    z = test(np.zeros(len(change)), np.arange(len(change)))

    def end(direction: int, bounded: np.ndarray) -> np.ndarray:
        genes = np.flatnonzero(bounded)
        # No change has been tested already, so it brackets the end that lies towards it.
        to_zero = -direction * change[genes]
        rejected = z[genes] > _CRITICAL
        bracket = _Bracket(
            inside=np.where(rejected, 0, np.maximum(to_zero, 0)),
            outside=np.where(rejected & (to_zero > 0), to_zero, np.inf),
        )
        margin = np.full(len(change), np.inf)
        margin[genes] = _margin(test, genes, change[genes], direction, _CRITICAL * error[genes], bracket)
        return change + direction * margin

    in_group, in_reference = seen
    return Contrast(change, lower=end(-1, in_group), upper=end(1, in_reference), score=np.sign(change) * z)


def _margin(
    test: Test, genes: np.ndarray, change: np.ndarray, direction: int, guess: np.ndarray, bracket: _Bracket
) -> np.ndarray:
    """Find the distance from `change` at which z is critical, by secant steps that stay within the bracket."""
    margin = np.empty(len(genes))
    unsettled = np.arange(len(genes))
    distance = bracket.confined(guess)
    last_distance = np.zeros_like(guess)
    last_z = np.zeros_like(guess)
    for _ in range(_MOST_STEPS):
        z = test(change[unsettled] + direction * distance, genes[unsettled])
        bracket = bracket.narrowed(distance, accepted=z < _CRITICAL)
        with np.errstate(divide="ignore", invalid="ignore"):
            secant = distance + (_CRITICAL - z) * (distance - last_distance) / (z - last_z)
        unbounded = bracket.inside > _WIDEST
        estimate = np.where(bracket.holds(secant), secant, distance)
        margin[unsettled] = np.where(unbounded, np.inf, estimate)

        close = np.abs(z - _CRITICAL) < _TOLERANCE
        going_on = np.flatnonzero(~close & ~unbounded)
        if not len(going_on):
            break
        unsettled = unsettled[going_on]
        last_distance = distance[going_on]
        last_z = z[going_on]
        bracket = _Bracket(bracket.inside[going_on], bracket.outside[going_on])
        distance = bracket.confined(np.minimum(secant[going_on], _MOST_GROWTH * last_distance))
    return margin

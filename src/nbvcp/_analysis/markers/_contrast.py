"""From a test of any fold change to a score and an interval, which therefore always agree."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Given log fold changes and the genes that they are for, this returns the size of each test's z.
Test = Callable[[np.ndarray, np.ndarray], np.ndarray]

_CRITICAL = 1.959964  # the z of a 95% interval
_TOLERANCE = 0.03  # in z; the secant step that follows leaves far less
_WIDEST = 40.0  # a margin beyond this is taken to be infinite
_MOST_STEPS = 30  # most genes need two or three
_MOST_GROWTH = 4  # of a margin in one step, since a secant through a flat stretch points too far


class Contrast(NamedTuple):
    """For each gene. Changes are natural logs."""

    change: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    score: np.ndarray


def log_ratio(first: np.ndarray, first_size: float, second: np.ndarray, second_size: float) -> np.ndarray:
    """Return the log ratio of two rates. A side without molecules gets a rate just below what it could have shown."""
    with np.errstate(divide="ignore"):
        ratio = np.log(first * second_size / first_size) - np.log(second)
    ratio = np.where(first == 0, -np.log1p(2 * second * first_size / second_size), ratio)
    return np.where(second == 0, np.log1p(2 * first * second_size / first_size), ratio)


def invert(test: Test, change: np.ndarray, error: np.ndarray, seen: tuple[np.ndarray, np.ndarray]) -> Contrast:
    """Score no change, and find the changes that the test would not reject.

    `error` is a rough standard error, from which to start. `seen` marks the genes with molecules on each side; where
    a side has none, one end of the interval is infinite.
    """
    z = test(np.zeros(len(change)), np.arange(len(change)))
    ends = []
    for direction, bounded in zip((-1, 1), seen, strict=True):
        genes = np.flatnonzero(bounded)
        margin = np.full(len(change), np.inf)
        # No change has been tested already, so it brackets the end that lies towards it.
        to_zero = -direction * change[genes]
        rejected = z[genes] > _CRITICAL
        inside = np.where(rejected, 0, np.maximum(to_zero, 0))
        outside = np.where(rejected & (to_zero > 0), to_zero, np.inf)
        margin[genes] = _margin(test, genes, change[genes], direction, _CRITICAL * error[genes], inside, outside)
        ends.append(change + direction * margin)
    return Contrast(change, ends[0], ends[1], np.sign(change) * z)


def _margin(
    test: Test,
    genes: np.ndarray,
    change: np.ndarray,
    direction: int,
    guess: np.ndarray,
    inside: np.ndarray,
    outside: np.ndarray,
) -> np.ndarray:
    """Find the distance from `change` at which z is critical, by secant steps that stay within a bracket."""

    def bracketed(distance: np.ndarray) -> np.ndarray:
        fallback = np.minimum((inside + outside) / 2, 2 * inside + 1)
        return np.where((inside < distance) & (distance < outside), distance, fallback)

    found = np.empty(len(genes))
    left = np.arange(len(genes))
    distance = bracketed(guess)
    last = np.zeros_like(guess)
    last_z = np.zeros_like(guess)
    for _ in range(_MOST_STEPS):
        z = test(change[left] + direction * distance, genes[left])
        inside = np.where(z < _CRITICAL, distance, inside)
        outside = np.where(z < _CRITICAL, outside, distance)
        with np.errstate(divide="ignore", invalid="ignore"):
            secant = distance + (_CRITICAL - z) * (distance - last) / (z - last_z)
        close = np.abs(z - _CRITICAL) < _TOLERANCE
        found[left] = np.where(
            inside > _WIDEST, np.inf, np.where((inside < secant) & (secant < outside), secant, distance)
        )
        going = np.flatnonzero(~close & (inside <= _WIDEST))
        if not len(going):
            break
        left, last, last_z, inside, outside = (values[going] for values in (left, distance, z, inside, outside))
        distance = bracketed(np.minimum(secant[going], _MOST_GROWTH * last))
    return found

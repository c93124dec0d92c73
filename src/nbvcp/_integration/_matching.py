"""Whether a batch holds the same cells as some others, and the translation that brings it to them.

Mutual neighbours always exist, even between B cells and T cells. So a translation counts only if the evidence for it,
which is the structure that the two sides share, outweighs how much it looks like biology.
"""

from typing import NamedTuple

import numpy as np

from .._math._neighbours import nearest, within
from .._math._predictor import log_rates

# Finding the translation. More cells on either side, or more steps, find the same one.
MOVING_CELLS = 600
TARGET_CELLS = 1200
_MOST_STEPS = 8
_SETTLED = 0.003  # a squared step, over the squared distance within pairs
_NEIGHBOURS = 20  # on each side, or a fifth of a smaller side

# The evidence for it.
# The shared structure, over what matched cells do not share, is about 1 within a population, and 2 to 9 across several.
_ONE_POPULATION = 1.75
_ONE_POPULATION_IN_GENES = 0.09  # the shared variance of log expression, which is 0.3 or more in a tissue
_JUDGED_FACTORS = 30  # the thresholds hold for so many, whatever the user has asked for
_UNSHARED_IN_WEAK_FACTOR = 0.4  # of its variance
_EVIDENCE_POWER = 4  # steep, so that one population may change 2.5% of the genes, and a whole tissue any share
_FULL_COVERAGE = 0.3  # of the target's cells, of which about half are in pairs if both sides are one population
_MOST_WARY_EVIDENCE = 2  # one type in two states passes for two populations, and would slide to a related type

# The signs that it is biology.
_SWITCHED = 2.0  # a log fold change that a technical bias seldom reaches
_MOST_SWITCHED = 0.025  # of the expressed genes: kits and donors stay under this, and cell lines and lineages pass it
_MOST_ALONG_BIOLOGY = 1.25  # a random direction has 1, and that between related types 1.5 to 3.5
_FEWER_FACTORS_POWER = 0.4  # among fewer factors the average direction is stronger, by about this power
_COUNTING_NOISE = 0.4  # its variance along any weighted factor that has not faded, which is no biology
_NEGLIGIBLE_SHIFT = 0.25  # squared, over the shared structure; the direction of a shorter one is noise
_NEXT_TO_NONE = 0.25  # of the most that may be switched
_PROFILE_CELLS = 100  # pairs, which are enough for a mean profile


class Match(NamedTuple):
    """The best translation of a batch onto a target."""

    shift: np.ndarray
    doubt: float  # above 1, the data do not support it
    one_population: bool  # whether it rests on so little that a state would look the same
    same_genes: bool  # whether next to none is switched on or off, so that the cells may be the same even if in doubt


def match(
    moving: np.ndarray, target: np.ndarray, weights: np.ndarray, coefficients: np.ndarray, *, wary: bool
) -> Match:
    """Match two shuffled sets of factors. `coefficients` are the genes' intercepts and loadings.

    A query needs a `wary` match. The factors were not fitted to it, so its bias has no direction of its own, and a type
    that the reference lacks shows few switched genes.
    """
    moving = moving[:MOVING_CELLS]
    target = target[:TARGET_CELLS]
    points = moving * weights
    fixed = target * weights
    shift, of_moving, of_target = _translate(points, fixed)

    judged = np.argsort(-weights)[:_JUDGED_FACTORS]
    shared, unshared = _shared_variance(points[of_moving][:, judged], fixed[of_target][:, judged])
    unshared += _of_unfitted_factors(weights)
    genes = _compare_genes(moving[of_moving], target[of_target], coefficients)
    populations = min(shared / unshared / _ONE_POPULATION, genes.shared_variance / _ONE_POPULATION_IN_GENES)
    # Among many populations, one that looks like a sorted lane is easily found, so a match must cover the target.
    reachable = len(target) if wary else min(len(target), len(moving) * _NEIGHBOURS / 4)
    coverage = len(np.unique(of_target)) / reachable
    evidence = max(populations, 1) ** _EVIDENCE_POWER * min(coverage / _FULL_COVERAGE, 1)

    switched = genes.switched / _MOST_SWITCHED
    centre = fixed[of_target].mean(0)
    along_biology = _variance_along(shift[judged], fixed[:, judged], centre[judged]) / _MOST_ALONG_BIOLOGY
    along_biology *= min(shift @ shift / shared / _NEGLIGIBLE_SHIFT, 1)
    evidence_of_direction = min(evidence, _MOST_WARY_EVIDENCE) if wary else evidence
    return Match(
        shift=shift / weights,
        doubt=float(max(switched / evidence, along_biology / evidence_of_direction)),
        one_population=bool(populations < 1),
        same_genes=switched < _NEXT_TO_NONE,
    )


def _translate(points: np.ndarray, fixed: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Close the mean gap between mutual neighbours, again and again. Return the shift, and the last pairs' rows."""
    shift = np.zeros(points.shape[1], points.dtype)
    for _ in range(_MOST_STEPS):
        of_points, of_fixed, mutuality = _mutual_pairs(points + shift, fixed)
        gaps = fixed[of_fixed] - points[of_points] - shift
        step = np.average(gaps, axis=0, weights=mutuality)
        shift += step
        if step @ step < _SETTLED * gaps.var(0).sum():
            break
    return shift, of_points, of_fixed


def _mutual_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows of the pairs that are within each other's reach, and how fully they are."""
    forward = nearest(first, second, _rank_of_reach(len(second)))
    reached, position = np.unique(forward.indices, return_inverse=True)
    back = nearest(second[reached], first, _rank_of_reach(len(first)))
    reach = np.minimum(forward.squared_distance[:, -1:], back.squared_distance[position, -1])
    mutuality = within(forward.squared_distance, reach)
    if not mutuality.any():  # only among exact ties
        mutuality[:, 0] = 1
    of_first, rank = np.nonzero(mutuality)
    return of_first, forward.indices[of_first, rank], mutuality[of_first, rank]


def _rank_of_reach(n_cells: int) -> int:
    """Return the rank of the first cell that is no longer a neighbour."""
    return np.clip(n_cells // 5, 3, _NEIGHBOURS) + 1


def _shared_variance(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """Split the variance of paired points into what the two sides share, and what they do not."""
    first = first - first.mean(0)
    second = second - second.mean(0)
    unshared = np.vecdot(first - second, first - second).mean() / 2
    return max(np.vecdot(first, second).mean(), 1e-9), unshared + 1e-9


def _of_unfitted_factors(weights: np.ndarray) -> float:
    """Return the unshared variance that further factors would add. The k-th one's squared weight goes as 1 / k."""
    n_factors = len(weights)
    squared_weights = weights.min() ** 2 * n_factors / np.arange(n_factors + 1, _JUDGED_FACTORS + 1)
    return _UNSHARED_IN_WEAK_FACTOR * float(squared_weights.sum())


class _Genes(NamedTuple):
    """Means over the genes, weighted by the root of their expression."""

    switched: float  # the share that the two sides switch on or off
    shared_variance: float  # of log expression, between paired cells


def _compare_genes(first: np.ndarray, second: np.ndarray, coefficients: np.ndarray) -> _Genes:
    pairs = slice(None, None, max(len(first) // _PROFILE_CELLS, 1))
    logs = np.array([log_rates(first[pairs], coefficients), log_rates(second[pairs], coefficients)])
    logs = np.clip(logs, -30, 30)  # so that ratios of rates stay finite
    profiles = np.exp(logs).mean(1)
    profiles /= profiles.sum(1, keepdims=True)
    weights = np.sqrt(profiles.sum(0))
    switched = np.abs(np.log(profiles[0] / profiles[1])) > _SWITCHED
    logs -= logs.mean(1, keepdims=True)
    covariance = (logs[0] * logs[1]).mean(0)
    return _Genes(float(np.average(switched, weights=weights)), float(np.average(covariance, weights=weights)))


def _variance_along(shift: np.ndarray, points: np.ndarray, centre: np.ndarray) -> float:
    """Return the variance along `shift` of the half of the points around `centre`, over an average direction's."""
    distance = np.vecdot(points - centre, points - centre)
    around = points[distance <= np.median(distance)]
    average = around.var(0).mean() * (len(shift) / _JUDGED_FACTORS) ** _FEWER_FACTORS_POWER
    return float((around @ shift).var() / (shift @ shift * max(average, _COUNTING_NOISE) + 1e-12))

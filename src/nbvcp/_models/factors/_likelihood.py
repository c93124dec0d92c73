"""The expected log-likelihood of a slab of counts whose log means are normal, and its derivatives.

With log odds x = log mean - log r, a count u adds u x - (u + r) softplus(x), and a constant. The mean of the softplus
is bounded as by Knowles and Minka (2011), which needs no sampling and is exact without variance.
"""

import numpy as np

from ..._math._elementary import exp, f32, log, ordered_bits, vectorised
from ._state import WORKING_R

_R = f32(WORKING_R)
_LONGEST_STEP = f32(3)  # in any log mean; further out, the curvature no longer holds


def curvature_from(counts: np.ndarray) -> np.ndarray:
    """Return roughly each count's curvature, with the count standing in for its mean."""
    counts = counts.astype(np.float32)
    return counts / (1 + counts / _R)


@vectorised
def _tilted_odds(log_odds: np.float32, var: np.float32) -> tuple[np.float32, np.float32]:
    """Return the bound's tilt, and the odds at which it evaluates the softplus."""
    odds = exp(log_odds)
    tilt = odds / (f32(1) + odds)
    return tilt, exp(log_odds + (f32(0.5) - tilt) * var)


@vectorised
def expected_log_likelihood(counts: np.ndarray, log_mean: np.ndarray, var: np.ndarray, r: np.ndarray) -> np.ndarray:
    """Return each row's sum, without the negative binomial coefficients. Each column has its own `r`."""
    sums = np.empty(len(counts))
    log_r = np.empty_like(r)
    for column in range(len(r)):
        log_r[column] = log(r[column])
    for row in range(len(counts)):
        total = f32(0)
        for column in range(len(r)):
            count = counts[row, column]
            log_odds = log_mean[row, column] - log_r[column]
            tilt, odds = _tilted_odds(log_odds, var[row, column])
            softplus = tilt * tilt * var[row, column] * f32(0.5) + log(f32(1) + odds)
            total += count * log_odds - (count + r[column]) * softplus
        sums[row] = total
    return sums


@vectorised
def differentiate(
    counts: np.ndarray, log_mean: np.ndarray, var: np.ndarray | None, slope: np.ndarray, curvature: np.ndarray
) -> None:
    """Fill in the slope in the log mean, and the curvature, which is also -2 times the slope in the variance."""
    log_r = log(_R)
    for row in range(counts.shape[0]):
        for column in range(counts.shape[1]):
            count = counts[row, column]
            log_odds = log_mean[row, column] - log_r
            odds = exp(log_odds) if var is None else _tilted_odds(log_odds, var[row, column])[1]
            q = f32(1) / (f32(1) + odds)
            expected = (count + _R) * odds * q
            slope[row, column] = count - expected
            curvature[row, column] = expected * q


@vectorised
def move(
    log_mean: np.ndarray, change: np.ndarray, curvature: np.ndarray, rise: np.ndarray, prior_bend: np.ndarray
) -> np.ndarray:
    """Move each row's log means along `change`, to the top of their parabola, and return how far that is.

    `rise` is the ELBO's slope along that line, and `prior_bend` the curvature that does not come from the counts.
    """
    lengths = np.empty_like(rise)
    for row in range(change.shape[0]):
        bend = prior_bend[row]
        largest = np.int32(0)
        for column in range(change.shape[1]):
            square = change[row, column] * change[row, column]
            bend += curvature[row, column] * square
            largest = max(largest, ordered_bits(square))
        longest = _LONGEST_STEP / np.sqrt(np.int32(largest).view(np.float32) + f32(1e-12))
        length = min(rise[row] / (bend + f32(1e-20)), longest)
        for column in range(change.shape[1]):
            log_mean[row, column] += length * change[row, column]
        lengths[row] = length
    return lengths

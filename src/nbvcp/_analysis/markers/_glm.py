"""A negative binomial regression of each gene's pseudobulks: log μ = log size + the block's level + columns · β.

Newton's method solves for β alone. The levels are eliminated (by the Schur complement), which amounts to centring the
columns within each block, under the weights of that step.
"""

from math import lgamma
from typing import NamedTuple

import numba
import numpy as np

from ._layout import Layout

# The precision of a normal prior on β. It moves no estimate that the counts determine, and keeps the others finite.
_RIDGE = 1e-4
_MOST_STEPS = 500  # most genes need five; one whose zeros a covariate can separate needs hundreds
_SETTLED = 1e-3  # the gain in deviance that a last step promises; the error after it is about the square of that
_LONGEST_STEP = 3.0  # in any log mean; further out, the curvature says little about the likelihood

_compiled = numba.njit(nogil=True, cache=True, error_model="numpy")
_inlined = numba.njit(nogil=True, cache=True, error_model="numpy", inline="always")


class Estimate(NamedTuple):
    """For each gene."""

    coefficients: np.ndarray  # genes × columns
    means: np.ndarray  # genes × pseudobulks
    deviance: np.ndarray  # less a term that depends on the counts and the dispersions alone
    information: np.ndarray  # about the last coefficient, with the others free

    @property
    def change(self) -> np.ndarray:
        return self.coefficients[:, -1]


class _Step(NamedTuple):
    """Newton's step for one gene, and the space to work it out in."""

    log_means: np.ndarray
    coefficients: np.ndarray
    slopes: np.ndarray  # of each pseudobulk's log-likelihood in its log mean
    weights: np.ndarray  # the curvatures that go with the slopes
    centred: np.ndarray  # pseudobulks × columns
    cholesky: np.ndarray  # of the information about β


class Regression:
    """`counts` and `dispersion` are genes × pseudobulks. The last coefficient is the log fold change."""

    def __init__(self, counts: np.ndarray, dispersion: np.ndarray, size: np.ndarray, layout: Layout) -> None:
        self._counts = np.ascontiguousarray(counts)
        self._dispersion = np.ascontiguousarray(dispersion)
        self._log_size = np.log(size)
        self._starts = layout.starts
        self._side = layout.in_group.astype(float)
        self._covariates = np.ascontiguousarray(layout.basis())
        self._columns = np.ascontiguousarray(np.column_stack([self._covariates, self._side]))

    def fit(self, rough_change: np.ndarray) -> Estimate:
        """Maximise the likelihood, from a guess at the log fold changes."""
        start = np.zeros((len(rough_change), self._columns.shape[1]))
        start[:, -1] = rough_change
        offsets = np.tile(self._log_size, (len(start), 1))
        return Estimate(*_fit(self._counts, self._dispersion, offsets, self._columns, self._starts, start))

    def deviance_at(self, change: np.ndarray, genes: np.ndarray, best: Estimate) -> np.ndarray:
        """Hold the log fold change of these genes, and fit the other terms again."""
        offsets = self._log_size + np.outer(change, self._side)
        start = np.ascontiguousarray(best.coefficients[genes, :-1])
        found = _fit(self._counts[genes], self._dispersion[genes], offsets, self._covariates, self._starts, start)
        return Estimate(*found).deviance + _RIDGE * change**2

    def adjusted_likelihoods(self, means: np.ndarray, added: np.ndarray) -> np.ndarray:
        """Return genes × `added` log-likelihoods of raising the dispersion, less Cox and Reid's term for the means."""
        return _adjusted_likelihoods(self._counts, self._dispersion, means, self._columns, self._starts, added)


@_compiled
def _fit(
    counts: np.ndarray,
    dispersion: np.ndarray,
    offsets: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    start: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of an `Estimate`. A step that raises the deviance is halved until it does not."""
    coefficients = start.copy()
    means = np.empty_like(counts)
    deviances = np.empty(len(counts))
    information = np.zeros(len(counts))
    log_means = np.empty(len(columns))
    step = _empty_step(columns)
    for gene in range(len(counts)):
        beta = coefficients[gene]
        _start_log_means(counts[gene], offsets[gene], columns, starts, beta, log_means)
        least = np.inf
        length = 0.0
        for _ in range(_MOST_STEPS):
            deviance = _evaluate(counts[gene], dispersion[gene], log_means, beta, step)
            if not deviance <= least:  # also if it is NaN
                length /= 2
                _move(log_means, beta, step, -length)
                continue
            least = deviance
            promised = _solve(columns, starts, beta, step)
            length = _LONGEST_STEP / max(_largest(step.log_means), _LONGEST_STEP)
            _move(log_means, beta, step, length)
            if promised < _SETTLED:
                least -= promised
                break
        deviances[gene] = least
        for j in range(len(log_means)):
            means[gene, j] = np.exp(log_means[j])
        if len(beta):
            information[gene] = step.cholesky[-1, -1] ** 2
    return coefficients, means, deviances, information


@_compiled
def _adjusted_likelihoods(
    counts: np.ndarray,
    dispersion: np.ndarray,
    means: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    added: np.ndarray,
) -> np.ndarray:
    found = np.empty((len(counts), len(added)))
    step = _empty_step(columns)
    for gene in range(len(counts)):
        for k in range(len(added)):
            total = 0.0
            for j in range(len(columns)):
                count = counts[gene, j]
                mean = means[gene, j]
                r = 1 / (dispersion[gene, j] + added[k])
                total -= (count + r) * np.log1p(mean / r)
                if count > 1:  # for 0 and 1 these terms cancel
                    total += lgamma(count + r) - lgamma(r) - count * np.log(r)
                step.weights[j] = mean / (1 + mean / r)
            _factorise(columns, starts, step)
            for block in range(len(starts) - 1):
                total -= np.log(_block_sum(step.weights, starts, block) or 1.0) / 2
            for a in range(columns.shape[1]):
                total -= np.log(step.cholesky[a, a])
            found[gene, k] = total
    return found


@_compiled
def _empty_step(columns: np.ndarray) -> _Step:
    n_pseudobulks, n_columns = columns.shape
    return _Step(
        log_means=np.zeros(n_pseudobulks),
        coefficients=np.zeros(n_columns),
        slopes=np.zeros(n_pseudobulks),
        weights=np.zeros(n_pseudobulks),
        centred=np.zeros((n_pseudobulks, n_columns)),
        cholesky=np.zeros((n_columns, n_columns)),
    )


@_compiled
def _start_log_means(
    counts: np.ndarray,
    offsets: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    beta: np.ndarray,
    log_means: np.ndarray,
) -> None:
    """Give each block the Poisson's level. One without molecules gets means of 0, and then takes no part."""
    for block in range(len(starts) - 1):
        expected = 0.0
        for j in range(starts[block], starts[block + 1]):
            log_means[j] = offsets[j]
            for a in range(len(beta)):
                log_means[j] += columns[j, a] * beta[a]
            expected += np.exp(log_means[j])
        level = np.log(_block_sum(counts, starts, block) / expected)
        for j in range(starts[block], starts[block + 1]):
            log_means[j] += level


@_compiled
def _evaluate(
    counts: np.ndarray, dispersion: np.ndarray, log_means: np.ndarray, beta: np.ndarray, step: _Step
) -> float:
    """Return the deviance, and fill in the slopes and the weights."""
    deviance = 0.0
    for coefficient in beta:
        deviance += _RIDGE * coefficient**2
    for j in range(len(counts)):
        mean = np.exp(log_means[j])
        fano = 1 + dispersion[j] * mean
        deviance += 2 * (counts[j] + 1 / dispersion[j]) * np.log(fano)
        if counts[j] > 0:
            deviance -= 2 * counts[j] * log_means[j]
        step.slopes[j] = (counts[j] - mean) / fano
        step.weights[j] = mean / fano * (1 + dispersion[j] * counts[j]) / fano
    return deviance


@_compiled
def _factorise(columns: np.ndarray, starts: np.ndarray, step: _Step) -> None:
    """Centre the columns within the blocks, and take the Cholesky factor of their weighted products."""
    for block in range(len(starts) - 1):
        weight = _block_sum(step.weights, starts, block) or 1.0
        for a in range(columns.shape[1]):
            centre = 0.0
            for j in range(starts[block], starts[block + 1]):
                centre += step.weights[j] * columns[j, a] / weight
            for j in range(starts[block], starts[block + 1]):
                step.centred[j, a] = columns[j, a] - centre
    for a in range(columns.shape[1]):
        for b in range(a + 1):
            product = 0.0
            for j in range(len(columns)):
                product += step.weights[j] * step.centred[j, a] * step.centred[j, b]
            for c in range(b):
                product -= step.cholesky[a, c] * step.cholesky[b, c]
            if a == b:
                step.cholesky[a, a] = np.sqrt(max(product, 0) + _RIDGE)
            else:
                step.cholesky[a, b] = product / step.cholesky[b, b]


@_compiled
def _solve(columns: np.ndarray, starts: np.ndarray, beta: np.ndarray, step: _Step) -> float:
    """Fill in the step, and return the gain in deviance that it promises."""
    _factorise(columns, starts, step)
    change = step.coefficients
    promised = 0.0
    for a in range(len(beta)):  # forward substitution, on the gradient
        gradient = -_RIDGE * beta[a]
        for j in range(len(columns)):
            gradient += step.slopes[j] * step.centred[j, a]
        for b in range(a):
            gradient -= step.cholesky[a, b] * change[b]
        change[a] = gradient / step.cholesky[a, a]
        promised += change[a] ** 2
    for a in range(len(beta) - 1, -1, -1):  # back substitution
        for b in range(a + 1, len(beta)):
            change[a] -= step.cholesky[b, a] * change[b]
        change[a] /= step.cholesky[a, a]
    for block in range(len(starts) - 1):
        slope = _block_sum(step.slopes, starts, block)
        level = slope / (_block_sum(step.weights, starts, block) or 1.0)
        promised += slope * level
        level = min(max(level, -_LONGEST_STEP), _LONGEST_STEP)  # or one flat block would shorten the whole step
        for j in range(starts[block], starts[block + 1]):
            step.log_means[j] = level
            for a in range(len(beta)):
                step.log_means[j] += step.centred[j, a] * change[a]
    return promised


@_inlined
def _move(log_means: np.ndarray, beta: np.ndarray, step: _Step, length: float) -> None:
    for j in range(len(log_means)):
        log_means[j] += length * step.log_means[j]
    for a in range(len(beta)):
        beta[a] += length * step.coefficients[a]


@_inlined
def _largest(values: np.ndarray) -> float:
    largest = 0.0
    for value in values:
        largest = max(largest, abs(value))
    return largest


@_inlined
def _block_sum(values: np.ndarray, starts: np.ndarray, block: int) -> float:
    total = 0.0
    for j in range(starts[block], starts[block + 1]):
        total += values[j]
    return total

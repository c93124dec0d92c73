"""The outputs that come from the fitted model, and the posteriors behind `denoised` and `fractions`.

A count u is Poisson around a rate whose prior is Gamma(r, θ), so the rate's posterior is Gamma(r + u, θ / (1 + θ)).
At a capture of ν, the molecules that were missed are Poisson around 1 / ν - 1 times that rate. A gene's fraction is
its rate over the sum of the cell's rates.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats

from .._math._distribution import CountDistribution
from .._models import Fit

_TINY = 1e-300  # stands in for a divisor of 0


class _Posterior(NamedTuple):
    """What the counts say of each entry, given that it is not a structural zero."""

    counts: np.ndarray
    expressed: np.ndarray | float  # the probability of that
    shape: np.ndarray  # r + u
    scale: np.ndarray  # with the shape, that of a Gamma distribution

    @property
    def mean(self) -> np.ndarray:
        return self.expressed * self.shape * self.scale

    def level_if_expressed(self, level: float) -> np.ndarray:
        """Return the level that a quantile has within the Gamma, since a structural zero takes the lowest ones."""
        return np.maximum(1 - (1 - level) / np.maximum(self.expressed, _TINY), 0)


def _denoising_prior(fit: Fit) -> CountDistribution:
    rates = fit.rates()
    if fit.spike_capture is None or fit.params["variable_capture"]:
        return rates
    # This model expects the same counts of every cell, but the spike-ins have shown that their captures differ.
    return rates._replace(theta=rates.theta * (fit.spike_capture / fit.mean_capture)[:, None])


def _missed_molecules(block: sparse.csr_array, fit: Fit) -> _Posterior:
    missed_per_seen = 1 / fit.capture[:, None] - 1
    rate = _rate(block, _denoising_prior(fit))
    return rate._replace(scale=rate.scale * missed_per_seen)


def _fraction(block: sparse.csr_array, fit: Fit) -> _Posterior:
    rate = _rate(block, fit.of_all_counts())
    return rate._replace(scale=rate.scale / fit.mass[:, None])


def _rate(block: sparse.csr_array, model: CountDistribution) -> _Posterior:
    counts = block.toarray()
    return _Posterior(counts, model.expressed(counts), shape=model.r + counts, scale=model.theta / (1 + model.theta))


def _denoised(block: sparse.csr_array, fit: Fit) -> np.ndarray:
    missed = _missed_molecules(block, fit)
    return missed.counts + missed.mean


def _fractions(block: sparse.csr_array, fit: Fit) -> np.ndarray:
    return _fraction(block, fit).mean


def _residuals(block: sparse.csr_array, fit: Fit) -> np.ndarray:
    model = fit.of_all_counts()
    return (block.toarray() - model.mean) / np.sqrt(model.variance)


DENSE: dict[str, Callable[[sparse.csr_array, Fit], np.ndarray]] = {
    "denoised": _denoised,
    "fractions": _fractions,
    "residuals": _residuals,
}


def _variance_of_missed(fit: Fit) -> np.ndarray:
    """Return the squared coefficient of variation of 1 / ν - 1, where spike-ins measure ν, as a column."""
    # Near ν = 1 the ratio has no bound, though hardly a molecule is missed.
    missed = np.maximum(1 - fit.capture, fit.capture_sd)
    return (fit.capture_sd / (fit.capture * missed))[:, None] ** 2


def bounds(kind: str, block: sparse.csr_array, fit: Fit, level: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the central credible interval of `denoised` or `fractions`."""
    lower = (1 - level) / 2
    upper = (1 + level) / 2
    if kind == "fractions":
        fraction = _fraction(block, fit)
        return _fraction_quantile(fraction, lower), _fraction_quantile(fraction, upper)
    missed = _missed_molecules(block, fit)
    if fit.spike_capture is not None:
        # The Gamma with the mean and variance of the product of the rate and the uncertain 1 / ν - 1.
        widening = 1 + _variance_of_missed(fit) * (1 + missed.shape)
        missed = missed._replace(shape=missed.shape / widening, scale=missed.scale * widening)
    return _denoised_quantile(missed, lower), _denoised_quantile(missed, upper)


def _denoised_quantile(missed: _Posterior, level: float) -> np.ndarray:
    molecules = stats.nbinom.ppf(missed.level_if_expressed(level), missed.shape, 1 / (1 + missed.scale))
    return missed.counts + np.maximum(molecules, 0)  # SciPy's quantile at the level 0 is -1


def _fraction_quantile(fraction: _Posterior, level: float) -> np.ndarray:
    """Take the fraction as Beta distributed, with the same mean and a concentration of 1 / scale."""
    shape_of_others = np.maximum(1 / fraction.scale - fraction.shape, 1e-12)
    return stats.beta.ppf(fraction.level_if_expressed(level), fraction.shape, shape_of_others)


def draws(kind: str, block: sparse.csr_array, fit: Fit, n_draws: int, rng: np.random.Generator) -> np.ndarray:
    """Return draws × cells × genes of `denoised` or `fractions`."""
    draw = _draw_denoised if kind == "denoised" else _draw_fractions
    return np.where(fit.fitted, draw(block, fit, n_draws, rng), np.nan)


def _draw_denoised(block: sparse.csr_array, fit: Fit, n_draws: int, rng: np.random.Generator) -> np.ndarray:
    missed = _missed_molecules(block, fit)
    rates = _draw_gamma(missed, n_draws, rng)
    if fit.spike_capture is not None:  # one error of capture is shared by all of a cell's genes
        variance = _variance_of_missed(fit)
        rates *= rng.gamma(1 / variance, variance, (n_draws, block.shape[0], 1))
    return missed.counts + rng.poisson(rates)


def _draw_fractions(block: sparse.csr_array, fit: Fit, n_draws: int, rng: np.random.Generator) -> np.ndarray:
    """Draw from a Dirichlet, in which the genes that were not asked for count as one."""
    fraction = _fraction(block, fit)
    rates = _draw_gamma(fraction, n_draws, rng)
    concentration = 1 / np.fmax.reduce(fraction.scale, axis=1, initial=_TINY)
    share_of_others = np.maximum(1 - np.nansum(fraction.mean, 1), 0)
    others = rng.gamma(concentration * share_of_others, 1 / concentration, (n_draws, block.shape[0]))
    return rates / (rates.sum(2) + others)[..., None]


def _draw_gamma(posterior: _Posterior, n_draws: int, rng: np.random.Generator) -> np.ndarray:
    size = (n_draws, *posterior.counts.shape)
    rates = rng.gamma(np.nan_to_num(posterior.shape), np.nan_to_num(posterior.scale), size)
    expressed = rng.random(size) < posterior.expressed
    return np.where(expressed, rates, 0)

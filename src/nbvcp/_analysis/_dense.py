"""The outputs that come from the fitted model, and the posteriors behind `denoised` and `fractions`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats

from .._math._distribution import CountDistribution
from .._models import Fit


class _Posterior(NamedTuple):
    """What the counts say of each entry, given that it is not a structural zero."""

    counts: np.ndarray
    expressed: np.ndarray | float  # the probability of that
    shape: np.ndarray  # r + u
    scale: np.ndarray  # of the missed molecules' negative binomial, or of the Gamma behind a fraction

    @property
    def mean(self) -> np.ndarray:
        return self.expressed * self.shape * self.scale


def _rates(fit: Fit) -> CountDistribution:
    rates = fit.rates()
    if fit.spike_capture is None or fit.params["variable_capture"]:
        return rates
    # This model expects the same counts of every cell, but the spike-ins have shown that their captures differ.
    return rates._replace(theta=rates.theta * (fit.spike_capture / fit.mean_capture)[:, None])


def _posterior(kind: str, block: sparse.csr_array, fit: Fit) -> _Posterior:
    counts = block.toarray()
    model = _rates(fit) if kind == "denoised" else fit.of_all_counts()
    of_rate = model.theta / (1 + model.theta)  # the scale of the Gamma posterior of a count's rate
    if kind == "denoised":
        missed_per_seen = 1 / fit.capture[:, None] - 1
        scale = of_rate * missed_per_seen
    else:
        scale = of_rate / fit.mass[:, None]
    return _Posterior(counts, model.expressed(counts), model.r + counts, scale)


def _denoised(block: sparse.csr_array, fit: Fit) -> np.ndarray:
    missed = _posterior("denoised", block, fit)
    return missed.counts + missed.mean


def _fractions(block: sparse.csr_array, fit: Fit) -> np.ndarray:
    return _posterior("fractions", block, fit).mean


def _residuals(block: sparse.csr_array, fit: Fit) -> np.ndarray:
    model = fit.of_all_counts()
    return (block.toarray() - model.mean) / np.sqrt(model.variance)


DENSE: dict[str, Callable[..., np.ndarray]] = {"denoised": _denoised, "fractions": _fractions, "residuals": _residuals}


def _variance_of_missed(fit: Fit) -> np.ndarray:
    """Return the squared coefficient of variation of 1 / ν - 1, where spike-ins measure ν, as a column."""
    # Near ν = 1 the ratio has no bound, though hardly a molecule is missed.
    missed = np.maximum(1 - fit.capture, fit.capture_sd)
    return (fit.capture_sd / (fit.capture * missed))[:, None] ** 2


def bounds(kind: str, block: sparse.csr_array, fit: Fit, level: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the central credible interval of `denoised` or `fractions`."""
    posterior = _posterior(kind, block, fit)
    if kind == "denoised" and fit.spike_capture is not None:
        # The Gamma with the mean and variance of the product of the rate and the uncertain factor.
        widening = 1 + _variance_of_missed(fit) * (1 + posterior.shape)
        posterior = posterior._replace(shape=posterior.shape / widening, scale=posterior.scale * widening)

    def quantile(share: float) -> np.ndarray:
        # A structural zero takes the lowest quantiles.
        within = np.maximum(1 - (1 - share) / np.maximum(posterior.expressed, 1e-300), 0)
        if kind == "denoised":
            return posterior.counts + np.maximum(
                stats.nbinom.ppf(within, posterior.shape, 1 / (1 + posterior.scale)), 0
            )
        return stats.beta.ppf(within, posterior.shape, np.maximum(1 / posterior.scale - posterior.shape, 1e-12))

    return quantile((1 - level) / 2), quantile((1 + level) / 2)


def draws(kind: str, block: sparse.csr_array, fit: Fit, n_draws: int, rng: np.random.Generator) -> np.ndarray:
    """Return draws × cells × genes of `denoised` or `fractions`."""
    posterior = _posterior(kind, block, fit)
    size = (n_draws, *block.shape)
    rates = rng.gamma(np.nan_to_num(posterior.shape), np.nan_to_num(posterior.scale), size)
    rates *= rng.random(size) < posterior.expressed
    if kind == "denoised":
        if fit.spike_capture is not None:  # one error of capture is shared by all of a cell's genes
            variance = _variance_of_missed(fit)
            rates *= rng.gamma(1 / variance, variance, (*size[:2], 1))
        values = posterior.counts + rng.poisson(rates)
    else:  # the genes that were not asked for enter the Dirichlet as one
        concentration = 1 / np.fmax.reduce(posterior.scale, axis=1, initial=1e-300)
        share = np.maximum(1 - np.nansum(posterior.mean, 1), 0)
        others = rng.gamma(concentration * share, 1 / concentration, size[:2])
        values = rates / (rates.sum(2) + others)[..., None]
    return np.where(fit.fitted, values, np.nan)

"""Each gene's dispersion between samples, moderated by the dispersions of genes that are about as abundant."""

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import softmax

# From a coefficient of variation of 1%, to a gene that only one sample in many has. Likelihoods are computed on the
# first grid and interpolated to the second, which is fine enough for hundreds of samples.
DISPERSIONS = np.geomspace(1e-4, 30, 14)
_FINE = np.geomspace(DISPERSIONS[0], DISPERSIONS[-1], 96)
_GENES_IN_A_BIN = 500  # that share a prior; one prior for all genes lets more false hits through
_ROUNDS = 15  # stopping early keeps the prior smooth; a converged one ranks genes worse


def moderated(
    log_likelihoods: np.ndarray, abundance: np.ndarray, within_samples: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each gene's dispersion, and the degrees of freedom that allow for its uncertainty.

    `log_likelihoods` are genes × `DISPERSIONS`. `within_samples` is a pseudobulk's relative variance without any.
    """
    bins = _bins(abundance)
    posterior = _posterior(log_likelihoods, bins)
    # A normal with the uncertain variance v is close to the t for which E[v] E[1 / v] = freedom / (freedom - 2).
    variance = _FINE + within_samples[:, None]
    mean_precision = (posterior / variance).sum(1)
    mean_variance = (posterior * variance).sum(1)
    inverse_freedom = np.maximum(1 - 1 / (mean_variance * mean_precision), 1e-9) / 2
    # As in limma, like genes share their degrees of freedom. A gene's own would scramble the order of the best hits.
    freedom = np.bincount(bins)[bins] / np.bincount(bins, inverse_freedom)[bins]
    return np.maximum(1 / mean_precision - within_samples, _FINE[0]), freedom


def _bins(abundance: np.ndarray) -> np.ndarray:
    n_bins = max(len(abundance) // _GENES_IN_A_BIN, 1)
    starts = np.quantile(abundance, np.linspace(0, 1, n_bins, endpoint=False))
    return np.searchsorted(starts, abundance, side="right")


def _posterior(log_likelihoods: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Return genes × `_FINE` probabilities, by empirical Bayes within each bin."""
    interpolated = CubicSpline(np.log(DISPERSIONS), log_likelihoods, axis=1)(np.log(_FINE))
    posterior = softmax(interpolated, axis=1)
    for number in np.unique(bins):
        genes = bins == number
        posterior[genes] *= _empirical_prior(posterior[genes])
    posterior /= posterior.sum(1, keepdims=True)
    return posterior


def _empirical_prior(likelihoods: np.ndarray) -> np.ndarray:
    """Fit a prior of any shape by expectation-maximisation: each round's is the mean of the last one's posteriors."""
    prior = np.full(len(_FINE), 1 / len(_FINE))
    for _ in range(_ROUNDS):
        evidence = likelihoods @ prior
        support = (1 / evidence) @ likelihoods
        prior = prior * support / len(likelihoods)
    return prior

"""Each gene's dispersion between samples, moderated by the dispersions of genes that are about as abundant."""

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import softmax

# From a coefficient of variation of 1%, to a gene that only one sample in many has. Likelihoods are computed on the
# first grid and interpolated to the second, which is fine enough for hundreds of samples.
DISPERSIONS, _FINE = (np.geomspace(1e-4, 30, size) for size in (14, 96))
_GENES_IN_A_BIN = 500
_ROUNDS = 15  # stopping early keeps the prior smooth
_OPEN_MIND = 0.002  # the prior's share that stays flat, for a gene that is unlike all the others


def moderated(likelihoods: np.ndarray, abundance: np.ndarray, sampling: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each gene's dispersion, and the degrees of freedom that allow for its uncertainty.

    `likelihoods` are logs, at the `DISPERSIONS`. `sampling` is the relative variance that a sum has even without any.
    """
    posterior = softmax(CubicSpline(np.log(DISPERSIONS), likelihoods, axis=1)(np.log(_FINE)), axis=1)
    bin_starts = np.quantile(abundance, np.linspace(0, 1, max(len(abundance) // _GENES_IN_A_BIN, 1), endpoint=False))
    bins = np.searchsorted(bin_starts, abundance, side="right")
    for number in np.unique(bins):
        posterior[bins == number] *= _empirical_prior(posterior[bins == number])
    posterior /= posterior.sum(1, keepdims=True)
    # A normal with this uncertain variance v is close to the t distribution with the same means of v and of 1 / v.
    variance = _FINE + sampling[:, None]
    precision = (posterior / variance).sum(1)
    mean = (posterior * variance).sum(1)
    heaviness = np.maximum(1 - 1 / (mean * precision), 1e-9) / 2  # 1 / the degrees of freedom
    # As in limma, like genes share their degrees of freedom. A gene's own would scramble the order of the best hits.
    freedom = np.bincount(bins)[bins] / np.bincount(bins, heaviness)[bins]
    return np.maximum(1 / precision - sampling, _FINE[0]), freedom


def _empirical_prior(likelihoods: np.ndarray) -> np.ndarray:
    """Fit a prior of any shape by expectation-maximisation."""
    prior = flat = np.full(len(_FINE), 1 / len(_FINE))
    for _ in range(_ROUNDS):
        prior = (1 - _OPEN_MIND) * prior * ((1 / (likelihoods @ prior)) @ likelihoods) / len(
            likelihoods
        ) + _OPEN_MIND * flat
    return prior

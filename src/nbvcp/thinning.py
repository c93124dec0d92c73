"""Closed forms for counts whose molecules are each kept with probability `capture`.

Before thinning, counts are negative binomial with mean `mu` and variance ``mu + dispersion * mu**2``;
a `dispersion` of 0 is Poisson. All arguments broadcast.
"""

import numpy as np
from numpy.typing import ArrayLike

__all__ = ["generating_function", "mean", "non_detection", "variance", "zero_probability"]


def mean(mu: ArrayLike, capture: ArrayLike) -> np.ndarray:
    """Return the mean after thinning, whatever the dispersion.

    Examples
    --------
    >>> import nbvcp as nv
    >>> nv.thinning.mean([10, 50], 0.1)
    array([1., 5.])
    """
    return _within(mu, "mu") * _within(capture, "capture", 1)


def variance(mu: ArrayLike, capture: ArrayLike, dispersion: ArrayLike = 0) -> np.ndarray:
    """Return the variance after thinning, which leaves the dispersion as it was.

    Examples
    --------
    >>> import nbvcp as nv
    >>> nv.thinning.variance(10, 0.2, dispersion=[0, 0.5])
    array([2., 4.])
    """
    thinned = mean(mu, capture)
    return thinned + _within(dispersion, "dispersion") * thinned**2


def generating_function(s: ArrayLike, mu: ArrayLike, capture: ArrayLike, dispersion: ArrayLike = 0) -> np.ndarray:
    """Return the expectation of ``s**count`` after thinning; it is infinite where the series diverges.

    Examples
    --------
    >>> import nbvcp as nv
    >>> nv.thinning.generating_function([0, 1], 10, 0.1, dispersion=1)
    array([0.5, 1. ])
    """
    rate = mean(mu, capture) * (1 - np.asarray(s, dtype=float))
    excess = rate * _within(dispersion, "dispersion")
    with np.errstate(divide="ignore", invalid="ignore"):
        damping = np.where(excess == 0, 1, np.log1p(np.maximum(excess, -1)) / excess)
    return np.exp(-rate * damping)


def zero_probability(mu: ArrayLike, capture: ArrayLike, dispersion: ArrayLike = 0) -> np.ndarray:
    """Return the probability of a zero after thinning.

    Examples
    --------
    >>> import nbvcp as nv
    >>> nv.thinning.zero_probability(10, 0.1, dispersion=[0, 1]).round(3)
    array([0.368, 0.5  ])
    """
    return generating_function(0, mu, capture, dispersion)


def non_detection(molecules: ArrayLike, capture: ArrayLike) -> np.ndarray:
    """Return the probability of missing every one of exactly this many molecules.

    Examples
    --------
    >>> import nbvcp as nv
    >>> nv.thinning.non_detection([1, 10], 0.1).round(3)
    array([0.9  , 0.349])
    """
    return (1 - _within(capture, "capture", 1)) ** _within(molecules, "molecules")


def _within(values: ArrayLike, name: str, most: float = np.inf) -> np.ndarray:
    values = np.asarray(values, dtype=float)
    if ((values < 0) | (values > most)).any():
        raise ValueError(f"`{name}` must be {'non-negative' if np.isinf(most) else f'between 0 and {most}'}.")
    return values

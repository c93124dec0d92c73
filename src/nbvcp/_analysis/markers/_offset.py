"""The change that most genes share between two sets of cells, which is one of composition and not of expression."""

import numpy as np

LEAST_GENES = 100  # fewer cannot show what most genes do
_WELL_MEASURED = 10  # the inverse of a log ratio's Poisson variance
_MOST_GENES = 2000  # more would add time, and no precision
_OWN_SPREAD = 0.15  # of a gene's log ratio; it keeps the few most abundant genes from deciding
_CUT_OFF = 6  # median absolute residuals, or four standard deviations; genes further out get no weight
_ROUNDS = 8


def common_change(first: np.ndarray, second: np.ndarray) -> float:
    """Return the log ratio of molecules that most genes have, by Tukey's biweight.

    Each gene's molecules are taken as split binomially between the sides. Unlike a median of log ratios, that stays
    unbiased where one side has few.
    """
    if not (first.any() and second.any()):
        return np.nan
    both, change = first + second, np.log(first.sum() / second.sum())
    share = 1 / (1 + np.exp(-change))
    ranked = np.sort(both[both > 0])[::-1]
    least = np.clip(_WELL_MEASURED / (share * (1 - share)), ranked[:_MOST_GENES][-1], ranked[:LEAST_GENES][-1])
    first, second, both = (values[both >= least] for values in (first, second, both))
    change = np.median(np.log((first + share) / (second + 1 - share)))
    for _ in range(_ROUNDS):
        share = 1 / (1 + np.exp(-change))
        variance = both * share * (1 - share)
        inflation = 1 + _OWN_SPREAD**2 * variance
        residual = np.abs(first - both * share) / np.sqrt(variance * inflation)
        weight = np.maximum(1 - (residual / (_CUT_OFF * np.median(residual) + 1e-9)) ** 2, 0) ** 2 / inflation
        change = np.log((weight @ first + share) / (weight @ second + 1 - share))
    return float(change)

"""The change that most genes share between two sets of cells, which is one of composition and not of expression."""

import numpy as np

LEAST_GENES = 100  # fewer cannot show what most genes do
_MOST_GENES = 2000  # more would add time, and no precision
_OWN_SPREAD = 0.15  # of a gene's log ratio; it keeps the few most abundant genes from deciding
_CUT_OFF = 6  # median absolute residuals, or four standard deviations; genes further out get no weight
_POISSON_MEDIAN = 0.67  # the median absolute residual from counting alone; where most genes are 0, less is seen
_LEAST_VARIANCE = 3  # so that a few molecules where hardly any was expected are no outlier
_ROUNDS = 8


def common_change(first: np.ndarray, second: np.ndarray) -> float:
    """Return the log ratio of molecules that most genes have, by Tukey's biweight.

    Each gene's molecules are taken as split binomially between the sides. Unlike a median of log ratios, that stays
    unbiased where one side has few.
    """
    if not (first.any() and second.any()):
        return np.nan
    both = first + second
    share = first.sum() / (first.sum() + second.sum())
    abundant = both >= np.sort(both[both > 0])[-_MOST_GENES:][0]
    first = first[abundant]
    second = second[abundant]
    both = both[abundant]
    # Half a molecule on the smaller side, and the other's due, keep zeros from saying much.
    added = np.array([share, 1 - share]) / (2 * min(share, 1 - share))
    change = np.median(np.log((first + added[0]) / (second + added[1])))
    for _ in range(_ROUNDS):
        share = 1 / (1 + np.exp(-change))
        variance = both * share * (1 - share) + _LEAST_VARIANCE
        inflation = 1 + _OWN_SPREAD**2 * variance
        residual = np.abs(first - both * share) / np.sqrt(variance)
        reach = _CUT_OFF * np.maximum(np.median(residual / np.sqrt(inflation)) * np.sqrt(inflation), _POISSON_MEDIAN)
        weight = np.maximum(1 - (residual / reach) ** 2, 0) ** 2 / inflation
        change = np.log((weight @ first + added[0]) / (weight @ second + added[1]))
    return float(change)

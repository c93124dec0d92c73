"""The change that most genes share between two sets of cells, which is one of composition and not of expression."""

import numpy as np

LEAST_GENES = 100  # fewer cannot show what most genes do
_MOST_GENES = 2000  # more add time, and find no more markers
_OWN_SPREAD = 0.15  # of a gene's log ratio; it keeps the few most abundant genes from deciding
# Median absolute residuals, or four standard deviations, beyond which a gene gets no weight. Without a limit, the
# markers of a cell type pull the offset towards their own change.
_CUT_OFF = 6
# Without either of the next two, the offset of a few shallow cells runs away, since most genes are 0 in them.
_POISSON_MEDIAN = 0.67  # the least that the median absolute residual is taken to be: that of counting alone
_LEAST_VARIANCE = 3  # so that a few molecules where hardly any was expected are no outlier
_ROUNDS = 8  # more change nothing


def most_abundant(molecules: np.ndarray, n_genes: int) -> np.ndarray:
    """Mark up to this many genes that have molecules, and any that are tied with the last."""
    fewest = np.sort(molecules[molecules > 0])[-n_genes:][0]
    return molecules >= fewest


def common_change(first: np.ndarray, second: np.ndarray) -> float:
    """Return the log ratio of molecules that most genes have, by Tukey's biweight. It is NaN if a side has none.

    Each gene's molecules are taken as split binomially between the sides. Unlike a median of log ratios, that stays
    unbiased where one side has few.
    """
    if not (first.any() and second.any()):
        return np.nan
    # Half a molecule on the smaller side, and the other's due, keep zeros from saying much.
    share = first.sum() / (first.sum() + second.sum())
    pseudocounts = np.array([share, 1 - share]) / (2 * min(share, 1 - share))

    def log_ratio(in_first: np.ndarray, in_second: np.ndarray) -> np.ndarray:
        return np.log((in_first + pseudocounts[0]) / (in_second + pseudocounts[1]))

    abundant = most_abundant(first + second, _MOST_GENES)
    first = first[abundant]
    second = second[abundant]
    both = first + second
    change = float(np.median(log_ratio(first, second)))
    for _ in range(_ROUNDS):
        weights = _biweights(first, both, change)
        change = float(log_ratio(weights @ first, weights @ second))
    return change


def _biweights(first: np.ndarray, both: np.ndarray, change: float) -> np.ndarray:
    """Weigh each gene by (1 - (residual / reach)²)², for how far its split is from the one that `change` predicts."""
    share = 1 / (1 + np.exp(-change))
    variance = both * share * (1 - share) + _LEAST_VARIANCE
    residual = np.abs(first - both * share) / np.sqrt(variance)
    overdispersion = 1 + _OWN_SPREAD**2 * variance
    typical_residual = np.median(residual / np.sqrt(overdispersion)) * np.sqrt(overdispersion)
    reach = _CUT_OFF * np.maximum(typical_residual, _POISSON_MEDIAN)
    return np.maximum(1 - (residual / reach) ** 2, 0) ** 2 / overdispersion

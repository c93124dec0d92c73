"""The genes that cells would show with fewer or more molecules, from how often each count occurs."""

import numpy as np
from scipy import sparse, stats

from .._counts import Counts, Summary, per_entry

LEAST_FACTOR, MOST_FACTOR = 0.01, 4  # the range that has been checked on real data
_ALWAYS_SEEN = 2000  # a count this large is detected at any of those factors
_EXACT_UP_TO = 2  # beyond this factor, the terms (1 - factor)^count grow with the count
_DAMPING_TRIALS = 6


def mean_genes(counts: Counts, genes: np.ndarray, group: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return groups × factors: the mean number of `genes` in a cell. Cells of group -1 are left out."""
    shape = group.max() + 2, _ALWAYS_SEEN + 1

    def tally(block: sparse.csr_array, group: np.ndarray) -> Summary:
        keys = per_entry(block, (group + 1) * shape[1]) + np.minimum(block.data, _ALWAYS_SEEN) * genes[block.indices]
        return Summary({}, {"occurrences": np.bincount(keys, minlength=shape[0] * shape[1])})

    occurrences = counts.reduce(tally, group).sums["occurrences"].reshape(shape)[1:, 1:]
    cells = np.maximum(np.bincount(group[group >= 0]), 1)[:, None]
    found = occurrences @ np.transpose([_detections(factor) for factor in factors]) / cells
    # In a group of a few cells, noise can take an extrapolation past what is possible.
    return np.clip(found, np.outer(occurrences.sum(1), factors > 1) / cells, genes.sum())


def _detections(factor: float) -> np.ndarray:
    """Return how many genes each count, from 1 up, stands for (Good and Toulmin; damped as by Orlitsky and others)."""
    count = np.arange(1, _ALWAYS_SEEN if factor <= _EXACT_UP_TO else _DAMPING_TRIALS + 1)
    missed = (1.0 - factor) ** count
    if factor > _EXACT_UP_TO:
        missed *= stats.binom.sf(count - 1, _DAMPING_TRIALS, 2 / (factor + 1))
    return 1 - np.pad(missed, (0, _ALWAYS_SEEN - len(count)))

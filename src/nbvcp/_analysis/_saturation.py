"""The genes that cells would show with fewer or more molecules, from how often each count occurs."""

import numpy as np
from scipy import sparse, stats

from .._counts import Counts, Summary, per_entry

# The range that has been checked on real data.
LEAST_FACTOR = 0.01
MOST_FACTOR = 4
_ALWAYS_SEEN = 2000  # a count this large is detected at any of those factors
_EXACT_UP_TO = 2  # beyond this factor, the terms (1 - factor)^count grow with the count
_DAMPING_TRIALS = 6  # the last count whose term is then kept: more add noise, and fewer add bias


def mean_genes(counts: Counts, genes: np.ndarray, group: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return groups × factors: the mean number of `genes` in a cell. Cells of group -1 are left out."""
    occurrences = _occurrences(counts, genes, group)
    n_cells = np.maximum(np.bincount(group[group >= 0]), 1)[:, None]
    detections = np.transpose([_detections(factor) for factor in factors])
    expected = occurrences @ detections / n_cells
    # In a group of a few cells, noise can take an extrapolation past what is possible.
    observed = occurrences.sum(1, keepdims=True) / n_cells
    fewest = np.where(factors > 1, observed, 0)
    return np.clip(expected, fewest, genes.sum())


def _occurrences(counts: Counts, genes: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Return groups × counts: how often each count, from 1 up, occurs among `genes`."""
    # The first row takes the cells that are left out, and the first column the genes.
    n_rows = group.max() + 2
    n_columns = _ALWAYS_SEEN + 1

    def tally(block: sparse.csr_array, group: np.ndarray) -> Summary:
        row_start = per_entry(block, (group + 1) * n_columns)
        column = np.where(genes[block.indices], np.minimum(block.data, _ALWAYS_SEEN), 0)
        return Summary({}, {"occurrences": np.bincount(row_start + column, minlength=n_rows * n_columns)})

    table = counts.reduce(tally, group).sums["occurrences"].reshape(n_rows, n_columns)
    return table[1:, 1:]


def _detections(factor: float) -> np.ndarray:
    """Return how many genes each count u, from 1 up, stands for: 1 - (1 - factor)^u, after Good and Toulmin."""
    if factor <= _EXACT_UP_TO:
        count = np.arange(1, _ALWAYS_SEEN)
        missed = (1.0 - factor) ** count
    else:  # the series is cut off at a binomial length, as by Orlitsky, Suresh and Wu
        count = np.arange(1, _DAMPING_TRIALS + 1)
        damping = stats.binom.sf(count - 1, _DAMPING_TRIALS, 2 / (factor + 1))
        missed = (1.0 - factor) ** count * damping
    return 1 - np.pad(missed, (0, _ALWAYS_SEEN - len(count)))

"""Telling normalised values from estimated counts, from a few cells."""

from itertools import pairwise

import numpy as np
from scipy import sparse

_ROUNDING = 1e-3  # relative; far above that of float32, and far below any real difference
_LEAST_ONES = 0.05  # of a cell's values. Counts of 1 stay equal when normalised, but not when corrected
_LEAST_SHRINKING = 0.99  # each step between log counts is under this share of the one before it
_LOWEST_LEVELS = 3  # counts of 1, 2 and 3, which most cells have
_LARGEST_LOG = 30  # more than the log of any count


def looks_normalised(cells: sparse.csr_array) -> bool:
    """Tell whether the values have been brought to one total, or are logs."""
    rows = [cells.data[start:stop].astype(float) for start, stop in pairwise(cells.indptr) if stop > start]
    if not rows or np.array_equal(cells.data, np.round(cells.data)):
        return False
    return _have_one_total(rows) or _are_logs(rows)


def _have_one_total(rows: list[np.ndarray]) -> bool:
    if len({len(row) for row in rows}) == 1:  # cells that are this alike may have one total by nature
        return False
    if _all_equal([row.sum() for row in rows]):
        return True
    could_be_logs = max(row.max() for row in rows) < _LARGEST_LOG
    return could_be_logs and _all_equal([np.expm1(row).sum() for row in rows])


def _all_equal(totals: list[float]) -> bool:
    return bool(np.ptp(totals) < _ROUNDING * np.mean(totals))


def _are_logs(rows: list[np.ndarray]) -> bool:
    """Let the cells vote that have at least two different values."""
    votes = [_is_log_of_counts(row) for row in rows if row.min() != row.max()]
    return votes.count(True) > len(votes) / 2


def _is_log_of_counts(row: np.ndarray) -> bool:
    """Look for a lowest value that many of a cell's genes share, and ever shorter steps from zero."""
    levels, repeats = np.unique(row, return_counts=True)
    steps = np.diff(levels[:_LOWEST_LEVELS], prepend=0)
    shrinking = (steps[1:] < _LEAST_SHRINKING * steps[:-1]).all()
    lowest_is_shared = repeats[0] > max(_LEAST_ONES * len(row), 1)
    lowest_is_fraction = levels[0] % 1 != 0
    return bool(shrinking and lowest_is_shared and lowest_is_fraction)


def is_scaled(cells: sparse.csr_array, original: sparse.csr_array) -> bool:
    """Tell whether each gene is a multiple of the original's, up to a ceiling, as `sc.pp.scale` leaves it uncentred."""
    if not np.array_equal(cells.indptr, original.indptr) or not np.array_equal(cells.indices, original.indices):
        return False
    unclipped = cells.data < cells.data.max(initial=0)
    genes = cells.indices[unclipped]
    multiples = (cells.data / original.data)[unclipped]
    of_gene = np.zeros(cells.shape[1])
    of_gene[genes] = multiples  # any one of each gene's
    return np.allclose(multiples, of_gene[genes], rtol=_ROUNDING, atol=0)

"""Statistics by group of cells, from a further pass."""

import numba
import numpy as np
from scipy import sparse

from ._blocks import COARSE, Summary
from ._statistics import Histogram, Statistics


def sums_by(
    statistics: Statistics, group: np.ndarray, row: np.ndarray | None = None, n_rows: int = 1
) -> tuple[Histogram, sparse.csr_array]:
    """Return a histogram for each group, and the genes' molecules in each `row`. Cells numbered -1 are left out."""
    pairs, n_groups = PairIndex(statistics.histogram, len(statistics.mask)), int(group.max()) + 1

    def members(numbers: np.ndarray, n: int) -> sparse.csr_array:
        cells = np.flatnonzero(numbers >= 0).astype(np.int32)
        return sparse.csr_array((np.ones(len(cells)), (numbers[cells].astype(np.int32), cells)), (n, len(numbers)))

    def tally(block: sparse.csr_array, group: np.ndarray, row: np.ndarray) -> Summary:
        sums = {"cells": members(group, n_groups) @ pairs.indicators(block), "molecules": members(row, n_rows) @ block}
        return Summary({}, sums)

    sums = statistics.reduce(tally, group, np.full_like(group, -1) if row is None else row, enlarge=COARSE).sums
    return pairs.histogram(sums["cells"]), sums["molecules"]


class PairIndex:
    """Numbers the (gene, count) pairs of a histogram, so that a sum over a cell's counts is a sparse product."""

    def __init__(self, histogram: Histogram, n_genes: int) -> None:
        self.gene, self.value = histogram.gene, histogram.value
        self._first = np.searchsorted(self.gene, np.arange(n_genes + 1))

    def indicators(self, block: sparse.csr_array) -> sparse.csr_array:
        """Return the cells × pairs matrix of ones. Every pair of the block must be in the histogram."""
        pairs = np.empty(block.nnz, dtype=np.int32)
        _find_pairs(block.data, block.indices, self._first, self.value, pairs)
        return sparse.csr_array((np.ones(block.nnz), pairs, block.indptr), shape=(block.shape[0], len(self.gene)))

    def histogram(self, cells: sparse.csr_array) -> Histogram:
        """Unpack a groups × pairs matrix of cell numbers."""
        entries = cells.sorted_indices().tocoo()
        return Histogram(entries.row, self.gene[entries.col], self.value[entries.col], entries.data)


@numba.njit(nogil=True, cache=True)
def _find_pairs(data: np.ndarray, genes: np.ndarray, first: np.ndarray, values: np.ndarray, pairs: np.ndarray) -> None:
    for entry in range(len(data)):
        gene, count = genes[entry], data[entry]
        # A gene's values ascend from 1 with few gaps, so this is nearly always the place.
        pair = min(first[gene] + count, first[gene + 1]) - 1
        while values[pair] > count:
            pair -= 1
        pairs[entry] = pair

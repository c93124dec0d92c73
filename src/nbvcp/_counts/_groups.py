"""Statistics by group of cells, from a further pass."""

import numba
import numpy as np
from scipy import sparse

from .._math._clusters import membership
from ._interface import COARSE, Summary
from ._statistics import Histogram, Statistics


def sums_by(
    statistics: Statistics, group: np.ndarray, row: np.ndarray | None = None, n_rows: int = 1
) -> tuple[Histogram, sparse.csr_array]:
    """Return a histogram for each group, and the genes' molecules in each `row`. Cells numbered -1 are left out."""
    pairs = PairIndex(statistics.histogram, len(statistics.mask))
    n_groups = int(group.max()) + 1
    if row is None:
        row = np.full_like(group, -1)

    def tally(block: sparse.csr_array, group: np.ndarray, row: np.ndarray) -> Summary:
        cells = membership(group, n_groups=n_groups) @ pairs.indicators(block)
        molecules = membership(row, n_groups=n_rows) @ block
        return Summary({}, {"cells": cells, "molecules": molecules})

    sums = statistics.reduce(tally, group, row, enlarge=COARSE).sums
    return pairs.histogram(sums["cells"]), sums["molecules"]


class PairIndex:
    """Numbers the (gene, count) pairs of a histogram, so that a sum over a cell's counts is a sparse product."""

    def __init__(self, histogram: Histogram, n_genes: int) -> None:
        self.gene = histogram.gene
        self.value = histogram.value
        self._first = np.searchsorted(self.gene, np.arange(n_genes + 1))  # the number of each gene's first pair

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
        gene = genes[entry]
        count = data[entry]
        # A gene's values ascend from 1 with few gaps, so this is nearly always the place.
        pair = min(first[gene] + count, first[gene + 1]) - 1
        while values[pair] > count:
            pair -= 1
        pairs[entry] = pair

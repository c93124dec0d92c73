"""The sufficient statistics: each cell's total and each gene's histogram of counts."""

from functools import partial
from typing import NamedTuple

import numba
import numpy as np
from scipy import sparse

from ._counts import Counts, Summary

# Counts below this are tallied in a dense table; the few above it are kept sparse.
_TABLE_ROWS = 16


class Histogram(NamedTuple):
    """`cells[i]` cells of `group[i]` have count `value[i] > 0` for `gene[i]`, ordered by group, gene and value."""

    group: np.ndarray
    gene: np.ndarray
    value: np.ndarray
    cells: np.ndarray

    def of_genes(self, mask: np.ndarray) -> "Histogram":
        """Keep the genes in `mask`, numbered anew."""
        kept = mask[self.gene]
        gene = (np.cumsum(mask) - 1)[self.gene[kept]]
        return Histogram(self.group[kept], gene, self.value[kept], self.cells[kept])

    def gene_sums(self, n_genes: int, power: int = 1) -> np.ndarray:
        """Sum each gene's non-zero counts, raised to `power`."""
        return np.bincount(self.gene, self.cells * self.value.astype(float) ** power, n_genes)


class Statistics(NamedTuple):
    """The result of one pass."""

    totals: np.ndarray  # over the masked genes
    spike_totals: np.ndarray
    histogram: Histogram  # of all genes, in one group


def cell_totals(counts: Counts, mask: np.ndarray) -> np.ndarray:
    """Sum each cell's counts over the genes in `mask`."""
    return counts.reduce(lambda block: Summary({"totals": block_totals(block, mask)}, {})).cells["totals"]


def block_totals(block: sparse.csr_array, mask: np.ndarray) -> np.ndarray:
    """Sum each row of a block over the genes in `mask`."""
    totals = np.zeros(block.shape[0], dtype=np.int64)
    if mask.any():
        _add_rows(block.data if mask.all() else block.data * mask[block.indices], block.indptr, totals)
    return totals


def scan(counts: Counts, mask: np.ndarray, spikes: np.ndarray | None = None) -> Statistics:
    """Collect the statistics, reading the counts once."""
    cells, sums = counts.reduce(
        partial(_scan_block, mask=mask, spikes=np.zeros_like(mask) if spikes is None else spikes)
    )
    small = sparse.csr_array(sums["small"].T)
    small.resize(sums["large"].shape)
    pairs = small + sums["large"]
    pairs.sort_indices()
    pairs = pairs.tocoo()
    histogram = Histogram(np.zeros_like(pairs.row), pairs.row, pairs.col, pairs.data.astype(float))
    return Statistics(cells["totals"], cells["spike_totals"], histogram)


def _scan_block(block: sparse.csr_array, mask: np.ndarray, spikes: np.ndarray) -> Summary:
    n_genes = block.shape[1]
    small = np.zeros((_TABLE_ROWS, n_genes), dtype=np.int32)
    keys = np.empty(block.nnz, dtype=np.int64)
    keys, cells = np.unique(keys[: _tally(block.data, block.indices, small, keys)], return_counts=True)
    large = sparse.csr_array(
        (cells, ((keys >> 32).astype(np.int32), keys.astype(np.int32))), shape=(n_genes, 2**31 - 1)
    )
    totals = {"totals": block_totals(block, mask), "spike_totals": block_totals(block, spikes)}
    return Summary(totals, {"small": small, "large": large})


@numba.njit(nogil=True, cache=True)
def _add_rows(data: np.ndarray, indptr: np.ndarray, totals: np.ndarray) -> None:
    for row in range(len(totals)):
        total = 0
        for entry in range(np.uint32(indptr[row]), np.uint32(indptr[row + 1])):  # unsigned, so that it vectorises
            total += data[entry]
        totals[row] = total


@numba.njit(nogil=True, cache=True)
def _tally(data: np.ndarray, genes: np.ndarray, small: np.ndarray, large_keys: np.ndarray) -> int:
    n_large, cells, n_genes = 0, small.ravel(), np.uint32(small.shape[1])
    for entry in range(len(data)):
        count, gene = np.uint32(data[entry]), np.uint32(genes[entry])
        if count < _TABLE_ROWS:
            cells[count * n_genes + gene] += 1
        else:
            large_keys[n_large] = (np.int64(gene) << 32) + count
            n_large += 1
    return n_large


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

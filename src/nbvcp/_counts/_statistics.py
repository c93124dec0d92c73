"""The sufficient statistics: each cell's total and each gene's histogram of counts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numba
import numpy as np
from scipy import sparse

from ._blocks import Counts, Summary
from ._checks import MAX_COUNT

# Counts below this are tallied in a dense table; the few above it are kept sparse.
_TABLE_ROWS = 32
_ENLARGE = 3  # blocks that tally; every fit makes this pass, so they stay small enough to stream in little memory
_BAND_WIDTH = 0.15  # in log depth; taking a band's cells as equally deep adds under 0.002 to a dispersion
_SAMPLED_CELLS = 300  # enough to tell what is true of most cells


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
    """A matrix, and what one pass has found in it."""

    counts: Counts
    mask: np.ndarray  # the genes that count
    totals: np.ndarray  # over those
    histogram: Histogram  # of all genes, in one group; empty unless it was asked for
    by_band: dict[int, np.ndarray]  # each gene's molecules in each `depth_band`; likewise
    spot: np.ndarray  # cells × 2: the column and the count of one of each cell's non-zeros
    looked_up: np.ndarray  # each cell's count in the column that was asked for
    sample: sparse.csr_array  # a few evenly spaced cells
    remainder: np.ndarray | None = None  # a last column that the matrix itself lacks

    def reduce(self, summarise: Callable[..., Summary], *per_cell: Any, enlarge: int = 1) -> Summary:
        """Make another pass, over the columns that the histogram describes."""
        if self.remainder is None:
            return self.counts.reduce(summarise, *per_cell, enlarge=enlarge)

        def widened(block: sparse.csr_array, remainder: np.ndarray, *rows: Any) -> Summary:
            return summarise(sparse.hstack([block, sparse.csr_array(remainder[:, None])], format="csr"), *rows)

        return self.counts.reduce(widened, self.remainder, *per_cell, enlarge=enlarge)

    def with_remainder(self, totals: np.ndarray) -> "Statistics":
        """Add one last gene that brings the cells up to `totals`, standing for all the genes that were dropped."""
        rest = np.minimum(totals - self.totals, MAX_COUNT).astype(np.int32)
        if not rest.any():
            return self
        value, cells = np.unique(rest[rest > 0], return_counts=True)
        added = np.zeros_like(value), np.full_like(value, len(self.mask)), value, cells
        histogram, mask = Histogram(*map(np.append, self.histogram, added)), np.append(self.mask, True)
        return self._replace(mask=mask, totals=self.totals + rest, histogram=histogram, remainder=rest)


def depth_band(totals: np.ndarray) -> np.ndarray:
    """Return the number of each total's narrow band."""
    return (np.log(totals) / _BAND_WIDTH).astype(np.int64)


def scan(counts: Counts, mask: np.ndarray, *, histogram: bool = False, look_up: Any = -1) -> Statistics:
    """Collect the statistics, reading the counts once. `look_up` names a column for each cell, or is -1."""
    n_cells, n_genes = counts.shape
    sampled = np.zeros(n_cells, dtype=bool)
    sampled[:: -(-n_cells // _SAMPLED_CELLS)] = True
    work = partial(_scan_block, mask=mask, histogram=histogram)
    look_up = np.full(n_cells, look_up, dtype=np.int32)
    cells, sums = counts.reduce(work, look_up, sampled, enlarge=_ENLARGE if histogram else 1)
    pairs = sparse.coo_array((n_genes, 1))
    if histogram:
        small = sparse.csr_array(sums.pop("small").T)
        small.resize(sums["large"].shape)
        pairs = (small + sums.pop("large")).sorted_indices().tocoo()
    found = Histogram(np.zeros_like(pairs.row), pairs.row, pairs.col, pairs.data.astype(float))
    sample = sparse.vstack(cells["sample"], format="csr")
    return Statistics(
        counts,
        mask,
        cells["totals"],
        found,
        {int(band): sums[band] for band in sums},
        cells["spot"],
        cells["looked_up"],
        sample,
    )


def _scan_block(
    block: sparse.csr_array, look_up: np.ndarray, sampled: np.ndarray, *, mask: np.ndarray, histogram: bool
) -> Summary:
    n_cells, n_genes = block.shape
    totals, spot, found = np.zeros(n_cells, np.int64), np.zeros((n_cells, 2), np.int32), np.zeros(n_cells, np.int32)
    counted = block.data if mask.all() else block.data * mask[block.indices]
    _read_rows(counted, block.indices, block.indptr, look_up, totals, spot, found)
    sample = np.array([block[sampled]] if sampled.any() else [], dtype=object)
    cells = {"totals": totals, "spot": spot, "looked_up": found, "sample": sample}
    if not histogram:
        return Summary(cells, {})
    small, keys = np.zeros((_TABLE_ROWS, n_genes), dtype=np.int32), np.empty(block.nnz, dtype=np.int64)
    bands, band = np.unique(depth_band(np.maximum(totals, 1)), return_inverse=True)
    molecules = (totals if mask.all() else block.data).sum(dtype=np.int64)
    by_band = np.zeros((len(bands), n_genes), dtype=np.int32 if molecules < 2**31 else np.int64)
    order = np.argsort(band)  # one band's sums at a time stay in the cache
    n_large = _tally(block.data, block.indices, block.indptr, order, band, small, keys, by_band)
    keys, repeats = np.unique(keys[:n_large], return_counts=True)
    gene_and_count = (keys >> 32).astype(np.int32), keys.astype(np.int32)
    large = sparse.csr_array((repeats, gene_and_count), shape=(n_genes, 2**31 - 1))
    return Summary(cells, {"small": small, "large": large} | dict(zip(map(str, bands), by_band, strict=True)))


@numba.njit(nogil=True, cache=True)
def _read_rows(data: Any, genes: Any, indptr: Any, look_up: Any, totals: Any, spot: Any, found: Any) -> None:
    for row in range(len(totals)):
        first, last, total = np.uint32(indptr[row]), np.uint32(indptr[row + 1]), 0  # unsigned, so that it vectorises
        for entry in range(first, last):
            total += data[entry]
        totals[row] = total
        if total:
            chosen = indptr[row] + total * 2_654_435_761 % (
                indptr[row + 1] - indptr[row]
            )  # Knuth's multiplicative hash
            spot[row, 0], spot[row, 1] = genes[chosen], data[chosen]
        if total and look_up[row] >= 0:
            low, high = indptr[row], indptr[row + 1] - 1
            while low < high:  # bisection, since `np.searchsorted` is slow to compile
                middle = (low + high) // 2
                low, high = (middle + 1, high) if genes[middle] < look_up[row] else (low, middle)
            found[row] = data[low] if genes[low] == look_up[row] else 0


@numba.njit(nogil=True, cache=True)
def _tally(data: Any, genes: Any, indptr: Any, order: Any, band: Any, small: Any, large_keys: Any, by_band: Any) -> int:
    n_large, cells, n_genes = 0, small.ravel(), np.uint32(small.shape[1])
    for row in order:
        molecules = by_band[band[row]]
        for entry in range(np.uint32(indptr[row]), np.uint32(indptr[row + 1])):
            count, gene = np.uint32(data[entry]), np.uint32(genes[entry])
            molecules[gene] += count
            if count < _TABLE_ROWS:
                cells[count * n_genes + gene] += 1
            else:
                large_keys[n_large] = (np.int64(gene) << 32) + count
                n_large += 1
    return n_large

"""The first pass, which checks the counts and collects their `Statistics`."""

import math
from functools import partial
from typing import NamedTuple

import numba
import numpy as np
from scipy import sparse

from ._interface import Counts, Summary
from ._statistics import Histogram, Statistics, depth_band

_TABLE_ROWS = 32  # counts below this, which are nearly all, are tallied in a dense table; the others are kept sparse
_ENLARGE = 3  # blocks that tally; every fit makes this pass, so they stay small enough to stream in little memory
_SUBSAMPLE = 300  # cells; enough to tell what is true of most
_KNUTHS_MULTIPLIER = 2_654_435_761  # hashes a total to one of the cell's non-zeros
_COUNT_BITS = 32  # a large count's key has the gene above these bits, and the count within them


class _CellColumns(NamedTuple):
    """What the pass finds out about each cell. `Statistics` describes them."""

    totals: np.ndarray
    spot_column: np.ndarray
    spot_count: np.ndarray
    looked_up: np.ndarray


class _Tallies(NamedTuple):
    """What the pass finds out about the genes in one block."""

    small: np.ndarray  # counts × genes: how many cells have each
    large_keys: np.ndarray  # one for each entry beyond that table
    by_band: np.ndarray  # bands × genes: molecules


def scan(counts: Counts, mask: np.ndarray, *, histogram: bool = False, look_up: np.ndarray | int = -1) -> Statistics:
    """Collect the statistics, reading the counts once. `look_up` names a column for each cell, or is -1."""
    n_cells, n_genes = counts.shape
    in_subsample = np.zeros(n_cells, dtype=bool)
    in_subsample[:: math.ceil(n_cells / _SUBSAMPLE)] = True
    work = partial(_scan_block, mask=mask, histogram=histogram)
    look_up = np.full(n_cells, look_up, dtype=np.int32)
    cells, sums = counts.reduce(work, look_up, in_subsample, enlarge=_ENLARGE if histogram else 1)

    pairs = _joined(sums.pop("small"), sums.pop("large")) if histogram else sparse.coo_array((n_genes, 1))
    return Statistics(
        counts=counts,
        mask=mask,
        totals=cells["totals"],
        histogram=Histogram(np.zeros_like(pairs.row), pairs.row, pairs.col, pairs.data.astype(float)),
        by_band={int(band): molecules for band, molecules in sums.items()},  # all the sums that are left
        spot_column=cells["spot_column"],
        spot_count=cells["spot_count"],
        looked_up=cells["looked_up"],
        subsample=sparse.vstack(cells["subsample"], format="csr"),
    )


def _joined(small: np.ndarray, large: sparse.csr_array) -> sparse.coo_array:
    """Return how many cells have each count of each gene: genes × counts, in order."""
    widened = sparse.csr_array(small.T)
    widened.resize(large.shape)
    return (widened + large).sorted_indices().tocoo()


def _scan_block(
    block: sparse.csr_array, look_up: np.ndarray, in_subsample: np.ndarray, *, mask: np.ndarray, histogram: bool
) -> Summary:
    n_cells = block.shape[0]
    columns = _CellColumns(
        totals=np.zeros(n_cells, np.int64),
        spot_column=np.zeros(n_cells, np.int32),
        spot_count=np.zeros(n_cells, np.int32),
        looked_up=np.zeros(n_cells, np.int32),
    )
    counted = block.data if mask.all() else block.data * mask[block.indices]
    _read_rows(counted, block.indices, block.indptr, look_up, columns)
    # In an array of objects, the blocks' rows of the subsample are concatenated like any other result.
    subsample = np.array([block[in_subsample]] if in_subsample.any() else [], dtype=object)
    cells = columns._asdict() | {"subsample": subsample}
    return Summary(cells, _tally_block(block, columns.totals, mask) if histogram else {})


def _tally_block(
    block: sparse.csr_array, totals: np.ndarray, mask: np.ndarray
) -> dict[str, np.ndarray | sparse.csr_array]:
    """Return the tallies of small and of large counts, and under each band's number its genes' molecules."""
    n_genes = block.shape[1]
    bands, band = np.unique(depth_band(np.maximum(totals, 1)), return_inverse=True)
    n_molecules = (totals if mask.all() else block.data).sum(dtype=np.int64)
    tallies = _Tallies(
        small=np.zeros((_TABLE_ROWS, n_genes), dtype=np.int32),
        large_keys=np.empty(block.nnz, dtype=np.int64),
        by_band=np.zeros((len(bands), n_genes), dtype=np.int32 if n_molecules < 2**31 else np.int64),
    )
    order = np.argsort(band)  # one band's sums at a time stay in the cache
    n_large = _tally(block.data, block.indices, block.indptr, order, band, tallies)

    keys, repeats = np.unique(tallies.large_keys[:n_large], return_counts=True)
    gene = (keys >> _COUNT_BITS).astype(np.int32)
    count = keys.astype(np.int32)  # which drops the gene's bits
    large = sparse.csr_array((repeats, (gene, count)), shape=(n_genes, np.iinfo(np.int32).max))
    by_band = {str(number): molecules for number, molecules in zip(bands, tallies.by_band, strict=True)}
    return {"small": tallies.small, "large": large} | by_band


@numba.njit(nogil=True, cache=True)
def _read_rows(
    data: np.ndarray, genes: np.ndarray, indptr: np.ndarray, look_up: np.ndarray, columns: _CellColumns
) -> None:
    """Fill in the `columns`."""
    for row in range(len(look_up)):
        first = indptr[row]
        last = indptr[row + 1]
        total = 0
        for entry in range(np.uint32(first), np.uint32(last)):  # unsigned, so that it vectorises
            total += data[entry]
        columns.totals[row] = total
        if total == 0:
            continue

        spot = first + total * _KNUTHS_MULTIPLIER % (last - first)
        columns.spot_column[row] = genes[spot]
        columns.spot_count[row] = data[spot]
        if look_up[row] >= 0:
            place = _bisect(genes, first, last - 1, look_up[row])
            if genes[place] == look_up[row]:
                columns.looked_up[row] = data[place]


@numba.njit(inline="always")
def _bisect(ascending: np.ndarray, low: int, high: int, value: int) -> int:
    """Return where `value` is, if it is between `low` and `high` inclusive. `np.searchsorted` is slow to compile."""
    while low < high:
        middle = (low + high) // 2
        if ascending[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


@numba.njit(nogil=True, cache=True)
def _tally(
    data: np.ndarray, genes: np.ndarray, indptr: np.ndarray, order: np.ndarray, band: np.ndarray, tallies: _Tallies
) -> int:
    """Fill in the `tallies`, and return the number of large counts. Unsigned indices spare Numba's test of the sign."""
    small = tallies.small.ravel()
    large_keys = tallies.large_keys
    n_genes = np.uint32(tallies.small.shape[1])
    n_large = 0
    for row in order:
        molecules = tallies.by_band[band[row]]
        for entry in range(np.uint32(indptr[row]), np.uint32(indptr[row + 1])):
            count = np.uint32(data[entry])
            gene = np.uint32(genes[entry])
            molecules[gene] += count
            if count < _TABLE_ROWS:
                small[count * n_genes + gene] += 1
            else:
                large_keys[n_large] = (np.int64(gene) << _COUNT_BITS) + count
                n_large += 1
    return n_large

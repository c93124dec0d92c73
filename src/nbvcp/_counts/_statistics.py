"""The sufficient statistics: each cell's total and each gene's histogram of counts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ._checks import MAX_COUNT
from ._interface import Counts, PerCell, Summary

_BAND_WIDTH = 0.15  # in log depth; taking a band's cells as equally deep adds under 0.002 to a dispersion


class Histogram(NamedTuple):
    """`cells[i]` cells of `group[i]` have count `value[i] > 0` for `gene[i]`, ordered by group, gene and value."""

    group: np.ndarray
    gene: np.ndarray
    value: np.ndarray
    cells: np.ndarray

    def where(self, kept: np.ndarray) -> Histogram:
        """Keep these entries."""
        return Histogram(self.group[kept], self.gene[kept], self.value[kept], self.cells[kept])

    def of_genes(self, mask: np.ndarray) -> Histogram:
        """Keep the genes in `mask`, numbered anew."""
        kept = self.where(mask[self.gene])
        new_number = np.cumsum(mask) - 1
        return kept._replace(gene=new_number[kept.gene])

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
    spot_column: np.ndarray  # of one of each cell's non-zeros, for a later spot check
    spot_count: np.ndarray  # the count there
    looked_up: np.ndarray  # each cell's count in the column that was asked for
    subsample: sparse.csr_array  # a few evenly spaced cells
    remainder: np.ndarray | None = None  # a last column that the matrix itself lacks

    @property
    def seen(self) -> np.ndarray:
        """The genes that count and have a molecule."""
        return self.mask & (self.histogram.gene_sums(len(self.mask)) > 0)

    def reduce(self, summarise: Callable[..., Summary], *per_cell: PerCell, enlarge: int = 1) -> Summary:
        """Make another pass, over the columns that the histogram describes."""
        if self.remainder is None:
            return self.counts.reduce(summarise, *per_cell, enlarge=enlarge)

        def widened(block: sparse.csr_array, remainder: np.ndarray, *rows: PerCell) -> Summary:
            last_column = sparse.csr_array(remainder[:, None])
            return summarise(sparse.hstack([block, last_column], format="csr"), *rows)

        return self.counts.reduce(widened, self.remainder, *per_cell, enlarge=enlarge)

    def with_remainder(self, totals: np.ndarray) -> Statistics:
        """Add one last gene that brings the cells up to `totals`, standing for all the genes that were dropped."""
        remainder = np.minimum(totals - self.totals, MAX_COUNT).astype(np.int32)
        if not remainder.any():
            return self
        value, cells = np.unique(remainder[remainder > 0], return_counts=True)
        histogram = Histogram(
            group=np.append(self.histogram.group, np.zeros_like(value)),
            gene=np.append(self.histogram.gene, np.full_like(value, len(self.mask))),
            value=np.append(self.histogram.value, value),
            cells=np.append(self.histogram.cells, cells),
        )
        mask = np.append(self.mask, True)
        return self._replace(mask=mask, totals=self.totals + remainder, histogram=histogram, remainder=remainder)


def depth_band(totals: np.ndarray) -> np.ndarray:
    """Return the number of each total's narrow band."""
    return (np.log(totals) / _BAND_WIDTH).astype(np.int64)

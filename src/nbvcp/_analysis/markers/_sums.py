"""The marker tests' one pass: sums over the cells of each unit, which is a group or its part of a sample."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numba
import numpy as np
from scipy import sparse

from ..._counts import COARSE, Counts, Summary

# The chance 1 - (1 - q)^u of seeing a gene at q times a cell's depth is unbiased and bounded up to this q.
MOST_EXTRAPOLATION = 2
# Only a count above the first figure, with more than the second's share of a gene's sum of squares, can be an outlier.
LARGEST_ORDINARY = 3
OUTLIER_SHARE = 0.2
_PER_GENE = 4  # the number of sums


class Sums(NamedTuple):
    """Sums over cells of the count u and the total x. The first four have a last axis of genes."""

    u: np.ndarray
    uu: np.ndarray
    ux: np.ndarray
    detected: np.ndarray  # the cells that would show the gene at the equal depth
    x: np.ndarray  # the others end in an axis of length 1
    xx: np.ndarray
    cells: np.ndarray
    deep_cells: np.ndarray  # those that can be taken to the equal depth

    @property
    def squares(self) -> np.ndarray:
        """Σ (u - share · x)², around the share that these cells have."""
        share = self.u / np.maximum(self.x, 1)
        return np.maximum(self.uu - 2 * share * self.ux + share**2 * self.xx, 0)

    def dispersion(self, shot: float = 1) -> np.ndarray:
        """Estimate φ by moments within each row of cells, where sampling gives a count `shot` times its mean."""
        several = self.cells[:, 0] > 1
        excess = self.squares - shot * self.u
        squared_means = self.u**2 * self.xx / self.x**2
        return np.maximum(excess[several].sum(0), 0) / np.maximum(squared_means[several].sum(0), 1e-9)

    def reads_per_molecule(self) -> float:
        """Estimate that `shot` from the rarer half of the genes, whose variance is nearly all from sampling."""
        molecules = self.u.sum(0)
        detected = self.detected.sum(0)
        if not molecules.any():
            return 1.0
        rare = (molecules > 0) & (detected <= np.median(detected[molecules > 0]))
        ratio = self.squares.sum(0)[rare] / molecules[rare]
        return max(1.0, float(np.quantile(ratio, 0.5, weights=molecules[rare], method="inverted_cdf")))

    def of_genes(self, genes: np.ndarray) -> "Sums":
        return Sums(*(values[..., genes] for values in self[:_PER_GENE]), *self[_PER_GENE:])

    def map(self, function: Callable[..., np.ndarray], *others: "Sums") -> "Sums":
        return Sums(*map(function, self, *others))


class UnitSums(NamedTuple):
    """The sums of all units, kept sparse because there may be thousands."""

    of_genes: sparse.csr_array  # units × (genes × 4)
    of_cells: np.ndarray  # units × 4
    strays: np.ndarray  # rows of unit, gene, count and total: the counts that may be outliers

    def added(self, members: sparse.csr_array) -> Sums:
        """Add up the units that each row of `members` marks."""
        of_genes = (members @ self.of_genes).toarray().reshape(members.shape[0], -1, _PER_GENE)
        return Sums(*np.moveaxis(of_genes, -1, 0).copy(), *(members @ self.of_cells).T[..., None])

    def molecules(self, units: np.ndarray, genes: np.ndarray) -> sparse.csr_array:
        """Return the summed counts alone, for some units and a mask of genes."""
        return self.of_genes[:, _PER_GENE * np.flatnonzero(genes)][units]

    def cells_and_totals(self, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of cells in these units, and their molecules."""
        x, _, cells, _ = self.of_cells[units].T
        return cells, x


def unit_sums(counts: Counts, unit: np.ndarray, n_units: int, totals: np.ndarray, equal_depth: np.ndarray) -> UnitSums:
    """Read the counts once. Cells of unit -1 are left out."""
    ratio = equal_depth / np.maximum(totals, 1)
    used = unit >= 0
    deep = ratio <= MOST_EXTRAPOLATION
    x = totals.astype(float)
    missed = np.where(deep, 1 - ratio, 1)  # the chance that a molecule is lost at the equal depth
    found = counts.reduce(partial(_block_sums, n_units=n_units), unit, x, missed, enlarge=COARSE)
    of_cells = [np.bincount(unit[used], values[used], n_units) for values in (x, x * x, used, deep)]
    return UnitSums(found.sums["of_genes"], np.transpose(of_cells), found.cells["strays"])


def _block_sums(
    block: sparse.csr_array, unit: np.ndarray, x: np.ndarray, missed: np.ndarray, *, n_units: int
) -> Summary:
    order = np.argsort(unit, kind="stable")
    units, starts = np.unique(unit[order], return_index=True)
    starts = np.append(starts[units >= 0], len(unit))
    units = units[units >= 0]
    n_genes = block.shape[1]
    room = min(block.nnz, len(units) * n_genes)
    table = np.empty((room, _PER_GENE + 2))
    genes = np.empty(room, np.int64)
    ends = np.zeros(len(units) + 1, np.int64)
    scratch = np.zeros((n_genes, _PER_GENE + 2))
    _add_rows(block.data, block.indices, block.indptr, order, starts, x, missed, scratch, table, genes, ends)
    table = table[: ends[-1]]
    genes = genes[: ends[-1]]
    sizes = np.diff(ends)
    indptr = np.append(0, np.bincount(units, sizes, n_units).cumsum()).astype(np.int64)
    columns = _PER_GENE * genes[:, None] + np.arange(_PER_GENE)
    of_genes = sparse.csr_array(
        (table[:, :_PER_GENE].ravel(), columns.ravel(), _PER_GENE * indptr), shape=(n_units, _PER_GENE * n_genes)
    )
    # What stands out among all of a side's cells also does among those in one block, so none is missed.
    largest = table[:, _PER_GENE]
    strays = np.flatnonzero((largest > LARGEST_ORDINARY) & (largest**2 > OUTLIER_SHARE * table[:, 1]))
    listed = np.column_stack([np.repeat(units, sizes)[strays], genes[strays], table[strays, _PER_GENE:]])
    return Summary({"strays": listed.astype(np.int64)}, {"of_genes": of_genes})


@numba.njit(nogil=True, cache=True)
def _add_rows(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    order: np.ndarray,
    starts: np.ndarray,
    x: np.ndarray,
    missed: np.ndarray,
    scratch: np.ndarray,
    table: np.ndarray,
    genes: np.ndarray,
    ends: np.ndarray,
) -> None:
    """List each unit's genes, with the four sums, the largest count and the total of the cell that has it."""
    end = 0
    for unit in range(len(starts) - 1):
        for cell in order[starts[unit] : starts[unit + 1]]:
            total = x[cell]
            lost = missed[cell]
            for entry in range(np.uint32(indptr[cell]), np.uint32(indptr[cell + 1])):
                count = float(data[entry])
                gene = np.uint32(indices[entry])
                if scratch[gene, 0] == 0:
                    genes[end] = gene
                    end += 1
                scratch[gene, 0] += count
                scratch[gene, 1] += count * count
                scratch[gene, 2] += count * total
                scratch[gene, 3] += 1 - (lost if count == 1 else lost ** data[entry])
                if count > LARGEST_ORDINARY and (count, total) > (scratch[gene, 4], scratch[gene, 5]):
                    scratch[gene, 4] = count
                    scratch[gene, 5] = total
        for row in range(ends[unit], end):
            for column in range(scratch.shape[1]):
                table[row, column] = scratch[genes[row], column]
                scratch[genes[row], column] = 0
        ends[unit + 1] = end

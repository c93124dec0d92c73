"""The marker tests' one pass. It sums over the cells of each unit: a combination of stratum, group and sample."""

from functools import partial
from typing import NamedTuple

import numba
import numpy as np
from scipy import sparse

from ..._counts import COARSE, Counts, Summary
from ._outliers import LARGEST_ORDINARY, OUTLIER_SHARE, Suspects
from ._sums import PER_GENE, Sums

# The chance 1 - (1 - q)^u of seeing a gene at q times a cell's depth is unbiased and bounded up to this q.
MOST_EXTRAPOLATION = 2

# The columns of a gene's tally: its sums as in `Sums`, its largest count, and the total of the cell that has that.
# They share a row, so that a count touches one place in memory.
_N_COLUMNS = PER_GENE + 2
_U, _UU, _UX, _DETECTED, _LARGEST, _TOTAL_OF_LARGEST = range(_N_COLUMNS)


class UnitSums(NamedTuple):
    """The sums of all units, kept sparse because there may be thousands."""

    of_genes: sparse.csr_array  # units × (genes × `PER_GENE`)
    of_cells: np.ndarray  # units × the other fields of `Sums`
    suspects: Suspects

    def added(self, units: np.ndarray) -> Sums:
        """Add up the units that each column lists. The result has a row for each column."""
        n_added, n_rows = units.shape
        starts = n_added * np.arange(n_rows + 1)
        members = sparse.csr_array((np.ones(units.size), units.T.ravel(), starts), shape=(n_rows, len(self.of_cells)))
        of_genes = (members @ self.of_genes).toarray().reshape(n_rows, -1, PER_GENE)
        u, uu, ux, detected = np.moveaxis(of_genes, -1, 0).copy()
        x, xx, cells, deep_cells = (members @ self.of_cells).T[..., None]
        return Sums(u, uu, ux, detected, x, xx, cells, deep_cells)

    def molecules(self, units: np.ndarray, genes: np.ndarray) -> sparse.csr_array:
        """Return the summed counts alone, for some units and a mask of genes."""
        return self.of_genes[:, PER_GENE * np.flatnonzero(genes) + _U][units]

    def cells_and_totals(self, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of cells in these units, and their molecules."""
        x, _, cells, _ = self.of_cells[units].T
        return cells, x


class _Tallies(NamedTuple):
    """A row for each gene that a unit shows in one block, unit after unit."""

    values: np.ndarray  # rows × `_N_COLUMNS`
    genes: np.ndarray
    starts: np.ndarray  # of each unit's rows, and the end of the last one's


def unit_sums(counts: Counts, unit: np.ndarray, n_units: int, totals: np.ndarray, equal_depth: np.ndarray) -> UnitSums:
    """Read the counts once. Cells of unit -1 are left out."""
    ratio = equal_depth / np.maximum(totals, 1)
    deep = ratio <= MOST_EXTRAPOLATION
    loss = np.where(deep, 1 - ratio, 1)  # the chance that a molecule is lost at the equal depth
    x = totals.astype(float)
    found = counts.reduce(partial(_block_sums, n_units=n_units), unit, x, loss, enlarge=COARSE)
    used = unit >= 0
    of_cells = [np.bincount(unit[used], values[used], n_units) for values in (x, x * x, used, deep)]
    return UnitSums(found.sums["of_genes"], np.transpose(of_cells), Suspects(**found.cells))


def _block_sums(block: sparse.csr_array, unit: np.ndarray, x: np.ndarray, loss: np.ndarray, *, n_units: int) -> Summary:
    order = np.argsort(unit, kind="stable")
    units, first_cells = np.unique(unit[order], return_index=True)
    used = units >= 0
    units = units[used]
    cell_starts = np.append(first_cells[used], len(unit))
    tallies = _tally(block, order, cell_starts, x, loss)
    of_genes = _as_matrix(tallies, units, n_units, block.shape[1])
    return Summary(_suspects(tallies, units)._asdict(), {"of_genes": of_genes})


def _tally(
    block: sparse.csr_array, order: np.ndarray, cell_starts: np.ndarray, x: np.ndarray, loss: np.ndarray
) -> _Tallies:
    """Tally each unit, whose cells are those of `order` from one of the `cell_starts` to the next."""
    n_units = len(cell_starts) - 1
    n_genes = block.shape[1]
    most_rows = min(block.nnz, n_units * n_genes)
    tallies = _Tallies(
        values=np.empty((most_rows, _N_COLUMNS)),
        genes=np.empty(most_rows, np.int64),
        starts=np.zeros(n_units + 1, np.int64),
    )
    running = np.zeros((n_genes, _N_COLUMNS))
    _fill_tallies(block.data, block.indices, block.indptr, order, cell_starts, x, loss, running, tallies)
    n_rows = tallies.starts[-1]
    return tallies._replace(values=tallies.values[:n_rows], genes=tallies.genes[:n_rows])


def _as_matrix(tallies: _Tallies, units: np.ndarray, n_units: int, n_genes: int) -> sparse.csr_array:
    """Lay the sums out as `UnitSums.of_genes`."""
    genes_shown = np.bincount(units, np.diff(tallies.starts), n_units)
    indptr = PER_GENE * np.append(0, genes_shown.cumsum()).astype(np.int64)
    columns = PER_GENE * tallies.genes[:, None] + np.arange(PER_GENE)
    sums = tallies.values[:, :PER_GENE]
    return sparse.csr_array((sums.ravel(), columns.ravel(), indptr), shape=(n_units, PER_GENE * n_genes))


def _suspects(tallies: _Tallies, units: np.ndarray) -> Suspects:
    """List the counts that stand out in this block. Any that does among all of a side's cells is one of them."""
    largest = tallies.values[:, _LARGEST]
    stands_out = (largest > LARGEST_ORDINARY) & (largest**2 > OUTLIER_SHARE * tallies.values[:, _UU])
    rows = np.flatnonzero(stands_out)
    return Suspects(
        unit=np.repeat(units, np.diff(tallies.starts))[rows],
        gene=tallies.genes[rows],
        u=largest[rows],
        x=tallies.values[rows, _TOTAL_OF_LARGEST],
    )


@numba.njit(nogil=True, cache=True)
def _fill_tallies(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    order: np.ndarray,
    cell_starts: np.ndarray,
    x: np.ndarray,
    loss: np.ndarray,
    running: np.ndarray,
    tallies: _Tallies,
) -> None:
    """Add a unit's counts into `running`, which has a row of zeros for each gene, and then move out the rows used."""
    values, genes, starts = tallies
    n_rows = 0
    for unit in range(len(cell_starts) - 1):
        for cell in order[cell_starts[unit] : cell_starts[unit + 1]]:
            total = x[cell]
            lost = loss[cell]
            # Unsigned indices spare Numba its check for negative ones.
            for entry in range(np.uint32(indptr[cell]), np.uint32(indptr[cell + 1])):
                count = float(data[entry])
                gene = np.uint32(indices[entry])
                if running[gene, _U] == 0:
                    genes[n_rows] = gene
                    n_rows += 1
                all_lost = lost if count == 1 else lost ** data[entry]
                running[gene, _U] += count
                running[gene, _UU] += count * count
                running[gene, _UX] += count * total
                running[gene, _DETECTED] += 1 - all_lost
                if count <= LARGEST_ORDINARY:
                    continue
                if (count, total) > (running[gene, _LARGEST], running[gene, _TOTAL_OF_LARGEST]):
                    running[gene, _LARGEST] = count
                    running[gene, _TOTAL_OF_LARGEST] = total
        for row in range(starts[unit], n_rows):
            for column in range(_N_COLUMNS):
                values[row, column] = running[genes[row], column]
                running[genes[row], column] = 0
        starts[unit + 1] = n_rows

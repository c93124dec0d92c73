"""Sums over the fitted means of all cells and genes, which are far too many to hold at once.

`of_cell` and `of_gene` are the two sides of the linear predictor.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._counts import even_slices, in_threads, per_entry
from ..._math._elementary import dot, exp, f32, ordered_bits, vectorised
from ..._math._predictor import cell_terms, gene_terms

_TILE_CELLS = 512  # with so many genes, their means stay in the cache
_TILE_GENES = 256
_ENTRIES_IN_SLAB = 2**18
_DEEPEST = f32(12)  # log means further below a gene's highest share its last band, where all is linear in the mean


class Bands(NamedTuple):
    """Each gene's cells, in bands of their fitted mean. The tables are genes × bands."""

    top: np.ndarray  # each gene's highest log mean
    density: np.ndarray  # bands in one unit of log mean
    cells: np.ndarray
    sums: np.ndarray  # of the means
    weights: np.ndarray  # the sums of a weight that each cell has

    @property
    def means(self) -> np.ndarray:
        return self.sums / np.maximum(self.cells, 1)

    def molecules(self, block: sparse.csr_array, of_cell: np.ndarray, of_gene: np.ndarray) -> np.ndarray:
        """Sum the counts of the same cells."""

        def add(rows: slice) -> np.ndarray:
            table = np.zeros(self.cells.shape, np.float32)
            indptr = block.indptr[rows.start : rows.stop + 1]
            _add_counts(block.data, block.indices, indptr, of_cell[rows], of_gene, self.top, self.density, table)
            return table

        return np.sum(list(in_threads(add, even_slices(len(of_cell), len(of_cell) // 2 + 1))), 0, dtype=float)


def bands(of_cell: np.ndarray, of_gene: np.ndarray, n_bands: int, weights: np.ndarray | None = None) -> Bands:
    """Cut the range of each gene's log means into equal bands."""
    n_genes = len(of_gene)
    found = Bands(*np.empty((2, n_genes), np.float32), *np.zeros((3, n_genes, n_bands)))
    transposed = of_cell.T.copy()

    def fill(rows: slice) -> None:
        _fill_bands(of_gene[rows] @ transposed, weights, *(table[rows] for table in found))

    list(in_threads(fill, even_slices(n_genes, max(_ENTRIES_IN_SLAB // len(of_cell), 32))))
    return found


def saturated_sums(
    of_cell: np.ndarray, of_gene: np.ndarray, dispersion: np.ndarray, by_gene: np.ndarray, by_cell: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sum μ / (1 + φ μ) for each cell, with weights `by_gene`, and for each gene, with weights `by_cell`.

    That is both the rate that a zero leaves, and its squared Pearson residual.
    """
    dispersion, by_gene, by_cell = (values.astype(np.float32) for values in (dispersion, by_gene, by_cell))
    of_cells = np.zeros(len(of_cell))
    of_genes = np.zeros(len(of_gene))
    for genes in even_slices(len(of_gene), _TILE_GENES):
        for cells in even_slices(len(of_cell), _TILE_CELLS):
            log_mean = of_cell[cells] @ of_gene[genes].T
            of_genes[genes] += _saturate(log_mean, dispersion[genes], by_gene[genes], by_cell[cells], of_cells[cells])
    return of_cells, of_genes


class Mass:
    """Sums a cell's posterior rates, μ (1 + φ u) / (1 + φ μ), over the genes whose coefficients are not NaN."""

    def __init__(self, coefficients: np.ndarray, dispersion: np.ndarray) -> None:
        self._genes = gene_terms(np.nan_to_num(coefficients))
        self._dispersion = np.nan_to_num(dispersion).astype(np.float32)
        # Genes that were never seen are often half of all, and are alike, so one stands for them.
        table = np.column_stack([self._genes, self._dispersion])[~np.isnan(dispersion)]
        as_bytes = table.view(np.dtype((np.void, table.strides[0]))).ravel()
        first, self._repeats = np.unique(as_bytes, return_index=True, return_counts=True)[1:]
        self._distinct_genes = table[first, :-1]
        self._distinct_dispersion = table[first, -1]

    def of(self, block: sparse.csr_array, factors: np.ndarray, log_size: np.ndarray) -> np.ndarray:
        cells = cell_terms(factors, log_size)
        unweighted = np.zeros(len(cells))
        at_zero = saturated_sums(cells, self._distinct_genes, self._distinct_dispersion, self._repeats, unweighted)[0]
        means = means_at(per_entry(block, np.arange(len(cells), dtype=np.int32)), block.indices, cells, self._genes)
        return at_zero + _added_by_counts(block.data, block.indices, block.indptr, means, self._dispersion)


@vectorised
def _added_by_counts(
    data: np.ndarray, genes: np.ndarray, indptr: np.ndarray, means: np.ndarray, dispersion: np.ndarray
) -> np.ndarray:
    sums = np.empty(len(indptr) - 1)
    for cell in range(len(sums)):
        total = f32(0)
        for entry in range(np.uint32(indptr[cell]), np.uint32(indptr[cell + 1])):
            odds = means[entry] * dispersion[np.uint32(genes[entry])]
            total += f32(data[entry]) * odds / (f32(1) + odds)
        sums[cell] = total
    return sums


@vectorised
def means_at(cell: np.ndarray, gene: np.ndarray, of_cell: np.ndarray, of_gene: np.ndarray) -> np.ndarray:
    """Return the fitted mean of each pair of a cell and a gene."""
    means = np.empty(len(gene), np.float32)
    for entry in range(len(means)):
        means[entry] = dot(of_cell[np.uint32(cell[entry])], of_gene[np.uint32(gene[entry])])
    for entry in range(len(means)):
        means[entry] = exp(means[entry])
    return means


@vectorised
def _saturate(
    log_mean: np.ndarray, dispersion: np.ndarray, by_gene: np.ndarray, by_cell: np.ndarray, of_cells: np.ndarray
) -> np.ndarray:
    of_genes = np.zeros(len(by_gene), np.float32)
    for cell in range(len(log_mean)):
        total = f32(0)
        weight = by_cell[cell]
        for gene in range(len(by_gene)):
            value = f32(1) / (exp(-log_mean[cell, gene]) + dispersion[gene])
            total += by_gene[gene] * value
            of_genes[gene] += weight * value
        of_cells[cell] += total
    return of_genes


@vectorised
def _fill_bands(
    log_mean: np.ndarray,
    weights: np.ndarray | None,
    top: np.ndarray,
    density: np.ndarray,
    cells: np.ndarray,
    sums: np.ndarray,
    weight_sums: np.ndarray,
) -> None:
    n_bands = cells.shape[1]
    band = np.empty(log_mean.shape[1], np.uint32)
    for gene in range(len(log_mean)):
        values = log_mean[gene]
        low, high = _range(values)
        per_unit = f32(n_bands) / min(high - low + f32(1e-3), _DEEPEST)
        top[gene] = high
        density[gene] = per_unit
        for cell in range(len(values)):
            band[cell] = _band(values[cell], high, per_unit, n_bands)
            values[cell] = exp(values[cell])
        for cell in range(len(values)):
            cells[gene, band[cell]] += 1
            sums[gene, band[cell]] += values[cell]
            if weights is not None:
                weight_sums[gene, band[cell]] += weights[cell]


@vectorised
def _range(values: np.ndarray) -> tuple[np.float32, np.float32]:
    offset = f32(1000)  # makes any log mean positive
    low = high = ordered_bits(values[0] + offset)
    for i in range(len(values)):
        bits = ordered_bits(values[i] + offset)
        low = min(low, bits)
        high = max(high, bits)
    return np.int32(low).view(np.float32) - offset, np.int32(high).view(np.float32) - offset


@vectorised
def _band(log_mean: np.float32, top: np.float32, density: np.float32, n_bands: int) -> np.uint32:
    return np.uint32(np.int32(min(max((top - log_mean) * density, f32(0)), f32(n_bands - 1))))


@vectorised
def _add_counts(
    data: np.ndarray,
    genes: np.ndarray,
    indptr: np.ndarray,
    of_cell: np.ndarray,
    of_gene: np.ndarray,
    top: np.ndarray,
    density: np.ndarray,
    table: np.ndarray,
) -> None:
    for cell in range(len(of_cell)):
        for entry in range(np.uint32(indptr[cell]), np.uint32(indptr[cell + 1])):
            gene = np.uint32(genes[entry])
            log_mean = dot(of_cell[cell], of_gene[gene])
            table[gene, _band(log_mean, top[gene], density[gene], table.shape[1])] += data[entry]

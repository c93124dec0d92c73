"""Two ways to sum the genes' terms over a cell's non-zeros, as a function of its log capture.

Terms come as tables of genes × nodes, each with a matrix of cells × genes that says how often a cell has them.
"""

import numba
import numpy as np
from scipy import sparse

from ..._math._chebyshev import Chebyshev

type Matrices = dict[str, sparse.csr_array]
type Tables = dict[str, np.ndarray]

# A window is so many points, this far apart. Its polynomial is good to 1e-8 for each molecule near its middle.
_POINTS = 6
_SPACING = 0.1
_REACH = 0.6  # how far from the middle the polynomial is followed
# A posterior within these limits has next to no weight beyond the points.
_MOST_OFF_CENTRE = 0.15
_WIDEST_POSTERIOR = 0.08
_LEAST_TOTAL = 300  # a shallower cell's posterior is too wide, and its few non-zeros are cheap in any case
_MIDDLE = (_POINTS - 1) / 2
# Takes a polynomial's values at a window's points to those at its Chebyshev nodes.
_FROM_POINTS = np.linalg.inv(Chebyshev(-_REACH, _REACH, _POINTS).weights(_SPACING * (np.arange(_POINTS) - _MIDDLE)))


class WholeRange:
    """Every cell at every node. This suits any cell, but costs dozens of operations for each non-zero."""

    def __init__(self, grid: Chebyshev, tables: Tables) -> None:
        self.grid = grid
        self.tables = tables

    def suits(self, totals: np.ndarray, guess: np.ndarray) -> np.ndarray:
        """Tell which cells are worth trying. `guess` is their log capture, here and below."""
        return np.ones(len(totals), dtype=bool)

    def values(self, matrices: Matrices, rows: np.ndarray, guess: np.ndarray) -> tuple[Chebyshev, np.ndarray]:
        """Return the nodes for these `rows`, and the sums there."""
        of_tables = [matrices[name][rows] @ table for name, table in self.tables.items()]
        return self.grid, np.sum(of_tables, 0)

    def holds(self, nodes: Chebyshev, found: np.ndarray, width: np.ndarray) -> np.ndarray:
        """Tell for which cells the `nodes` have proved accurate, given the posterior of their log capture."""
        return np.ones(len(found), dtype=bool)

    def sums(self, matrices: Matrices, rows: np.ndarray, guess: np.ndarray, weights: np.ndarray) -> Tables:
        """Given the cells' weights on their nodes, return how often each table's entries occur."""
        return {name: matrix[rows].T @ weights for name, matrix in matrices.items()}


class Windows(WholeRange):
    """Each cell at a few points of a lattice, around its guess. This is several times faster, and suits deep cells."""

    def __init__(self, grid: Chebyshev, tables: Tables) -> None:
        self._lattice = _SPACING * np.arange(np.ceil(grid.low / _SPACING), np.floor(grid.high / _SPACING) + 1)
        self._from_grid = grid.weights(self._lattice)
        super().__init__(grid, {name: table @ self._from_grid.T for name, table in tables.items()})

    def suits(self, totals: np.ndarray, guess: np.ndarray) -> np.ndarray:
        first = self._first_point(guess)
        on_lattice = (first >= 0) & (first + _POINTS <= len(self._lattice))
        return on_lattice & (totals >= _LEAST_TOTAL)

    def values(self, matrices: Matrices, rows: np.ndarray, guess: np.ndarray) -> tuple[Chebyshev, np.ndarray]:
        first = self._first_point(guess)
        at_points = np.zeros((len(rows), _POINTS))
        for name, matrix in matrices.items():
            _gather(matrix.data, matrix.indices, matrix.indptr, rows, first, self.tables[name], at_points)
        middle = self._lattice[first] + _SPACING * _MIDDLE
        return Chebyshev(middle - _REACH, middle + _REACH, _POINTS), at_points @ _FROM_POINTS.T

    def holds(self, nodes: Chebyshev, found: np.ndarray, width: np.ndarray) -> np.ndarray:
        off_centre = np.abs(found - nodes.low - _REACH)
        return (off_centre < _MOST_OFF_CENTRE) & (width < _WIDEST_POSTERIOR)

    def sums(self, matrices: Matrices, rows: np.ndarray, guess: np.ndarray, weights: np.ndarray) -> Tables:
        first = self._first_point(guess)
        on_points = weights @ _FROM_POINTS
        sums = {}
        for name, matrix in matrices.items():
            on_lattice = np.zeros_like(self.tables[name])
            _scatter(matrix.data, matrix.indices, matrix.indptr, rows, first, on_points, on_lattice)
            sums[name] = on_lattice @ self._from_grid
        return sums

    def _first_point(self, guess: np.ndarray) -> np.ndarray:
        return np.rint((guess - self._lattice[0]) / _SPACING - _MIDDLE).astype(np.int64)


@numba.njit(nogil=True, cache=True, fastmath={"contract"})  # free to reorder the sums, LLVM makes slower code
def _gather(
    data: np.ndarray,
    genes: np.ndarray,
    indptr: np.ndarray,
    rows: np.ndarray,
    first: np.ndarray,
    table: np.ndarray,
    values: np.ndarray,
) -> None:
    """Add to each cell's `values` its genes' terms at the points of its window."""
    for i in range(len(rows)):
        a = b = c = d = e = f = 0.0  # one for each point, so that they stay in registers
        at = first[i]
        for entry in range(np.uint32(indptr[rows[i]]), np.uint32(indptr[rows[i] + 1])):
            count = float(data[entry])
            gene = np.uint64(genes[entry])
            a += count * table[gene, at]
            b += count * table[gene, at + 1]
            c += count * table[gene, at + 2]
            d += count * table[gene, at + 3]
            e += count * table[gene, at + 4]
            f += count * table[gene, at + 5]
        for point, value in enumerate((a, b, c, d, e, f)):
            values[i, point] += value


@numba.njit(nogil=True, cache=True, fastmath=True)
def _scatter(
    data: np.ndarray,
    genes: np.ndarray,
    indptr: np.ndarray,
    rows: np.ndarray,
    first: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add to each gene's `sums` its cells' weights on the points of their windows."""
    for i in range(len(rows)):
        at = np.uint64(first[i])
        a, b, c, d, e, f = weights[i]
        for entry in range(np.uint32(indptr[rows[i]]), np.uint32(indptr[rows[i] + 1])):
            count = float(data[entry])
            gene = np.uint64(genes[entry])
            for point, weight in enumerate((a, b, c, d, e, f)):
                sums[gene, at + np.uint64(point)] += count * weight

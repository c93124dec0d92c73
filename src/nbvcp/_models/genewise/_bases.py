"""Two ways to sum the genes' terms over a cell's non-zeros, as a function of its log capture.

Terms come as tables of genes × nodes, each with a matrix of cells × genes that says how often a cell has them.
"""

from typing import Any, TypeAlias

import numba
import numpy as np
from scipy import sparse

from ..._math._chebyshev import Chebyshev

Matrices: TypeAlias = dict[str, sparse.csr_array]

# A window is so many points, this far apart. Its polynomial is good to 1e-8 for each molecule near its middle.
_POINTS, _SPACING = 6, 0.1
_REACH = 0.6  # how far from the middle the polynomial is followed
_MOST_OFF_CENTRE, _WIDEST_POSTERIOR = 0.15, 0.08
_LEAST_TOTAL = 300  # a shallower cell's posterior is too wide, and its few non-zeros are cheap in any case
_WINDOW = Chebyshev(-_REACH, _REACH, _POINTS)
_FROM_POINTS = np.linalg.inv(_WINDOW.weights(_SPACING * (np.arange(_POINTS) - (_POINTS - 1) / 2)))


class WholeRange:
    """Every cell at every node. This suits any cell, but costs dozens of operations for each non-zero."""

    def __init__(self, grid: Chebyshev, tables: dict[str, np.ndarray]) -> None:
        self.grid, self.tables = grid, tables

    def suits(self, totals: np.ndarray, guess: np.ndarray) -> np.ndarray:
        return np.ones(len(totals), dtype=bool)

    def values(self, matrices: Matrices, rows: np.ndarray, guess: np.ndarray) -> tuple[Chebyshev, np.ndarray]:
        """Return the nodes for these `rows`, and the sums there. `guess` is their log capture."""
        return self.grid, np.sum([matrices[name][rows] @ table for name, table in self.tables.items()], 0)

    def holds(self, nodes: Chebyshev, found: np.ndarray, width: np.ndarray) -> np.ndarray:
        """Tell for which cells the `nodes` have proved accurate."""
        return np.ones(len(found), dtype=bool)

    def sums(self, matrices: Matrices, rows: np.ndarray, guess: np.ndarray, weights: np.ndarray) -> dict[str, Any]:
        """Given the cells' weights on their nodes, return how often each table's entries occur."""
        return {name: matrix[rows].T @ weights for name, matrix in matrices.items()}


class Windows(WholeRange):
    """Each cell at a few points of a lattice, around its guess. This is several times faster, and suits deep cells."""

    def __init__(self, grid: Chebyshev, tables: dict[str, np.ndarray]) -> None:
        self._lattice = _SPACING * np.arange(np.ceil(grid.low / _SPACING), np.floor(grid.high / _SPACING) + 1)
        self._from_grid = grid.weights(self._lattice)
        super().__init__(grid, {name: table @ self._from_grid.T for name, table in tables.items()})

    def suits(self, totals: np.ndarray, guess: np.ndarray) -> np.ndarray:
        first = self._first_point(guess)
        return (totals >= _LEAST_TOTAL) & (first >= 0) & (first + _POINTS <= len(self._lattice))

    def values(self, matrices: Matrices, rows: np.ndarray, guess: np.ndarray) -> tuple[Chebyshev, np.ndarray]:
        first, values = self._first_point(guess), np.zeros((len(rows), _POINTS))
        for name, matrix in matrices.items():
            _gather(matrix.data, matrix.indices, matrix.indptr, rows, first, self.tables[name], values)
        middle = self._lattice[first] + _SPACING * (_POINTS - 1) / 2
        return Chebyshev(middle - _REACH, middle + _REACH, _POINTS), values @ _FROM_POINTS.T

    def holds(self, nodes: Chebyshev, found: np.ndarray, width: np.ndarray) -> np.ndarray:
        return (np.abs(found - nodes.low - _REACH) < _MOST_OFF_CENTRE) & (width < _WIDEST_POSTERIOR)

    def sums(self, matrices: Matrices, rows: np.ndarray, guess: np.ndarray, weights: np.ndarray) -> dict[str, Any]:
        sums, first = {}, self._first_point(guess)
        for name, matrix in matrices.items():
            on_lattice = np.zeros_like(self.tables[name])
            _scatter(matrix.data, matrix.indices, matrix.indptr, rows, first, weights @ _FROM_POINTS, on_lattice)
            sums[name] = on_lattice @ self._from_grid
        return sums

    def _first_point(self, guess: np.ndarray) -> np.ndarray:
        return np.rint((guess - self._lattice[0]) / _SPACING - (_POINTS - 1) / 2).astype(np.int64)


@numba.njit(nogil=True, cache=True, fastmath={"contract"})  # free to reorder the sums, LLVM makes slower code
def _gather(data: Any, genes: Any, indptr: Any, rows: Any, first: Any, table: Any, values: Any) -> None:
    for i in range(len(rows)):
        a = b = c = d = e = f = 0.0  # one for each point, so that they stay in registers
        at = first[i]
        for entry in range(np.uint32(indptr[rows[i]]), np.uint32(indptr[rows[i] + 1])):
            u, gene = float(data[entry]), np.uint64(genes[entry])
            a, b, c = a + u * table[gene, at], b + u * table[gene, at + 1], c + u * table[gene, at + 2]
            d, e, f = d + u * table[gene, at + 3], e + u * table[gene, at + 4], f + u * table[gene, at + 5]
        for point, value in enumerate((a, b, c, d, e, f)):
            values[i, point] += value


@numba.njit(nogil=True, cache=True, fastmath=True)
def _scatter(data: Any, genes: Any, indptr: Any, rows: Any, first: Any, weights: Any, sums: Any) -> None:
    for i in range(len(rows)):
        at, (a, b, c, d, e, f) = np.uint64(first[i]), weights[i]
        for entry in range(np.uint32(indptr[rows[i]]), np.uint32(indptr[rows[i] + 1])):
            u, gene = float(data[entry]), np.uint64(genes[entry])
            for point, weight in enumerate((a, b, c, d, e, f)):
                sums[gene, at + np.uint64(point)] += u * weight

"""Sums over sets of cells, which are all that the marker tests need of the counts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

PER_GENE = 4  # the first fields of `Sums`, which have a value for each gene


class Sums(NamedTuple):
    """Sums over cells of the count u and the total x. Each row, if there are rows, is one set of cells."""

    # These end in an axis of genes,
    u: np.ndarray
    uu: np.ndarray
    ux: np.ndarray
    detected: np.ndarray  # the cells that would show the gene at the equal depth
    # and these in one of length 1.
    x: np.ndarray
    xx: np.ndarray
    cells: np.ndarray
    deep_cells: np.ndarray  # those that can be taken to the equal depth

    @property
    def squared_residuals(self) -> np.ndarray:
        """Σ (u - share · x)², around the share that these cells have."""
        share = self.u / np.maximum(self.x, 1)
        return np.maximum(self.uu - 2 * share * self.ux + share**2 * self.xx, 0)

    def dispersion(self, reads_per_molecule: float = 1) -> np.ndarray:
        """Estimate φ by moments within the rows, from variance = reads per molecule · mean + φ · mean²."""
        shows_variance = self.cells[:, 0] > 1
        excess = self.squared_residuals - reads_per_molecule * self.u
        squared_means = self.u**2 * self.xx / self.x**2
        return np.maximum(excess[shows_variance].sum(0), 0) / np.maximum(squared_means[shows_variance].sum(0), 1e-9)

    def reads_per_molecule(self) -> float:
        """Return the median variance / mean of the rarer half of the genes, which is nearly all from sampling.

        It is about 1 for UMIs. Taking it to be 1 for read counts makes false markers where one side is shallower.
        """
        molecules = self.u.sum(0)
        detected = self.detected.sum(0)
        seen = molecules > 0
        if not seen.any():
            return 1.0
        rare = seen & (detected <= np.median(detected[seen]))
        fano = self.squared_residuals.sum(0)[rare] / molecules[rare]
        median = np.quantile(fano, 0.5, weights=molecules[rare], method="inverted_cdf")
        return max(1.0, float(median))

    def of_genes(self, genes: np.ndarray) -> Sums:
        return self._replace(
            u=self.u[..., genes], uu=self.uu[..., genes], ux=self.ux[..., genes], detected=self.detected[..., genes]
        )

    def of_rows(self, rows: np.ndarray | list[int] | int) -> Sums:
        return self._map(lambda values: values[rows])

    def pooled(self, rows: np.ndarray) -> Sums:
        """Add up the rows that a mask marks."""
        return self._map(lambda values: values.sum(0, where=rows[:, None]))

    def minus(self, other: Sums) -> Sums:
        return self._map(np.subtract, other)

    def above(self, other: Sums) -> Sums:
        """Return these rows, and then the other's. Sums without rows count as one."""
        return self._map(lambda upper, lower: np.vstack([upper, lower]), other)

    def _map(self, function: Callable[..., np.ndarray], *others: Sums) -> Sums:
        return Sums(*map(function, self, *others, strict=True))

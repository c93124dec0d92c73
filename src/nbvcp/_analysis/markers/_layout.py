"""The terms of a regression on pseudobulks: the side, a level for each block, and any covariates.

A block is meant as in the design of experiments: one sample's two pseudobulks, or all the unpaired ones together. Its
level is never a column of a matrix, which keeps the work linear in the number of pairs.
"""

from typing import NamedTuple

import numpy as np

_ROUNDING = 1e-6  # what is left of a column of ordinary size that other columns determine


class Layout(NamedTuple):
    """Arrays of pseudobulks. The pairs come first, side by side, and then the unpaired pseudobulks."""

    in_group: np.ndarray
    n_pairs: int
    covariates: np.ndarray  # pseudobulks × columns of ordinary size, which may be redundant

    @property
    def starts(self) -> np.ndarray:
        """Where each block starts, and where the last one ends."""
        return np.union1d(np.arange(0, 2 * self.n_pairs + 1, 2), len(self.in_group))

    def parts(self) -> list[tuple[slice, Layout]]:
        """Return the pairs and the unpaired pseudobulks, whichever there are, each as a layout of its own."""
        n_paired = 2 * self.n_pairs
        parts = []
        if n_paired:
            parts.append(self._part(slice(0, n_paired), self.n_pairs))
        if n_paired < len(self.in_group):
            parts.append(self._part(slice(n_paired, None), n_pairs=0))
        return parts

    def _part(self, rows: slice, n_pairs: int) -> tuple[slice, Layout]:
        return rows, Layout(self.in_group[rows], n_pairs, self.covariates[rows])

    def basis(self) -> np.ndarray:
        """Return uncorrelated columns of variance 1 that span what the covariates add to the blocks' levels.

        The fit therefore does not depend on how covariates are coded, and a donor's sex drops out of a paired test.
        """
        vectors, lengths, _ = np.linalg.svd(self._within_blocks(self.covariates), full_matrices=False)
        return vectors[:, lengths > _ROUNDING] * np.sqrt(len(vectors))

    def side_information(self) -> float:
        """Return the side's sum of squares that neither blocks nor covariates explain; 0 if they are confounded."""
        side = self._within_blocks(self.in_group[:, None].astype(float))
        basis = self.basis()
        explained = basis @ (basis.T @ side) / len(side)
        length = float(np.linalg.norm(side - explained))
        return length**2 if length > _ROUNDING else 0.0

    def residual_freedom(self) -> int:
        """Count the pseudobulks that are left to show a variance, after the levels, the covariates and the side."""
        n_blocks = len(self.starts) - 1
        return len(self.in_group) - n_blocks - self.basis().shape[1] - 1

    def _within_blocks(self, columns: np.ndarray) -> np.ndarray:
        sizes = np.diff(self.starts)
        means = np.add.reduceat(columns, self.starts[:-1]) / sizes[:, None]
        return columns - np.repeat(means, sizes, axis=0)

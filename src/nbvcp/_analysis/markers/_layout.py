"""The terms of a regression on summed counts: the side, a level for each block of sums, and any covariates.

A block is one sample's two sums, or all the unpaired sums together. Its level is never a column of a matrix, which
keeps the work linear in the number of pairs.
"""

from typing import NamedTuple

import numpy as np

_ROUNDING = 1e-6  # what is left of a column of ordinary size that other columns determine


class Layout(NamedTuple):
    """Arrays of sums. The pairs come first, side by side, and then the unpaired sums."""

    in_group: np.ndarray
    n_pairs: int
    covariates: np.ndarray  # sums × columns of ordinary size, which may be redundant

    @property
    def starts(self) -> np.ndarray:
        """Where each block starts, and where the last one ends."""
        return np.union1d(np.arange(0, 2 * self.n_pairs + 1, 2), len(self.in_group))

    def parts(self) -> list[tuple[slice, "Layout"]]:
        """Return the pairs and the unpaired sums, whichever there are, each as a layout of its own."""
        pairs = slice(0, 2 * self.n_pairs)
        unpaired = slice(2 * self.n_pairs, len(self.in_group))
        return [
            (sums, Layout(self.in_group[sums], n_pairs, self.covariates[sums]))
            for sums, n_pairs in ((pairs, self.n_pairs), (unpaired, 0))
            if sums.stop > sums.start
        ]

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
        length = float(np.linalg.norm(side - basis @ (basis.T @ side) / len(side)))
        return length**2 if length > _ROUNDING else 0.0

    def residual_freedom(self) -> int:
        """Count the sums that are left to show a variance, after the levels, the covariates and the side."""
        n_blocks = len(self.starts) - 1
        return len(self.in_group) - n_blocks - self.basis().shape[1] - 1

    def _within_blocks(self, columns: np.ndarray) -> np.ndarray:
        sizes = np.diff(self.starts)
        means = np.add.reduceat(columns, self.starts[:-1]) / sizes[:, None]
        return columns - np.repeat(means, sizes, axis=0)

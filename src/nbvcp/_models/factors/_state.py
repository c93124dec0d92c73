"""The arrays that the fit and the placing of cells pass among them. All are float32."""

from typing import NamedTuple

import numpy as np

from ..._math._predictor import after, cell_terms, gene_terms

# The shape 1 / φ while factors are fitted. A gene's own would swallow signals that few genes carry, such as a donor's.
WORKING_R = 20.0

type Rows = np.ndarray | slice


class Gaussian(NamedTuple):
    """Independent normal variables, with a row for each cell or gene."""

    mean: np.ndarray
    var: np.ndarray

    def at(self, rows: Rows) -> Gaussian:
        return Gaussian(self.mean[rows], self.var[rows])

    def with_constant(self) -> Gaussian:
        """Put a known 1 before a cell's factors, to go with a gene's intercept."""
        return Gaussian(after(1, self.mean), after(0, self.var))

    def without_intercept(self) -> Gaussian:
        """Keep a gene's loadings."""
        return Gaussian(self.mean[:, 1:], self.var[:, 1:])

    @classmethod
    def known(cls, mean: np.ndarray) -> Gaussian:
        return cls(mean, np.zeros_like(mean))

    @classmethod
    def stacked(cls, parts: list[Gaussian]) -> Gaussian:
        return cls(np.concatenate([part.mean for part in parts]), np.concatenate([part.var for part in parts]))


class Predictor(NamedTuple):
    """The cells' or the genes' terms of the linear predictor's mean, and of its variance under the posterior."""

    mean: np.ndarray
    var: np.ndarray

    @classmethod
    def of_cells(cls, z: Gaussian, log_size: np.ndarray) -> Predictor:
        return cls(cell_terms(z.mean, log_size), after(1, np.hstack([z.mean**2 + z.var, z.var])))

    @classmethod
    def of_genes(cls, w: Gaussian) -> Predictor:
        return cls(gene_terms(w.mean), np.hstack([w.var, w.mean[:, 1:] ** 2]))

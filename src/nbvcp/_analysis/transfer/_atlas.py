"""The reference's cells, ready to be searched."""

from typing import NamedTuple

import numpy as np

from ..._models import Factors
from ._index import MOST_POINTS, Index

NEIGHBOURS = 10  # whose mean squared distance measures a neighbourhood


class Surroundings(NamedTuple):
    """What some points find in the reference. Distances are squared, and are means over the neighbours."""

    distance: np.ndarray
    spacing: np.ndarray  # of those neighbours, to their own
    noise: np.ndarray  # their squared uncertainty


class Atlas:
    """Some of a reference's cells; of very many, a random subsample."""

    def __init__(self, fit: Factors, rows: np.ndarray, rng: np.random.Generator) -> None:
        self.rows = np.sort(rng.permutation(rows)[:MOST_POINTS])
        self.factors = fit.factors[self.rows]
        self.index = Index(fit.coordinates[self.rows], rng)
        self._spacing = self.index.nearest(self.index.points, NEIGHBOURS + 1).squared_distance[:, 1:].mean(1)
        self._noise = fit.uncertainty[self.rows] ** 2

    def surroundings(self, indices: np.ndarray, squared_distance: np.ndarray) -> Surroundings:
        """Summarise the result of a search."""
        indices = indices[:, :NEIGHBOURS]
        distance = squared_distance[:, :NEIGHBOURS].mean(1)
        return Surroundings(distance, self._spacing[indices].mean(1), self._noise[indices].mean(1))

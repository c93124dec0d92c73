"""From a cell's factors to its coordinates.

Distances in the factors themselves would count a change in a silent gene as much as one in an expressed gene. So the
coordinates are principal components of the cell's fitted expression, on a log scale that flattens towards zero.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import orthogonal_procrustes

from ..._counts import even_slices, in_threads
from ..._math._components import leading_components
from ..._math._elementary import exp, f32, log, vectorised
from ..._math._predictor import cell_terms, gene_terms, log_rates
from ._state import Gaussian

# Posterior means shrink shallow cells towards the centre, where they become one another's neighbours. Undoing all of
# that (a power of 1/2) would make deep cells hubs instead.
_UNSHRINKING = 0.3
_LOG_GAIN = np.log(3)  # expression is logged at three times the mean depth: less blurs close types, more adds noise
_CELLS = 128  # in a slab, which then stays in the cache
_SLABS_IN_TASK = 8  # enough to repay handing them to a thread


class Embedding(NamedTuple):
    """The map, which is stored whole so that it outlives any slicing of the genes."""

    coefficients: np.ndarray  # of the embedding's genes: the intercept, and then the loadings
    centre: np.ndarray  # of their logged means
    axes: np.ndarray  # genes × factors

    @classmethod
    def of(cls, factors: np.ndarray, coefficients: np.ndarray, signal: np.ndarray, seed: int) -> Embedding:
        """Build the map from a subsample of cells."""
        logged = log_rates(factors, coefficients, _LOG_GAIN)
        _flatten(logged, np.empty_like(logged))
        centre = logged.mean(0)
        logged -= centre
        scores, axes = leading_components(logged, len(signal), seed, iterations=1)
        # A rotation changes no distance, and this one makes each coordinate follow its own factor.
        rotation, _ = orthogonal_procrustes(scores, (factors - factors.mean(0)) * signal**0.5)
        return cls(coefficients, centre, (axes @ rotation).astype(np.float32))

    def coordinates(self, z: Gaussian) -> tuple[np.ndarray, np.ndarray]:
        """Return the coordinates, and the root mean square distance by which each cell may be off."""
        genes = gene_terms(self.coefficients)
        squared_loadings = self.coefficients[:, 1:] ** 2
        origin = self.centre @ self.axes
        points = np.empty_like(z.mean)
        error = np.empty(len(points), np.float32)

        def fill(slabs: list[slice]) -> None:
            for rows in slabs:
                logged = cell_terms(z.mean[rows], _LOG_GAIN) @ genes.T
                squared_slope = np.empty_like(logged)
                _flatten(logged, squared_slope)
                points[rows] = logged @ self.axes - origin
                error[rows] = np.vecdot(squared_slope @ squared_loadings, z.var[rows])  # by the delta method

        slabs = even_slices(len(points), _CELLS)
        list(in_threads(fill, [slabs[task] for task in even_slices(len(slabs), _SLABS_IN_TASK)]))
        # Distant cells are noisier, so they are drawn in, to the root of their distance from the centre.
        divisor = (np.vecdot(points, points) + error + 1e-12) ** 0.25
        points /= divisor[:, None]
        return points, np.sqrt(error) / divisor

    def reordered(self, order: np.ndarray) -> Embedding:
        return Embedding(self.coefficients[:, np.append(0, order + 1)], self.centre, self.axes[:, order])


def resolved_share(z: Gaussian) -> np.ndarray:
    """Return the share of each factor's prior variance that each cell's counts have removed."""
    share = 1 - z.var
    return np.maximum(share, 1e-4, out=share)


def unshrunk(z: Gaussian, typical_share: np.ndarray) -> Gaussian:
    """Undo some of the shrinkage by which each cell differs from one with the typical `resolved_share`."""
    mean = resolved_share(z)  # one array serves throughout, since there may be millions of cells
    np.divide(typical_share, mean, out=mean)
    mean **= _UNSHRINKING
    mean *= z.mean
    return z._replace(mean=mean)


@vectorised
def _flatten(log_mean: np.ndarray, squared_slope: np.ndarray) -> None:
    """Turn each log mean into log(1 + mean), and note the square of that function's slope."""
    for cell in range(log_mean.shape[0]):
        for gene in range(log_mean.shape[1]):
            mean = exp(log_mean[cell, gene])
            slope = mean / (f32(1) + mean)
            log_mean[cell, gene] = log(f32(1) + mean)
            squared_slope[cell, gene] = slope * slope

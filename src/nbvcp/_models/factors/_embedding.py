"""From a cell's factors to its coordinates.

Distances in the factors themselves would count a change in a silent gene as much as one in an expressed gene. So the
coordinates are principal components of the cell's fitted expression, on a log scale that flattens towards zero.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import orthogonal_procrustes

from ..._math._components import leading_components
from ._state import Gaussian

# Posterior means shrink shallow cells towards the centre, where they become one another's neighbours. Undoing all of
# that (a power of 1/2) would make deep cells hubs instead.
_UNSHRINKING = 0.3
_GAIN = 3  # expression is logged at this multiple of the mean depth: less blurs close types, more amplifies noise
_ANCHORS = 128
_LANDMARKS, _MOVING = 1500, 750  # cells compared to align a batch
_MUTUAL_NEIGHBOURS, _ALIGNMENT_STEPS = 20, 12
_PSEUDO_CELLS = 10  # a batch of a few cells cannot tell its bias from their biology, so it moves less


class Embedding(NamedTuple):
    """The map, which is stored whole so that it outlives any slicing of the genes. Factors are on the last axis."""

    intercepts: np.ndarray  # of the genes that had loadings
    loadings: np.ndarray
    centre: np.ndarray  # of their logged means
    axes: np.ndarray  # genes × factors
    resolved: np.ndarray  # the variance of the cells' posterior means
    metric: np.ndarray  # the factors' weights while batches are aligned
    anchors: np.ndarray  # 2 × anchors × factors: means and variances from which new cells start
    landmarks: np.ndarray  # aligned cells, for new batches to align with
    shifts: np.ndarray  # batches × factors

    @classmethod
    def of(
        cls, z: Gaussian, w: np.ndarray, signal: np.ndarray, batch: np.ndarray, n_batches: int, rng: Any
    ) -> "Embedding":
        """Build the map from the sample's posterior."""
        blank, resolved = np.empty(0), np.maximum(1 - z.var, 1e-4).mean(0)
        # A power between 0, which lets noisy factors in, and 1/2, which leaves only the strongest.
        metric, anchors = signal**0.35, _anchors(z, signal**0.5, rng)
        new = cls(
            w[:, 0], w[:, 1:], blank, blank, resolved, metric, anchors, blank, np.zeros((n_batches, len(signal)), "f")
        )
        new = new._aligned(new.unshrunk(z, np), batch, rng)
        factors = new.unshrunk(z, np) + new.shifts[batch]
        logged = new._logged(factors, np)
        centre = logged.mean(0)
        scores, axes = leading_components(logged - centre, len(signal), int(rng.integers(2**32)), iterations=1)
        # A rotation changes no distance, and this one makes each coordinate follow its own factor.
        axes = axes @ orthogonal_procrustes(scores, (factors - factors.mean(0)) * signal**0.5)[0]
        return new._replace(centre=centre, axes=axes.astype("f"))

    def unshrunk(self, z: Gaussian, xp: Any) -> Any:
        return z.mean * (self.resolved / xp.maximum(1 - z.var, 1e-4)) ** _UNSHRINKING

    def coordinates(self, z: Gaussian, batch: Any, xp: Any) -> tuple[Any, Any]:
        """Return the coordinates, and the root mean square distance by which each cell may be off."""
        logged = self._logged(self.unshrunk(z, xp) + self.shifts[batch], xp)
        points = (logged - self.centre) @ self.axes
        error = ((1 - xp.exp(-logged)) ** 2 @ self.loadings**2 * z.var).sum(1)  # by the delta method
        # Distant cells are noisier, so they are drawn in, to the root of their distance from the centre.
        divisor = ((points**2).sum(1) + error + 1e-12) ** 0.25
        return points / divisor[:, None], xp.sqrt(error) / divisor

    def reordered(self, order: np.ndarray) -> "Embedding":
        by_gene = ("intercepts", "centre")
        return Embedding(*(part if name in by_gene else part[..., order] for name, part in self._asdict().items()))

    def shift_for(self, factors: np.ndarray) -> np.ndarray:
        """Return the translation that leaves no mean difference between these cells and their mutual neighbours.

        A bias alone would assume that all batches hold the same cell types.
        """
        factors, shift = factors[:_MOVING], np.zeros_like(self.metric)
        target = self.landmarks * self.metric
        across, down = (min(_MUTUAL_NEIGHBOURS, len(cells)) - 1 for cells in (target, factors))
        for _ in range(_ALIGNMENT_STEPS):
            points = (factors + shift) * self.metric
            distance = (points**2).sum(1)[:, None] + (target**2).sum(1) - 2 * points @ target.T
            moving, fixed = np.nonzero(distance <= np.partition(distance, across, axis=1)[:, [across]])
            near = np.unique(fixed)
            limit = np.partition(distance[:, near], down, axis=0)[down]
            mutual = distance[moving, fixed] <= limit[np.searchsorted(near, fixed)]
            shift += (self.landmarks[fixed[mutual]] - factors[moving[mutual]] - shift).mean(0)
        return shift * np.float32(len(factors) / (len(factors) + _PSEUDO_CELLS))

    def _aligned(self, factors: np.ndarray, batch: np.ndarray, rng: np.random.Generator) -> "Embedding":
        """Align each batch with those before it, from the largest down."""
        sizes, shifts, order = (
            np.bincount(batch, minlength=len(self.shifts)),
            self.shifts.copy(),
            rng.permutation(len(batch)),
        )
        first, *others = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        factors, batch = factors[order], batch[order]
        done = batch == first
        for code in others:
            landmarks = (factors + shifts[batch])[done][:_LANDMARKS]
            shifts[code], done = (
                self._replace(landmarks=landmarks).shift_for(factors[batch == code]),
                done | (batch == code),
            )
        shifts -= (sizes @ shifts / sizes.sum()).astype("f")
        return self._replace(shifts=shifts, landmarks=(factors + shifts[batch])[: 2 * _LANDMARKS])

    def _logged(self, factors: Any, xp: Any) -> Any:
        # The cap is far above any real mean, and keeps the exponential finite.
        return xp.log(1 + _GAIN * xp.exp(xp.minimum(factors @ self.loadings.T + self.intercepts, 20)))


def _anchors(z: Gaussian, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the means of clusters around k-means++ seeds, which lie far enough apart to cover rare populations."""
    points = z.mean * weights
    nearest, distance = np.zeros(len(points), dtype=int), ((points - points[0]) ** 2).sum(1)
    for anchor in range(1, _ANCHORS):
        new = ((points - points[np.argmax(distance / rng.exponential(size=len(points)))]) ** 2).sum(1)
        nearest[new < distance], distance = anchor, np.minimum(new, distance)
    members = (nearest == np.resize(np.unique(nearest), _ANCHORS)[:, None]).astype("f")  # repeated if there are few
    return np.array([members @ values for values in z]) / members.sum(1, keepdims=True)

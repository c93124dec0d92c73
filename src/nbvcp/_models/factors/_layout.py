"""From placed cells to the embedding that users see: shifted, turned into coordinates, and moved, batch by batch."""

from typing import NamedTuple

import numpy as np

from ..._integration import BatchMap, Space
from ..._math._clusters import members_of
from ._embedding import Embedding, resolved_share, unshrunk
from ._inference import State
from ._state import Gaussian

# Factors are weighted by their signal to this power: 0 would let noisy ones in, and 1/2 leaves only the strongest.
_WEIGHT_POWER = 0.35
_CELLS_FOR_AXES = 3000  # more turn no axis
_CELLS_JUDGED = 1000  # to tell whether new cells need aligning


class Cells(NamedTuple):
    """Placed cells."""

    z: Gaussian
    batch: np.ndarray
    above_floor: np.ndarray  # those that are not near-empty barcodes, which have no say in any map

    def by_batch(self, n_batches: int) -> list[np.ndarray]:
        """Return the rows of each batch's cells that have a say."""
        return members_of(np.where(self.above_floor, self.batch, -1), n_batches)


class Layout(NamedTuple):
    """All that gives a placed cell its coordinates."""

    typical_share: np.ndarray  # of each factor's variance that the fitted cells resolved
    weights: np.ndarray  # of the factors, while batches are matched
    embedding: Embedding
    batch_map: BatchMap

    @classmethod
    def of(
        cls, cells: Cells, state: State, subsample: np.ndarray, earlier: np.ndarray | None, rng: np.random.Generator
    ) -> Layout:
        """Match the batches, and find the axes in the `subsample` of the cells."""
        typical_share = resolved_share(state.z).mean(0)
        weights = (state.signal + np.float32(1e-12)) ** _WEIGHT_POWER
        z = unshrunk(cells.z, typical_share)
        members = cells.by_batch(cells.batch.max() + 1)
        space = Space(weights, state.w.mean)
        batch_map, landmarks = BatchMap.empty(len(weights)).translated(z.mean, members, space, rng, earlier)
        rows = rng.permutation(subsample)[:_CELLS_FOR_AXES]
        shifted = z.mean[rows] + batch_map.shift[cells.batch[rows]]
        embedding = Embedding.of(shifted, state.w.mean, state.signal, int(rng.integers(2**32)))
        return cls(typical_share, weights, embedding, batch_map)._settled(cells, landmarks, rng)

    def with_new_batches(self, cells: Cells, n_batches: int, rng: np.random.Generator) -> Layout:
        """Align the batches that the map lacks with those that it has, which stay where they are."""
        members = cells.by_batch(n_batches)[len(self.batch_map.family) :]
        factors = unshrunk(cells.z, self.typical_share).mean
        space = Space(self.weights, self.embedding.coefficients)
        batch_map, landmarks = self.batch_map.translated(factors, members, space, rng)
        return self._replace(batch_map=batch_map)._settled(cells, landmarks, rng)

    def holds(self, cells: Cells, rng: np.random.Generator) -> bool:
        """Tell whether these cells look like the fitted ones as they are."""
        rows = rng.permutation(np.flatnonzero(cells.above_floor))[:_CELLS_JUDGED]
        if not len(rows):
            return True
        return self.batch_map.holds(unshrunk(cells.z.at(rows), self.typical_share).mean, self.weights)

    def coordinates(self, z: Gaussian, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the corrected coordinates, and their uncertainty."""
        points, uncertainty = self.uncorrected(z, self.batch_map.shift[batch])
        self.batch_map.correct(points, members_of(batch, len(self.batch_map.family)))
        return points, uncertainty

    def uncorrected(self, z: Gaussian, shift: np.ndarray | float = 0) -> tuple[np.ndarray, np.ndarray]:
        z = unshrunk(z, self.typical_share)
        z.mean[:] += shift
        return self.embedding.coordinates(z)

    def reordered(self, order: np.ndarray) -> Layout:
        """Put the factors into another order."""
        return Layout(
            self.typical_share[order],
            self.weights[order],
            self.embedding.reordered(order),
            BatchMap(*(part[:, order] if part.ndim == 2 else part for part in self.batch_map)),
        )

    def stored(self) -> dict[str, dict[str, np.ndarray]]:
        """Return the two fields of a fit that hold it."""
        of_factors = {"typical_share": self.typical_share, "weights": self.weights}
        return {"embedding": of_factors | self.embedding._asdict(), "batch_map": self.batch_map._asdict()}

    @classmethod
    def read(cls, embedding: dict[str, np.ndarray], batch_map: dict[str, np.ndarray]) -> Layout:
        axes = Embedding(*(embedding[name] for name in Embedding._fields))
        return cls(embedding["typical_share"], embedding["weights"], axes, BatchMap(**batch_map))

    def _settled(self, cells: Cells, landmarks: np.ndarray, rng: np.random.Generator) -> Layout:
        points, _ = self.uncorrected(cells.z.at(landmarks), self.batch_map.shift[cells.batch[landmarks]])
        return self._replace(batch_map=self.batch_map.settled(points, self.weights, rng))

"""How unlike the reference each projected cell is.

Known cells are about as far from the reference's cells as those are from one another, and as they are from their own
companions. Novelty is the log of that ratio, and rises further with molecules that the nearest reference cells do not
predict. One cell's value is noisy, so it is averaged with those of its companions, in a subsample of the query.
"""

import math

import numpy as np

from ..._counts import Counts, rounded_up
from ..._math._clusters import even_clusters, group_means, membership
from ..._math._neighbours import Neighbours
from ..._math._predictor import log_rates
from ..._models import Factors
from ._atlas import NEIGHBOURS, Atlas, Surroundings
from ._index import Index

_SUBSAMPLE = 4000  # a population of 0.3% still has a neighbourhood of its own in it
_SPARSEST = 2  # times a known cell's spacing: companions that are farther off than this are of other types
_SHARE_OF_NOISE = 0.4  # that lies between neighbours, at the least, in real data
_CLOSEST = 0.75  # of the usual distance; a cell that is closer still must not hide its companions' novelty
_POOL_CELLS = 12  # whose counts are summed, since one cell's bursts would pass for markers
_MOST_POOLS = 256  # each is a dense row of all genes
_PSEUDO_COUNT = 3  # in such a pool
_WEIGHT_OF_COUNTS = 3  # with more, a stimulated cell is as novel as a missing type
# Novelty that most of a query's cells share may be their batch's. So much is forgiven if the batch was aligned, and so
# much if it was left in place although it expresses the same genes as some of the reference.
_MOST_IF_ALIGNED = 0.3
_MOST_IF_SAME_GENES = 0.6


class Novelty:
    """Scores the cells of one query."""

    def __init__(
        self, query: Factors, counts: Counts, reference_families: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._query = query
        rows = np.sort(rng.permutation(np.flatnonzero(query.cells_above_floor()))[:_SUBSAMPLE])
        self._subsample = query.subset(rows)
        self._companions = Index(self._subsample.coordinates, rng)
        n_pools = min(math.ceil(len(rows) / _POOL_CELLS), _MOST_POOLS)
        self._pool = even_clusters(self._subsample.coordinates, n_pools, rng)
        block = rounded_up(counts.take(rows))
        self._observed = (membership(self._pool) @ block).toarray()[:, query.fitted]
        batch_map = query.layout.batch_map
        # New batches that match only one another have not been aligned with the reference.
        aligned = np.isin(batch_map.family, reference_families) & batch_map.matched
        allowance = np.select([aligned, batch_map.same_genes], [_MOST_IF_ALIGNED, _MOST_IF_SAME_GENES], 0)
        self._aligned = aligned[self._subsample.batch_codes]
        self._allowance = allowance[self._subsample.batch_codes]

    def of_subsample(self, atlas: Atlas) -> np.ndarray:
        """Return the raw scores of the subsample, which `of_cells` averages."""
        subsample = self._subsample
        found = atlas.index.nearest(subsample.coordinates, NEIGHBOURS)
        around = atlas.surroundings(*found)
        companions = self._companions.nearest(subsample.coordinates, NEIGHBOURS + 1)
        usual = _usual_distance(around, subsample.uncertainty, companions)
        # The local correction can pull a new type towards the nearest known one, so the distance before it counts too.
        before = atlas.surroundings(*atlas.index.nearest(subsample.translated_coordinates(), NEIGHBOURS))
        of_distance = (_log_ratio(around.distance, usual) + _log_ratio(before.distance, usual)) / 2
        of_counts = self._unexpected(atlas.factors[found.indices].mean(1))[self._pool]
        scores = of_distance + _WEIGHT_OF_COUNTS * of_counts
        for allowance in np.unique(self._allowance):
            cells = self._allowance == allowance
            scores[cells] -= np.clip(np.median(scores[cells]), 0, allowance)
        return scores

    def of_cells(self, rows: slice, around: Surroundings, of_subsample: np.ndarray) -> np.ndarray:
        """Return the novelty of these cells."""
        uncertainty = self._query.uncertainty[rows]
        companions = self._companions.nearest(self._query.coordinates[rows], NEIGHBOURS + 1)
        own = _log_ratio(around.distance, _usual_distance(around, uncertainty, companions))
        # A cell far from the reference is also far from its companions, as far as noise goes.
        reach = np.maximum(_SPARSEST * _known_spacing(around, uncertainty), around.distance)
        near = companions.squared_distance <= reach[:, None]
        return (own + np.vecdot(near, of_subsample[companions.indices])) / (1 + near.sum(1))

    def _unexpected(self, predicting: np.ndarray) -> np.ndarray:
        """Return the root of each pool's share of log counts that lie far above what the factors `predicting` give."""
        subsample = self._subsample
        size = subsample.relative_capture.astype(np.float32)
        cells = np.bincount(self._pool)
        scale = np.minimum(_POOL_CELLS / cells, 1).astype(np.float32)  # so that a large pool is no more surprising
        coefficients = subsample.coefficients[subsample.fitted]
        log_size = np.log(np.bincount(self._pool, size) * scale)
        expected = np.exp(log_rates(group_means(self._pool, predicting, size), coefficients, log_size))
        observed = self._observed.astype(np.float32) * scale[:, None]
        aligned = np.bincount(self._pool, self._aligned) > cells / 2
        if aligned.any():
            expected[aligned] *= _shared_change(observed[aligned], expected[aligned])
        excess = np.maximum(np.log((observed + _PSEUDO_COUNT) / (expected + _PSEUDO_COUNT)) - 1, 0)
        return np.sqrt(excess.sum(1) / (np.log1p(observed / _PSEUDO_COUNT).sum(1) + 1))


def _shared_change(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the fold by which each gene is raised in most pools, as by a kit or a stimulus."""
    return np.maximum(np.median((observed + 1) / (expected + 1), axis=0), 1)


def _known_spacing(around: Surroundings, uncertainty: np.ndarray) -> np.ndarray:
    """Return the squared distance that known cells as shallow as these would have to the reference."""
    return np.maximum(around.spacing, around.noise) + np.maximum(uncertainty**2 - around.noise, 0)


def _usual_distance(around: Surroundings, uncertainty: np.ndarray, companions: Neighbours) -> np.ndarray:
    """Return the mean of the reference's spacing and the query's."""
    most = _SPARSEST * _known_spacing(around, uncertainty)
    others = companions.squared_distance[:, 1:]  # the first is the cell itself, if that is in the subsample
    own_spacing = np.minimum(others.mean(1), most) if others.shape[1] else most
    # Where few factors matter, cells lie far closer together than their noise, and chance would look like novelty.
    return np.maximum((around.spacing + own_spacing) / 2, _SHARE_OF_NOISE * (uncertainty**2 + around.noise))


def _log_ratio(distance: np.ndarray, usual: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(distance / (usual + 1e-9), _CLOSEST))

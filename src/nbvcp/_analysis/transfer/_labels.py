"""Labels by a vote of the reference's nearest cells, unless a cell is novel."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from ..._base._fields import Record, stored
from ..._counts import Counts, even_slices, serial_blas
from ..._math._neighbours import Neighbours
from ..._models import Factors, Labels
from ._atlas import NEIGHBOURS, Atlas
from ._novelty import Novelty

UNKNOWN = "unknown"
NOVEL = 0.55  # known types stay under this, across kits and stimuli, and a missing lineage lies above it
_VOTERS = 30  # farther ones have next to no weight
_SOFTNESS = 0.15  # a vote fades by e for each such share of the nearest's squared distance, so rare types can win
_CELLS_AT_ONCE = 100_000  # bounds the memory of their neighbours


@dataclass(frozen=True, kw_only=True)
class Transfer(Record):
    """What is written for the query's cells."""

    novelty: np.ndarray = stored("obs")

    @property
    def novel(self) -> np.ndarray:
        return self.novelty > NOVEL


@dataclass(frozen=True, kw_only=True)
class Labelled(Transfer):
    """The same, where labels were asked for."""

    label: pd.Categorical = stored("obs")
    label_confidence: np.ndarray = stored("obs")


def transfer(query: Factors, counts: Counts, reference: Factors, labels: Labels | None) -> Transfer:
    """Score the query's cells and, given the reference's `labels` with -1 for none, label them."""
    usable = reference.cells_above_floor()
    if np.count_nonzero(usable) < 2:  # a slice so small has no spacing to judge by
        return Transfer(novelty=np.full(len(query.coordinates), np.nan))
    rng = np.random.default_rng(0)
    with serial_blas():
        novelty = Novelty(query, counts, reference.layout.batch_map.family, rng)
        if labels is None or (labels.codes[usable] >= 0).all():
            return _compared(query, novelty, Atlas(reference, np.flatnonzero(usable), rng), labels)
        # A cell that is only like unlabelled ones is not novel, and yet has no label.
        of_all = _compared(query, novelty, Atlas(reference, np.flatnonzero(usable), rng), None)
        labelled = Atlas(reference, np.flatnonzero(usable & (labels.codes >= 0)), rng)
        return _compared(query, novelty, labelled, labels).changed(novelty=of_all.novelty)


def _compared(query: Factors, novelty: Novelty, atlas: Atlas, labels: Labels | None) -> Transfer:
    n_cells = len(query.coordinates)
    scores = np.empty(n_cells, np.float32)
    codes = np.empty(n_cells, np.int64)
    confidence = np.empty(n_cells, np.float32)
    of_subsample = novelty.of_subsample(atlas)
    for rows in even_slices(n_cells, _CELLS_AT_ONCE):
        found = atlas.index.nearest(query.coordinates[rows], NEIGHBOURS if labels is None else _VOTERS)
        scores[rows] = novelty.of_cells(rows, atlas.surroundings(*found), of_subsample)
        if labels is not None:
            codes[rows], confidence[rows] = _vote(found, labels.codes[atlas.rows], len(labels.names))
    result = Transfer(novelty=scores)
    if labels is None:
        return result
    names = list(dict.fromkeys([*labels.names, UNKNOWN]))
    codes[result.novel] = names.index(UNKNOWN)
    confidence[result.novel] = 0
    return Labelled(novelty=scores, label=pd.Categorical.from_codes(codes, names), label_confidence=confidence)


def _vote(found: Neighbours, codes: np.ndarray, n_labels: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's winning label, and that label's share of the votes."""
    n_cells, n_voters = found.indices.shape
    # The third nearest sets the scale, so that no single cell decides, not even a copy of the query's.
    scale = found.squared_distance[:, [min(2, n_voters - 1)]] + np.float32(1e-9)
    weights = np.exp(-np.maximum(found.squared_distance / scale - 1, 0) / _SOFTNESS)
    weights /= weights.sum(1, keepdims=True)
    indptr = np.arange(n_cells + 1) * n_voters
    votes = sparse.csr_array((weights.ravel(), codes[found.indices].ravel(), indptr), shape=(n_cells, n_labels))
    votes.sum_duplicates()
    share = np.maximum.reduceat(votes.data, votes.indptr[:-1])
    winners = np.flatnonzero(votes.data == np.repeat(share, np.diff(votes.indptr)))
    first_winners = winners[np.searchsorted(winners, votes.indptr[:-1])]  # of each cell, in case of a tie
    return votes.indices[first_winners], np.minimum(share, 1)

"""The record of depth, and the test of whether it still describes a matrix.

Totals outlive the genes that they were summed over, so after slicing they cannot simply be compared. Each cell
therefore also keeps one of its counts, with that gene's ID, as a spot check.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from .._base._fields import Record, private, stored
from .._counts import Statistics
from ._resampling import draw_seeds

# A spot check is a 32-bit ID and the low bits of a count. Together they are exact in a float64.
_COUNT_RANGE = 2**20
MIXED_GENES = -1  # the `gene_set` of samples that were summed over different genes and then joined
# Such samples compare best by their totals over the genes that they share. The old totals are better only if nearly all
# cells have since lost many molecules: if the cell at this percentile has kept less than this share.
_FULLEST_PERCENTILE = 99
_MOST_KEPT = 0.9


@dataclass(frozen=True, kw_only=True)
class Depth(Record):
    """Which matrix and which genes were summed, each cell's total, and the depth to which cells are brought."""

    layer: str | None
    gene_set: int  # identifies all the genes that were summed, whichever of them are left
    estimated: bool = False  # whether the totals were scaled up for genes that the matrix never had
    mask_lost: bool = False  # whether features were left out, and `concat` has dropped the record of which
    total: np.ndarray = stored("obs")
    reference: np.ndarray = stored("obs", "{key}_reference_depth")
    spot_check: np.ndarray = private("obs")
    gene_id: np.ndarray = private("var", optional=True)  # 0 for features that were not summed
    seed: np.ndarray = private("obs", optional=True)  # with `gene_seed`, it decides each draw of `resampled`
    gene_seed: np.ndarray = private("var", optional=True)

    @classmethod
    def of(cls, statistics: Statistics, layer: str | None, gene_id: np.ndarray) -> Self:
        """Record the totals that a pass has found. The reference is still to be chosen."""
        usable_id = np.where(_is_unique(gene_id), gene_id, 0)
        check = usable_id[statistics.spot_column] * _COUNT_RANGE + statistics.spot_count % _COUNT_RANGE
        check = np.where(statistics.spot_count > 0, check, 0)
        return cls(layer=layer, gene_set=gene_set(gene_id), total=statistics.totals, spot_check=check, gene_id=gene_id)

    @property
    def genes(self) -> np.ndarray:
        """The mask of the features that were summed."""
        return self.gene_id > 0

    @property
    def ratio(self) -> np.ndarray:
        """The factor q that takes each cell to the reference depth."""
        return self.reference / np.maximum(self.total, 1)

    @property
    def has_all_genes(self) -> bool:
        return gene_set(self.gene_id) == self.gene_set

    def at(self, reference: float) -> Self:
        """Set the reference depth."""
        return self.changed(reference=np.full(len(self.total), float(reference)))

    def seeded(self, rng: np.random.Generator) -> Self:
        seed, gene_seed = draw_seeds(rng, self.total, len(self.gene_id), "resampled")
        return self.changed(seed=seed, gene_seed=gene_seed)

    def checked_columns(self) -> np.ndarray:
        """Return the column of each cell's spot check, or -1 if that gene is gone."""
        usable = np.flatnonzero(self.genes & _is_unique(self.gene_id))
        position = pd.Index(self.gene_id[usable]).get_indexer(self.spot_check // _COUNT_RANGE)
        return np.append(usable, -1)[position]  # a missing gene's position is -1, which picks the appended -1

    def describes(self, statistics: Statistics) -> bool:
        """Tell whether a pass that looked up the `checked_columns` has found the counts that were recorded."""
        gene_is_gone = self.checked_columns() < 0
        same_count = statistics.looked_up % _COUNT_RANGE == self.spot_check % _COUNT_RANGE
        if not (gene_is_gone | same_count).all():
            return False
        if self.has_all_genes:
            return bool((statistics.totals == self.total).all())
        if (statistics.totals > self.total).any():
            return False
        if self.gene_set == MIXED_GENES:
            kept = statistics.totals / np.maximum(self.total, 1)
            return bool(np.percentile(kept, _FULLEST_PERCENTILE) < _MOST_KEPT)
        return True

    def with_dropped(self, record: Depth, at_hand: np.ndarray) -> Self:
        """Add the genes that were dropped since an earlier record, whose other genes have the totals `at_hand`."""
        total = self.total + record.total - at_hand
        if record.gene_set == MIXED_GENES:
            return self.changed(total=total, gene_set=MIXED_GENES)
        dropped_genes = record.gene_set - gene_set(record.gene_id)
        return self.changed(total=total, gene_set=self.gene_set + dropped_genes)


def gene_ids(names: pd.Index, mask: np.ndarray) -> np.ndarray:
    """Return a positive 32-bit hash of each name in `mask`, and 0 for the others."""
    hashes = pd.util.hash_array(names.to_numpy(dtype=object), categorize=False)
    positive = (1 + hashes % np.uint64(2**32 - 1)).astype(np.int64)
    return np.where(mask, positive, 0)


def gene_set(gene_id: np.ndarray) -> int:
    """Identify a set of genes, in any order. Being a sum, it can be added to and subtracted from."""
    return int(gene_id.sum())


def _is_unique(gene_id: np.ndarray) -> np.ndarray:
    """Mark the IDs that occur once. Genes that share a name cannot be told apart after slicing."""
    return ~pd.Index(gene_id).duplicated(keep=False)

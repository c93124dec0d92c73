"""Which genes make the embedding, and which cells the loadings are fitted on."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._counts import Counts, Summary
from ..._math._elementary import f32, vectorised

_GENES = 2000  # half or twice as many find the same neighbours
_PEARSON_R = f32(100)  # the customary shape for Pearson residuals
_ENOUGH_CELLS = 30  # in which a gene is detected, for its variance to count in full
_LEAST_CELLS = 3  # and for it to count at all
_DEPTH_STEPS = 32  # groups of cells, over which the zeros' residuals are summed

# The columns of a table with a row for each gene, whose sums then share a line of the cache.
_EXCESS = 0  # of the counts' squared residuals, over those that zeros would have
_SURPRISE = 1  # the squared residuals of counts above 1, since single molecules are mostly noise
_DETECTED = 2
_MOLECULES = 3


class Selection(NamedTuple):
    """The subsample of cells, the embedding's genes, and each gene's mean count in the cells above the floor."""

    rows: np.ndarray
    in_embedding: np.ndarray
    mean: np.ndarray


def select(
    counts: Counts,
    size: np.ndarray,
    above_floor: np.ndarray,
    share: np.ndarray,
    most_cells: int,
    rng: np.random.Generator,
) -> Selection:
    """Choose them. `share` is each gene's count at a size of 1, and is 0 for features that may not be chosen."""
    n_cells = int(above_floor.sum())
    share = share.astype(np.float32)
    size = size.astype(np.float32)
    table = counts.reduce(partial(_gene_sums, share=share, limit=n_cells), size, above_floor).sums["genes"]
    in_embedding = _best_genes(table, size[above_floor], share)
    rows = np.flatnonzero(above_floor)
    if n_cells > most_cells:
        # Half of the weight is even. For the rest each gene shares out one vote, by how surprising its counts are, so
        # a rare population gets as many votes as it has markers.
        vote = np.where(in_embedding, 1 / np.maximum(table[:, _SURPRISE], n_cells), 0).astype(np.float32)
        votes = counts.reduce(partial(_votes, share=share, limit=n_cells, vote=vote), size).cells["votes"][above_floor]
        weight = 1 / n_cells + votes / max(votes.sum(), 1e-9)
        arrival = rng.exponential(size=n_cells) / weight  # the first to arrive are a weighted draw without replacement
        rows = np.sort(rows[np.argsort(arrival)[:most_cells]])
    return Selection(rows, in_embedding, table[:, _MOLECULES] / n_cells)


def _best_genes(table: np.ndarray, size: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Mark the genes whose Pearson residuals vary most, and after them well-measured ones, for faint signals."""
    n_cells = len(size)
    depth_steps = np.array_split(np.sort(size), min(n_cells, _DEPTH_STEPS))
    expected = np.outer([step.mean() for step in depth_steps], share)
    of_zeros = (expected / (1 + expected / _PEARSON_R)).mean(0)
    variance = table[:, _EXCESS] / n_cells + of_zeros
    trust = np.minimum(table[:, _DETECTED] / _ENOUGH_CELLS, 1)
    well_measured = np.minimum(share, 1) / 2
    score = trust * np.maximum(variance - 1, 0) + well_measured

    usable = np.flatnonzero((table[:, _DETECTED] >= min(_LEAST_CELLS, n_cells)) & (share > 0))
    ranked = usable[np.argsort(-score[usable], kind="stable")]
    chosen = np.zeros(len(share), dtype=bool)
    chosen[ranked[:_GENES]] = True
    return chosen


def _gene_sums(
    block: sparse.csr_array, size: np.ndarray, above_floor: np.ndarray, *, share: np.ndarray, limit: int
) -> Summary:
    table = np.zeros((len(share), _MOLECULES + 1))
    _add_residuals(block.data, block.indices, block.indptr, size, above_floor, share, f32(limit), table)
    return Summary({}, {"genes": table})


def _votes(block: sparse.csr_array, size: np.ndarray, *, share: np.ndarray, limit: int, vote: np.ndarray) -> Summary:
    return Summary({"votes": _count_votes(block.data, block.indices, block.indptr, size, share, f32(limit), vote)}, {})


@vectorised
def _squared_residuals(count: np.float32, mean: np.float32, limit: np.float32) -> tuple[np.float32, np.float32]:
    """Return a count's clipped squared Pearson residual, and what it would be for a zero."""
    precision = f32(1) / (mean * (f32(1) + mean / _PEARSON_R) + f32(1e-12))
    return min((count - mean) * (count - mean) * precision, limit), mean * mean * precision


@vectorised
def _add_residuals(
    data: np.ndarray,
    genes: np.ndarray,
    indptr: np.ndarray,
    size: np.ndarray,
    above_floor: np.ndarray,
    share: np.ndarray,
    limit: np.float32,
    table: np.ndarray,
) -> None:
    for cell in range(len(size)):
        if not above_floor[cell]:
            continue
        for entry in range(np.uint32(indptr[cell]), np.uint32(indptr[cell + 1])):
            gene = np.uint32(genes[entry])
            count = f32(data[entry])
            seen, at_zero = _squared_residuals(count, size[cell] * share[gene], limit)
            table[gene, _EXCESS] += seen - at_zero
            table[gene, _SURPRISE] += seen * f32(count > 1)  # a branch could not be predicted
            table[gene, _DETECTED] += 1
            table[gene, _MOLECULES] += data[entry]


@vectorised
def _count_votes(
    data: np.ndarray,
    genes: np.ndarray,
    indptr: np.ndarray,
    size: np.ndarray,
    share: np.ndarray,
    limit: np.float32,
    vote: np.ndarray,
) -> np.ndarray:
    votes = np.zeros(len(size))
    for cell in range(len(size)):
        total = f32(0)
        for entry in range(np.uint32(indptr[cell]), np.uint32(indptr[cell + 1])):
            gene = np.uint32(genes[entry])
            count = f32(data[entry])
            seen, _ = _squared_residuals(count, size[cell] * share[gene], limit)
            total += vote[gene] * seen * f32(count > 1)  # a branch could not be predicted
        votes[cell] = total
    return votes

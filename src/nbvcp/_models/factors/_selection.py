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
_SUMS = ("excess", "surprise", "detected", "molecules")


class Selection(NamedTuple):
    """The sample of cells, the embedding's genes, and each gene's mean count in the real cells."""

    rows: np.ndarray
    in_embedding: np.ndarray
    mean: np.ndarray


def select(
    counts: Counts, size: np.ndarray, real: np.ndarray, share: np.ndarray, most_cells: int, rng: np.random.Generator
) -> Selection:
    """Choose them. `share` is each gene's count at a size of 1, and is 0 for features that may not be chosen."""
    n_cells = int(real.sum())
    share = share.astype(np.float32)
    size = size.astype(np.float32)
    table = counts.reduce(partial(_gene_sums, share=share, limit=n_cells), size, real).sums["genes"]
    sums = dict(zip(_SUMS, table.T, strict=True))
    depth_steps = np.array_split(np.sort(size[real]), min(n_cells, _DEPTH_STEPS))
    expected = np.outer([step.mean() for step in depth_steps], share)
    variance = sums["excess"] / n_cells + (expected / (1 + expected / _PEARSON_R)).mean(0)
    # Variable genes come first, and then well-measured ones, which carry faint signals best.
    score = np.maximum(variance - 1, 0) * np.minimum(sums["detected"] / _ENOUGH_CELLS, 1) + np.minimum(share, 1) / 2
    usable = np.flatnonzero((sums["detected"] >= min(_LEAST_CELLS, n_cells)) & (share > 0))
    in_embedding = np.zeros(len(share), dtype=bool)
    in_embedding[usable[np.argsort(-score[usable], kind="stable")[:_GENES]]] = True
    rows = np.flatnonzero(real)
    if n_cells > most_cells:
        # Half of the weight is even. For the rest each gene shares out one vote, by how surprising its counts are, so
        # a rare population gets as many votes as it has markers.
        vote = (in_embedding / np.maximum(sums["surprise"], n_cells)).astype(np.float32)
        votes = counts.reduce(partial(_votes, share=share, limit=n_cells, vote=vote), size).cells["votes"][real]
        weight = 1 / n_cells + votes / max(votes.sum(), 1e-9)
        rows = np.sort(rows[np.argsort(rng.exponential(size=n_cells) / weight)[:most_cells]])
    return Selection(rows, in_embedding, sums["molecules"] / n_cells)


def _gene_sums(
    block: sparse.csr_array, size: np.ndarray, real: np.ndarray, *, share: np.ndarray, limit: int
) -> Summary:
    table = np.zeros((len(share), len(_SUMS)))
    _add_residuals(block.data, block.indices, block.indptr, size, real, share, f32(limit), table)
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
    real: np.ndarray,
    share: np.ndarray,
    limit: np.float32,
    table: np.ndarray,
) -> None:
    for cell in range(len(size)):
        if not real[cell]:
            continue
        for entry in range(np.uint32(indptr[cell]), np.uint32(indptr[cell + 1])):
            gene = np.uint32(genes[entry])
            count = f32(data[entry])
            seen, at_zero = _squared_residuals(count, size[cell] * share[gene], limit)
            table[gene, 0] += seen - at_zero  # in the order of `_SUMS`
            table[gene, 1] += seen * f32(count > 1)  # single molecules are mostly noise
            table[gene, 2] += 1
            table[gene, 3] += data[entry]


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
            total += vote[gene] * _squared_residuals(count, size[cell] * share[gene], limit)[0] * f32(count > 1)
        votes[cell] = total
    return votes

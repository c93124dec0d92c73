"""Which genes get loadings, and which cells those are fitted on."""

from functools import partial

import numpy as np
from scipy import sparse

from ..._counts import Counts, Summary, per_entry, with_values

_GENES = 2000  # half or twice as many find the same neighbours
_PEARSON_R = 100  # the customary shape for Pearson residuals
_ENOUGH_CELLS, _LEAST_CELLS = 30, 3  # in which a gene is detected: for full credit, and for any
_DEPTH_STEPS = 32  # groups of cells, over which the zeros' residuals are summed


def select(
    counts: Counts, size: np.ndarray, real: np.ndarray, mean: np.ndarray, most_cells: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the sample and the columns of the genes. `mean` is NaN for features outside the fit."""
    n_cells, mean, size = int(real.sum()), np.nan_to_num(mean).astype("f"), size.astype("f")
    sums = counts.reduce(partial(_gene_sums, mean=mean, limit=n_cells), size, real).sums
    expected = np.outer([step.mean() for step in np.array_split(np.sort(size[real]), min(n_cells, _DEPTH_STEPS))], mean)
    variance = sums["excess"] / n_cells + (expected / (1 + expected / _PEARSON_R)).mean(0)
    # Variable genes come first, and then well-measured ones, which carry faint signals best.
    score = np.maximum(variance - 1, 0) * np.minimum(sums["detected"] / _ENOUGH_CELLS, 1) + np.minimum(mean, 1) / 2
    usable = np.flatnonzero((sums["detected"] >= min(_LEAST_CELLS, n_cells)) & (mean > 0))
    columns = np.sort(usable[np.argsort(-score[usable], kind="stable")[:_GENES]])
    rows = np.flatnonzero(real)
    if n_cells <= most_cells:
        return rows, columns
    # Half of the weight is even. For the rest each gene shares out one vote, by how surprising its counts are, so a
    # rare population gets as many votes as it has markers.
    vote = np.zeros(len(mean), "f")
    vote[columns] = 1 / np.maximum(sums["surprise"][columns], n_cells)
    votes = counts.reduce(partial(_votes, mean=mean, limit=n_cells, vote=vote), size).cells["votes"][real]
    weight = 1 / n_cells + votes / max(votes.sum(), 1e-9)
    return np.sort(rows[np.argsort(rng.exponential(size=n_cells) / weight)[:most_cells]]), columns


def _squared_residuals(block: sparse.csr_array, size: np.ndarray, mean: np.ndarray, limit: int) -> list[np.ndarray]:
    """Return the non-zeros' clipped squared Pearson residuals, and what they would be for a zero."""
    expected = per_entry(block, size) * mean[block.indices] + np.float32(1e-12)
    variance = expected * (1 + expected / _PEARSON_R)
    return [np.minimum((block.data.astype("f") - expected) ** 2 / variance, limit), expected**2 / variance]


def _gene_sums(block: sparse.csr_array, size: np.ndarray, real: np.ndarray, *, mean: np.ndarray, limit: int) -> Summary:
    block, size = (block, size) if real.all() else (block[real], size[real])
    seen, at_zero = _squared_residuals(block, size, mean, limit)
    # Single molecules are mostly noise.
    parts = {"excess": seen - at_zero, "surprise": seen * (block.data > 1), "detected": np.ones_like(seen)}
    ones = np.ones(len(size))
    return Summary({}, {name: ones @ with_values(block, values.astype(float)) for name, values in parts.items()})


def _votes(block: sparse.csr_array, size: np.ndarray, *, mean: np.ndarray, limit: int, vote: np.ndarray) -> Summary:
    seen, _ = _squared_residuals(block, size, mean, limit)
    return Summary({"votes": with_values(block, seen * (block.data > 1)) @ vote}, {})

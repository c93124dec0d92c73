"""A start for a mixture. EM hardly moves from its start, because a cell's own counts vouch for its component."""

from functools import partial

import numpy as np
from scipy import sparse

from ..._counts import Statistics, Summary, per_entry, rounded_up, with_values
from ..._math._components import principal_components
from ..._normalise._expected_log import expected_log
from ..._normalise._reference import default_reference_depth, depth_floor

_SAMPLE, _PER_COMPONENT = 5000, 100  # cells in all, or for each component if that is more
_LEAST_DIMENSIONS = 20
_STARTS, _REFINEMENTS = 10, 10
_PSEUDO_CELLS = 10  # average cells' worth of molecules, with which each component leans towards the overall mean
_PSEUDO_COUNT = 0.05  # as in the prior on r
SETTLED = 0.005  # components have converged when a round moves less than this share of the cells


def first_components(statistics: Statistics, n_components: int, rng: np.random.Generator) -> np.ndarray:
    """Return a component for each cell, from compositions that are found on a sample."""
    counts, totals = statistics.counts, statistics.totals
    genes = (statistics.mask & (statistics.histogram.gene_sums(len(statistics.mask)) > 0))[: counts.shape[1]]
    if n_components > np.count_nonzero(totals):
        raise ValueError(f"`n_components` is {n_components}, but only {np.count_nonzero(totals)} cells have molecules.")
    if n_components == 1:
        return np.zeros(len(totals), dtype=np.int64)
    candidates = np.flatnonzero(totals >= min(depth_floor(totals), np.sort(totals)[-n_components]))
    rows = np.sort(rng.permutation(candidates)[: max(_SAMPLE, _PER_COMPONENT * n_components)])
    search = partial(_search, genes=genes, n_components=n_components, seed=int(rng.integers(2**32)))
    table = np.zeros((len(genes), n_components))
    table[genes] = counts.on_rows(search, rows)
    return counts.reduce(lambda block: Summary({"best": (block @ table).argmax(1)}, {})).cells["best"]


def _search(block: sparse.csr_array, *, genes: np.ndarray, n_components: int, seed: int) -> np.ndarray:
    """Return the log composition of each component: genes × components."""
    from sklearn.cluster import KMeans

    block = rounded_up(block)[:, genes]
    totals = np.maximum(block.sum(1), 1)
    values = with_values(block, expected_log(block, default_reference_depth(totals) / totals))
    scores = principal_components(values, max(_LEAST_DIMENSIONS, n_components), seed)
    scores += np.random.default_rng(seed).normal(0, 1e-3, scores.shape)  # identical cells would leave clusters empty
    lengths = np.linalg.norm(scores, axis=1, keepdims=True)
    # Drawing distant cells in keeps one varied population from taking most of the components.
    scores /= np.maximum(lengths, np.median(lengths))
    labels = KMeans(n_components, n_init=_STARTS, random_state=seed).fit_predict(scores)
    return _refine(block.astype(np.float32), labels, n_components)


def _refine(block: sparse.csr_array, labels: np.ndarray, n_components: int) -> np.ndarray:
    """Move cells between multinomials, judging each with its own counts left out."""
    totals, cells = block.sum(1), np.arange(len(labels))
    prior = (_PSEUDO_COUNT + _PSEUDO_CELLS * block.mean(0))[:, None]
    for _ in range(_REFINEMENTS):
        members = np.eye(n_components, dtype=np.float32)[labels]
        molecules = block.T @ members + prior
        sizes = molecules.sum(0, dtype=float)
        log_composition = np.log(molecules / sizes)
        fits = block @ log_composition.astype(np.float32)
        others = np.maximum(molecules[block.indices, per_entry(block, labels)] - block.data, _PSEUDO_COUNT)
        fits[cells, labels] = with_values(block, block.data * np.log(others)).sum(1)
        fits[cells, labels] -= totals * np.log(sizes[labels] - totals)
        previous, labels = labels, (fits + np.log(1 + members.sum(0))).argmax(1)
        if (labels != previous).mean() < SETTLED:
            break
    return log_composition

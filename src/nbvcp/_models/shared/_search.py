"""A start for a mixture. EM hardly moves from its start, because a cell's own counts vouch for its component."""

from functools import partial

import numpy as np
from scipy import sparse

from ..._counts import Statistics, Summary, per_entry, rounded_up, with_values
from ..._math._components import principal_components
from ..._normalise._expected_log import expected_log
from ..._normalise._reference import default_reference_depth, depth_floor

# The search takes so many cells in all, or for each component if that is more, which bounds its cost.
_SUBSAMPLE = 5000
_PER_COMPONENT = 100
_LEAST_DIMENSIONS = 20  # principal components; with many clusters to find, there is one for each
_JITTER = 1e-3  # on their scores, since identical cells would leave clusters empty
_STARTS = 10  # of k-means, one of which often merges two populations and splits a third
_MOST_REFINEMENTS = 10  # the fit itself carries on from there
_PSEUDO_CELLS = 10  # average cells' worth of molecules, with which each component leans towards the overall mean
_PSEUDO_COUNT = 0.05  # as in the prior on r
SETTLED = 0.005  # components have converged when a round moves less than this share of the cells


def first_components(statistics: Statistics, n_components: int, rng: np.random.Generator) -> np.ndarray:
    """Return a component for each cell, from compositions that are found on a subsample."""
    counts = statistics.counts
    totals = statistics.totals
    if n_components > np.count_nonzero(totals):
        raise ValueError(f"`n_components` is {n_components}, but only {np.count_nonzero(totals)} cells have molecules.")
    if n_components == 1:
        return np.zeros(len(totals), dtype=np.int64)

    n_genes = counts.shape[1]
    genes = statistics.seen[:n_genes]  # without the remainder
    rows = _subsample(totals, n_components, rng)
    search = partial(_search, genes=genes, n_components=n_components, seed=int(rng.integers(2**32)))
    log_composition = np.zeros((n_genes, n_components))
    log_composition[genes] = counts.on_rows(search, rows)

    def likeliest(block: sparse.csr_array) -> Summary:
        return Summary({"component": (block @ log_composition).argmax(1)}, {})

    return counts.reduce(likeliest).cells["component"]


def _subsample(totals: np.ndarray, n_components: int, rng: np.random.Generator) -> np.ndarray:
    """Draw from the cells above the floor, lowered if need be to leave a cell for each component."""
    floor = min(depth_floor(totals), np.sort(totals)[-n_components])
    candidates = np.flatnonzero(totals >= floor)
    size = max(_SUBSAMPLE, _PER_COMPONENT * n_components)
    return np.sort(rng.permutation(candidates)[:size])


def _search(block: sparse.csr_array, *, genes: np.ndarray, n_components: int, seed: int) -> np.ndarray:
    """Return the log composition of each component: genes × components."""
    from sklearn.cluster import KMeans

    block = rounded_up(block)[:, genes]
    totals = np.maximum(block.sum(1), 1)
    ratio = default_reference_depth(totals) / totals
    log_counts = with_values(block, expected_log(block, ratio))
    scores = principal_components(log_counts, max(_LEAST_DIMENSIONS, n_components), seed)
    scores += np.random.default_rng(seed).normal(0, _JITTER, scores.shape)
    # Drawing distant cells in keeps one varied population from taking most of the components. On sorted blood
    # cells, the adjusted Rand index is 0.75 with this and 0.69 without.
    lengths = np.linalg.norm(scores, axis=1, keepdims=True)
    scores /= np.maximum(lengths, np.median(lengths))
    labels = KMeans(n_components, n_init=_STARTS, random_state=seed).fit_predict(scores)
    return _refine(block.astype(np.float32), labels, n_components)


def _refine(block: sparse.csr_array, labels: np.ndarray, n_components: int) -> np.ndarray:
    """Move cells between multinomials, judging each with its own counts left out."""
    totals = block.sum(1)
    cells = np.arange(len(labels))
    prior = (_PSEUDO_COUNT + _PSEUDO_CELLS * block.mean(0))[:, None]
    for _ in range(_MOST_REFINEMENTS):
        membership = np.eye(n_components, dtype=np.float32)[labels]
        molecules = block.T @ membership + prior  # genes × components
        component_totals = molecules.sum(0, dtype=float)
        log_composition = np.log(molecules / component_totals)
        log_likelihood = block @ log_composition.astype(np.float32)

        # A cell's own component is made of the other cells' molecules only.
        of_others = np.maximum(molecules[block.indices, per_entry(block, labels)] - block.data, _PSEUDO_COUNT)
        log_likelihood[cells, labels] = with_values(block, block.data * np.log(of_others)).sum(1)
        log_likelihood[cells, labels] -= totals * np.log(component_totals[labels] - totals)

        previous = labels
        log_prior = np.log(1 + membership.sum(0))
        labels = (log_likelihood + log_prior).argmax(1)
        if (labels != previous).mean() < SETTLED:
            break
    return log_composition

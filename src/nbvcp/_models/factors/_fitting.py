"""Everything that is fitted on the subsample of cells, in order."""

from typing import NamedTuple

import numpy as np

from ..._base import _messages as messages
from ..._counts import rounded_up
from ..._math._clusters import group_means, seeded_clusters
from .._interface import Problem
from ._all_genes import absorbed_dispersion, around_fitted_means, regress
from ._inference import State, fit_subsample, flat_genes
from ._selection import select
from ._start import principal_components
from ._state import Gaussian

_SUBSAMPLE = 10_000  # cells that the loadings are fitted on
_ANCHORS = 128  # from the best of which a cell starts; they also cover rare populations


class Genes(NamedTuple):
    """The arrays have a row for each gene of the fit."""

    w: Gaussian
    mean: np.ndarray
    dispersion: np.ndarray
    dispersion_sd: np.ndarray
    in_embedding: np.ndarray
    anchors: np.ndarray
    state: State  # of the embedding's genes
    subsample: np.ndarray  # its cells
    n_above_noise: int


def fit_genes(problem: Problem, size: np.ndarray) -> Genes:
    """Fit the embedding's genes and the factors together, and then all other genes on those factors."""
    statistics = problem.statistics
    mask = statistics.mask
    rng = problem.rng
    allowed = mask if problem.hints.allowed_genes is None else mask & problem.hints.allowed_genes
    rate = np.where(allowed, statistics.histogram.gene_sums(len(mask)) / size.sum(), 0)
    chosen = select(statistics.counts, size, problem.above_floor, rate, _SUBSAMPLE, rng)
    in_embedding = chosen.in_embedding[mask]
    mean = chosen.mean[mask]
    n_factors = _affordable(problem.plan.n_factors or 1, len(chosen.rows), int(in_embedding.sum()))
    columns = None if mask.all() else np.flatnonzero(mask)
    block = rounded_up(statistics.counts.take(chosen.rows, columns))
    log_size = np.log(size[chosen.rows]).astype(np.float32)
    of_embedding = block[:, in_embedding]
    scores, n_above_noise = principal_components(of_embedding, problem.totals[chosen.rows], n_factors, rng)
    state = fit_subsample(of_embedding, log_size, scores, problem.history, rng)

    # A gene that was never seen keeps no loadings, and the rate and the uncertainty of a fraction of a molecule.
    w = flat_genes(np.zeros(len(mean)), np.log(size[problem.above_floor]), n_factors)
    w.var[:, 0] = 1
    w.mean[in_embedding], w.var[in_embedding] = state.w
    others = (mean > 0) & ~in_embedding
    w.mean[others], w.var[others] = regress(block, others, log_size, state, rng)
    own, change = around_fitted_means(block, log_size, state.z.mean, w.mean)
    w.mean[others, 0] += change[others]
    own.dispersion[in_embedding] += absorbed_dispersion(of_embedding, state)

    cluster = seeded_clusters(state.z.mean * state.signal**0.5, _ANCHORS, rng)
    anchors = group_means(cluster, state.z.mean)
    return Genes(w, mean, own.dispersion, own.dispersion_sd, in_embedding, anchors, state, chosen.rows, n_above_noise)


def _affordable(n_factors: int, n_cells: int, n_genes: int) -> int:
    most = min(n_cells, n_genes) - 1
    if most < 1:
        raise ValueError(
            f"Factors need two cells and two genes that they express, but there are {n_cells} and {n_genes}."
        )
    if most < n_factors:
        messages.info(f"    fitting {most} factors, which is all that {n_cells:,} cells and {n_genes:,} genes allow")
    return min(most, n_factors)

"""Loadings and dispersions for all genes, given the factors that the embedding's genes have settled."""

import numpy as np
from scipy import sparse

from ..._base._fields import spread
from ..._counts import in_threads, open_counts, scan, with_values
from ..._math._clusters import even_clusters, group_means, membership, seeded_clusters
from ..._math._predictor import cell_terms, gene_terms
from .. import _dispersion
from ._inference import State, flat_genes, slabs
from ._likelihood import curvature_from
from ._priors import LoadingPrior
from ._state import WORKING_R, Gaussian
from ._steps import GeneSteps
from ._sums import Bands, bands

_POOLS = 256  # of similar cells, whose summed counts the other genes are regressed on; more keep no more of a marker
_POOLING_POWER = 0.25  # of a factor's signal, as its weight: low, so that weak factors get pools of their own
_ANCHORS = 16  # of pools, for the Hessians
_MOST_STEPS = 12  # which only the markers of tiny populations need
_SETTLED = 0.5  # nats: a step that gains less is shorter than the posterior's width
_BANDS = 32  # as wide as 0.15 for most genes, which adds 0.002 to a dispersion


def regress(
    block: sparse.csr_array, genes: np.ndarray, log_size: np.ndarray, state: State, rng: np.random.Generator
) -> Gaussian:
    """Return the coefficients of the chosen `genes`, under the prior that the embedding's genes have."""
    pool, anchor = _pools(state, rng)
    size = np.exp(log_size)
    log_pool_size = np.log(np.bincount(pool, size)).astype(np.float32)
    pooled = (membership(pool) @ block).astype(np.float32)
    counts = pooled.toarray("F").T[genes]  # genes × pools
    pool_factors = Gaussian.known(group_means(pool, state.z.mean, size))
    steps = GeneSteps.of(pool_factors, log_pool_size, anchor)
    w = flat_genes(counts.sum(1), log_pool_size, len(state.signal))
    gene_scale = np.ones(len(counts))

    def step(rows: np.ndarray) -> np.ndarray:
        prior = LoadingPrior(gene_scale[rows], state.prior.factor_scale)
        posterior, gain = steps.take(counts[rows], w.at(rows), prior.sd)
        w.mean[rows], w.var[rows] = posterior
        gene_scale[rows] = prior.with_genes_of(posterior).gene_scale
        return rows[gain > _SETTLED]

    moving = np.arange(len(counts))
    for _ in range(_MOST_STEPS):
        if not len(moving):
            break
        tasks = [moving[rows] for rows in slabs(len(moving), len(anchor))]
        moving = np.concatenate(list(in_threads(step, tasks)))
    return w


def _pools(state: State, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's pool, and each pool's anchor. The pools are numbered in the order of their anchors."""
    points = state.z.mean * state.signal**_POOLING_POWER
    pool = even_clusters(points, _POOLS, rng)
    anchor = seeded_clusters(group_means(pool, points), _ANCHORS, rng)
    order = np.argsort(anchor, kind="stable")
    return np.argsort(order)[pool], anchor[order]


def around_fitted_means(
    block: sparse.csr_array, log_size: np.ndarray, factors: np.ndarray, coefficients: np.ndarray
) -> tuple[_dispersion.Own, np.ndarray]:
    """Return each gene's dispersion around the cells' own means, and the change of intercept that centres those.

    A pool's mean is above that of its average cell, so intercepts that were fitted to pools are a little high.
    """
    cells = cell_terms(factors, log_size)
    genes = gene_terms(coefficients)
    histogram = scan(open_counts(block), np.ones(len(genes), dtype=bool), histogram=True).histogram
    seen = histogram.gene_sums(len(genes)) > 0
    found = Bands(*(spread(table, seen, 0) for table in bands(cells, genes[seen], _BANDS)))
    molecules = found.molecules(block, cells, genes)
    own = _dispersion.estimate(histogram, _dispersion.Bands(found.cells.T, found.means.T, molecules.T))
    weight = 1 / (1 + found.means / WORKING_R)
    ratio = np.vecdot(weight, molecules)[seen] / np.vecdot(weight, found.sums)[seen]
    return own, spread(np.log(ratio), seen, 0)


def absorbed_dispersion(block: sparse.csr_array, state: State) -> np.ndarray:
    """Return the dispersion that the embedding's genes hide by pulling each cell's factors towards their own counts.

    It is the variance of their log mean under the posterior of the factors, in the cells that inform on the gene.
    """
    information = with_values(block, curvature_from(block.data))
    factor_variance = information.T @ state.z.var / np.maximum(information.sum(0), 1)[:, None]
    return np.vecdot(factor_variance, state.w.mean[:, 1:] ** 2)

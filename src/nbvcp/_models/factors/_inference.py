"""Fit the loadings on a sample of cells: a start from principal components, then rounds of SVI."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._counts import open_counts, scan, with_values
from ..._math._components import leading_components
from ..._math._distribution import log_coefficient
from ..._normalise._expected_log import expected_log
from ..._normalise._reference import default_reference_depth
from ..._svi._optimiser import Optimiser
from .._dispersion import Bands, Own, estimate
from ._slabs import GeneSlabs, step_cells
from ._state import TINY, WORKING_DISPERSION, Cells, Gaussian, Genes

_INTERCEPT_SD, _FIRST_SD = 10.0, 0.5  # of the priors; those of loadings and biases are then estimated
_GENE_SCALE_PRIOR = 2  # degrees of freedom: so heavy a tail lets a marker have large loadings
_VARIANCE_FLOOR = 0.02  # keeps the start from scaling up genes that are hardly detected
_CATCH_UP_STEPS = 2  # of the genes, before any cell moves from the start
# Rounds end when one gains this little, in nats a cell for each unit of `tolerance`. Later ones change no neighbours.
_ROUND_TOLERANCE = 5e4
_BAND_WIDTH, _BANDS = 0.15, 120  # in log fitted mean, down from each gene's highest


class Solution(NamedTuple):
    """The sample's posterior."""

    z: Gaussian
    genes: Genes
    signal: np.ndarray  # each factor's signal over noise in the average cell


def fit_sample(
    block: sparse.csr_array, cells: Cells, totals: np.ndarray, shape: tuple[int, int], optimiser: Optimiser
) -> Solution:
    """Fit `shape`: this many factors and batches. `block` holds the same counts as `cells`."""
    (n_factors, n_batches), (n_cells, n_genes) = shape, block.shape
    z, slabs = _start(block, cells, totals, n_factors, int(optimiser.rng.integers(2**32))), GeneSlabs(cells)
    w = np.zeros((n_genes, 1 + n_factors), "f")
    w[:, 0] = np.log((block.sum(0) + 0.5) / np.exp(cells.log_size).sum())
    genes = Genes.known(Gaussian(w, w * 0 + TINY), np.zeros((n_genes, n_batches), "f") if n_batches > 1 else None)
    genes = genes._replace(
        w_prior_sd=_prior_sd(np.ones(n_genes), np.full(n_factors, _FIRST_SD**2)), b_prior_sd=_FIRST_SD
    )
    repeats = np.unique(block.data, return_counts=True)
    constant, gene_scale = repeats[1] @ log_coefficient(repeats[0], np.array(1 / WORKING_DISPERSION)), np.ones(n_genes)

    # Each gene's curvature in the average cell, with the counts standing in for their means.
    curvature = with_values(block, block.data / (1 + WORKING_DISPERSION * block.data)).mean(0)

    def step_genes() -> tuple[Genes, float]:
        return slabs.step("w", z, genes if genes.b is None else slabs.step("b", z, genes)[0])

    for _ in range(_CATCH_UP_STEPS):
        genes, _ = step_genes()
    while not optimiser.converged and not optimiser.exhausted:
        genes, elbo = step_genes()
        z, genes = _recentre(step_cells(cells, z, genes).posterior, genes, cells.batch)
        z, genes, signal = _rotate(z, genes, curvature)
        genes, gene_scale = _update_priors(genes, gene_scale)
        optimiser.record(-elbo - constant)
        gains = -np.diff(optimiser.losses[-3:]) / n_cells
        optimiser.converged = len(gains) == 2 and gains[-1] < _ROUND_TOLERANCE * optimiser.options.tolerance
    return Solution(z, genes, signal)


def unexplained_dispersions(block: sparse.csr_array, cells: Cells, solution: Solution) -> Own:
    """Estimate each gene's dispersion around the cells' own fitted means."""
    (w, _), b, n_genes = solution.genes.w, solution.genes.b, block.shape[1]
    log_mean = solution.z.mean @ w[:, 1:].T + cells.log_size[:, None] + (0 if b is None else b.mean.T[cells.batch])
    log_mean -= log_mean.max(0)
    slot = np.minimum(log_mean * np.float32(-1 / _BAND_WIDTH), _BANDS - 1).astype(np.int32) * n_genes + np.arange(
        n_genes
    )
    of_counts = slot[np.repeat(np.arange(len(slot)), np.diff(block.indptr)), block.indices]
    n_cells, sizes, molecules = (
        np.bincount(slots.ravel(), weights, _BANDS * n_genes).reshape(_BANDS, n_genes)
        for slots, weights in ((slot, None), (slot, np.exp(log_mean).ravel()), (of_counts, block.data))
    )
    histogram = scan(open_counts(block), np.ones(n_genes, dtype=bool), histogram=True).histogram
    return estimate(histogram, Bands(n_cells, sizes / np.maximum(n_cells, 1), molecules))


def _start(block: sparse.csr_array, cells: Cells, totals: np.ndarray, n_factors: int, seed: int) -> Gaussian:
    """Return whitened principal components of the `log1p` output, without the batches' means."""
    logged = with_values(block, expected_log(block, default_reference_depth(totals) / totals)).toarray()
    logged -= logged.mean(0)
    if cells.batch.any():  # ten imaginary cells keep a small batch from losing its own biology
        logged -= (_by_batch(cells.batch, logged) / (np.bincount(cells.batch)[:, None] + 10)).astype("f")[cells.batch]
    logged /= np.sqrt(np.einsum("cg,cg->g", logged, logged) / len(logged) + np.float32(_VARIANCE_FLOOR))
    scores = leading_components(logged, n_factors, seed)[0]
    return Gaussian(scores / (scores.std(0) + TINY**0.5), np.full_like(scores, TINY))


def _by_batch(batch: np.ndarray, values: np.ndarray, n_batches: int | None = None) -> np.ndarray:
    shape = n_batches or batch.max() + 1, len(batch)
    return sparse.csr_array((np.ones(len(batch), "f"), (batch, np.arange(len(batch)))), shape=shape) @ values


def _recentre(z: Gaussian, genes: Genes, batch: np.ndarray) -> tuple[Gaussian, Genes]:
    """Move the factors' mean into the intercepts, and each batch's into its bias as far as the priors gain.

    No count's mean changes, so alternating steps would crawl along these directions.
    """
    w, centred, b = genes.w.mean.copy(), z.mean - z.mean.mean(0), genes.b
    w[:, 0] += w[:, 1:] @ z.mean.mean(0)
    if b is not None:
        loadings, n_batches = w[:, 1:] / genes.b_prior_sd, b.mean.shape[1]
        system = loadings.T @ loadings + np.bincount(batch, minlength=n_batches)[:, None, None] * np.eye(
            z.mean.shape[1]
        )
        pull = _by_batch(batch, centred, n_batches) - b.mean.T @ loadings / genes.b_prior_sd
        move = np.linalg.solve(system, pull[..., None])[..., 0].astype("f")
        bias, centred = b.mean + w[:, 1:] @ move.T, centred - move[batch]
        w[:, 0] += bias.mean(1)
        b = b._replace(mean=bias - bias.mean(1, keepdims=True))
    return z._replace(mean=centred), genes._replace(w=genes.w._replace(mean=w), b=b)


def _rotate(z: Gaussian, genes: Genes, curvature: np.ndarray) -> tuple[Gaussian, Genes, np.ndarray]:
    """Make E[z zᵀ] the identity and the average cell's Hessian diagonal, so that independent normals fit well."""
    (mean, var), root = (
        genes.w,
        np.linalg.cholesky(z.mean.T @ z.mean.astype(float) / len(z.mean) + np.diag(z.var.mean(0))),
    )
    white = mean[:, 1:] @ root
    signal, vectors = np.linalg.eigh(white.T * curvature @ white)
    forward = root @ vectors[:, ::-1]
    forward *= np.where(((mean[:, 1:] @ forward) ** 3).sum(0) < 0, -1, 1)  # the longer tail of loadings is positive
    backward, forward = np.linalg.inv(forward).T.astype("f"), forward.astype("f")
    w = Gaussian(np.hstack([mean[:, :1], mean[:, 1:] @ forward]), np.hstack([var[:, :1], var[:, 1:] @ forward**2]))
    return (
        Gaussian(z.mean @ backward, z.var @ backward**2),
        genes._replace(w=w),
        np.maximum(signal[::-1], 0).astype("f"),
    )


def _update_priors(genes: Genes, gene_scale: np.ndarray) -> tuple[Genes, np.ndarray]:
    """Estimate the prior variances. That of a loading is its gene's scale times its factor's, so spare factors fade."""
    squares = (genes.w.mean**2 + genes.w.var)[:, 1:]
    factor_scale = (squares / gene_scale[:, None]).mean(0)
    gene_scale = (_GENE_SCALE_PRIOR + (squares / factor_scale).sum(1)) / (_GENE_SCALE_PRIOR + len(factor_scale))
    b_prior_sd = genes.b_prior_sd if genes.b is None else float(np.mean(genes.b.mean**2 + genes.b.var)) ** 0.5
    return genes._replace(w_prior_sd=_prior_sd(gene_scale, factor_scale), b_prior_sd=b_prior_sd), gene_scale


def _prior_sd(gene_scale: np.ndarray, factor_scale: np.ndarray) -> np.ndarray:
    return np.insert(np.sqrt(np.outer(gene_scale, factor_scale)), 0, _INTERCEPT_SD, axis=1).astype("f")

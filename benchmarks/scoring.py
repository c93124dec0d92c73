"""The depth challenge's designs and scores, independent of any normalisation."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse, stats
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

# Share of cells that are thinned, and share of their molecules that is kept.
DESIGNS = {"half": (0.5, 0.25), "minority": (0.15, 0.2), "few": (0.05, 0.2), "none": (0.0, 1.0)}
NEIGHBOURS = 15


@dataclass
class Challenge:
    counts: sparse.csr_matrix  # what the methods see
    before: sparse.csr_matrix  # the same before the second thinning
    held_out: sparse.csr_matrix
    thinned: np.ndarray
    genes: np.ndarray  # the 2,000 on which every method is scored


def binomial(counts, keep, rng):
    """Thin with NumPy, so that the challenge does not rely on the package it judges."""
    out = counts.copy()
    keep = np.repeat(np.broadcast_to(keep, counts.shape[0]), np.diff(counts.indptr))
    out.data = rng.binomial(counts.data.astype(np.int64), keep).astype(np.float32)
    out.eliminate_zeros()
    return out


def filtered(adata):
    adata = adata[np.asarray(adata.X.sum(1)).ravel() >= 200]
    return adata[:, np.asarray((adata.X > 0).sum(0)).ravel() >= 3].copy()


def pearson_residuals(counts, theta=100):
    dense = counts.toarray().astype(np.float32)
    mean = np.outer(dense.sum(1), dense.sum(0) / dense.sum()) + np.float32(1e-12)
    limit = len(dense) ** 0.5
    return np.clip((dense - mean) / np.sqrt(mean + mean**2 / theta), -limit, limit)


def variable_genes(counts):
    return np.sort(np.argsort(-pearson_residuals(counts).var(0))[:2000])


def make_challenge(counts, design, seed):
    rng = np.random.default_rng(seed)
    share, keep = DESIGNS[design]
    before = binomial(counts, 0.8, rng)
    thinned = rng.permutation(counts.shape[0]) < share * counts.shape[0]
    seen = binomial(before, np.where(thinned, keep, 1.0), rng)
    return Challenge(seen, before, counts - before, thinned, variable_genes(seen))


def columns(values, genes):
    chosen = values[:, genes]
    return chosen.toarray() if sparse.issparse(chosen) else np.asarray(chosen)


def components(values, genes):
    pca = PCA(30, svd_solver="randomized", iterated_power=7, n_oversamples=30, random_state=0)
    return pca.fit_transform(columns(values, genes).astype(np.float32))


def neighbours(pcs):
    return NearestNeighbors(n_neighbors=NEIGHBOURS).fit(pcs).kneighbors(return_distance=False)


def false_markers(challenge, values, test="t"):
    detected = np.asarray((challenge.before > 0).mean(0)).ravel() >= 0.05
    dense = columns(values, challenge.genes[detected[challenge.genes]]).astype(float)
    groups = dense[challenge.thinned], dense[~challenge.thinned]
    result = stats.ttest_ind(*groups, equal_var=False) if test == "t" else stats.mannwhitneyu(*groups)
    return int((stats.false_discovery_control(np.nan_to_num(result.pvalue, nan=1)) < 0.05).sum())


def leak(challenge, pcs):
    target, pcs = challenge.thinned - challenge.thinned.mean(), pcs - pcs.mean(0, dtype=float)
    residual = target - pcs @ np.linalg.lstsq(pcs, target)[0]
    n, k = pcs.shape
    return 1 - (residual @ residual) / (target @ target) * (n - 1) / (n - k - 1)


def signal(challenge, nearest):
    n = len(nearest)
    composition = sparse.diags(1 / np.asarray(challenge.before.sum(1)).ravel()) @ challenge.before
    overall = np.asarray(composition.mean(0)).ravel()
    graph = sparse.csr_matrix(
        (np.full(nearest.size, 1 / NEIGHBOURS), nearest.ravel(), np.arange(n + 1) * NEIGHBOURS), shape=(n, n)
    )
    held = challenge.held_out.tocoo()
    local = (graph @ composition.astype(np.float32).toarray())[held.row, held.col]
    ratio = np.divide(local, overall[held.col], out=np.ones(held.nnz), where=overall[held.col] > 0)
    weight = held.data / np.bincount(held.row, held.data)[held.row] / n
    return max(weight @ np.log(w * ratio + 1 - w) for w in (0.5, 0.7, 0.85))


def label_agreement(labels, nearest, cells=None):
    """Mean share of neighbours that carry a cell's label."""
    same = (labels[nearest] == labels[:, None]).mean(1)
    return same.mean() if cells is None else same[cells].mean()


def hubness(totals, nearest):
    """Spearman correlation between a cell's depth and its in-degree."""
    return stats.spearmanr(totals, np.bincount(nearest.ravel(), minlength=len(totals))).statistic

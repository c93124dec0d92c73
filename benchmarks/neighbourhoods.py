"""Scores of an embedding's neighbourhoods, independent of any method."""

import numba
import numpy as np
import scanpy as sc
from sklearn.metrics import adjusted_rand_score


def totals(counts):
    return np.asarray(counts.sum(1)).ravel()


def wrong(labels, nearest, cells=True):
    """Share of the labelled neighbours of labelled cells that carry another label."""
    cells = (labels >= 0) & cells
    theirs = labels[nearest[cells]]
    return ((theirs != labels[cells, None]) & (theirs >= 0)).sum() / (theirs >= 0).sum()


def antibodies(protein, nearest):
    """Mean R² of each centred log antibody count, predicted by the neighbours' mean."""
    logged = np.log1p(protein)
    logged -= logged.mean(1, keepdims=True)
    return np.mean(1 - ((logged - logged[nearest].mean(1)) ** 2).mean(0) / logged.var(0))


def leiden_ari(labels, points):
    """Mean ARI of Leiden's clusters on Scanpy's neighbour graph, at resolutions 0.5 and 1."""
    adata, known, scores = sc.AnnData(np.asarray(points, np.float32)), labels >= 0, []
    sc.pp.neighbors(adata, use_rep="X", transformer="sklearn")
    for resolution in (0.5, 1):
        sc.tl.leiden(adata, resolution, flavor="igraph", n_iterations=2)
        scores.append(adjusted_rand_score(labels[known], adata.obs["leiden"][known]))
    return np.mean(scores)


@numba.njit
def _neighbour_means(data, indices, indptr, nearest, wanted, wanted_indptr, n_genes):
    out, row = np.empty(len(wanted)), np.zeros(n_genes, np.float32)
    for cell in range(len(nearest)):
        row[:] = 0
        for other in nearest[cell]:
            for entry in range(indptr[other], indptr[other + 1]):
                row[indices[entry]] += data[entry]
        for entry in range(wanted_indptr[cell], wanted_indptr[cell + 1]):
            out[entry] = row[wanted[entry]] / nearest.shape[1]
    return out


def level_signal(held, profiles, nearest):
    """Nats for each held-out molecule that the neighbours' composition gains over that of all cells.

    `profiles` are compositions at one depth, so that deep neighbours earn nothing.
    """
    local = _neighbour_means(
        profiles.data, profiles.indices, profiles.indptr, nearest, held.indices, held.indptr, held.shape[1]
    )
    overall = (np.bincount(profiles.indices, profiles.data, held.shape[1]) / len(nearest))[held.indices]
    ratio = np.divide(local, overall, out=np.ones(held.nnz), where=overall > 0)
    weight = held.data / np.repeat(totals(held), np.diff(held.indptr)) / len(nearest)
    return max(weight @ np.log(w * ratio + 1 - w) for w in (0.15, 0.3, 0.5, 0.7, 0.85))


def sorting(thinned, nearest):
    """How much more often a thinned cell's neighbours are thinned than another cell's are."""
    share = thinned[nearest].mean(1)
    return share[thinned].mean() - share[~thinned].mean()


def mixing(batch, nearest, labels=None, cells=None):
    """Share of the neighbours of `cells` that are from another batch, over that expected among the cell's own label."""
    cells = np.ones(len(batch), bool) if cells is None else cells
    labels = np.zeros(len(batch), int) if labels is None else labels + 1
    in_batch = np.zeros((labels.max() + 1, batch.max() + 1))
    np.add.at(in_batch, (labels, batch), 1)
    expected = 1 - in_batch[labels, batch] / in_batch.sum(1)[labels]
    observed = (batch[nearest] != batch[:, None]).mean(1)
    return observed[cells].mean() / expected[cells].mean() if expected[cells].any() else np.nan

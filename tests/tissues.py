"""Simulated cell types and batches, and scores of their embedding."""

import anndata as ad
import numpy as np
from helpers import N_FACTORS, dense
from scipy import sparse
from sklearn.neighbors import NearestNeighbors

import nbvcp as nv


def drawn(log_rates, rng, dispersion=0.05, depth=1500):
    shares = np.exp(log_rates) / np.exp(log_rates).sum(1, keepdims=True)
    mean = shares * depth * rng.lognormal(0, 0.3, (len(shares), 1))
    return ad.AnnData(sparse.csr_matrix(rng.poisson(rng.gamma(1 / dispersion, dispersion * mean))))


def cell_types(rng, sizes=(200, 150, 150), n_genes=300, change=2):
    """Each type has 20 markers of its own."""
    kind = np.repeat(np.arange(len(sizes)), sizes)
    adata = drawn(rng.normal(0, 1, n_genes) + change * (np.arange(n_genes) // 20 == kind[:, None]), rng)
    adata.obs["type"] = kind
    return adata


def bias(adata, group, rng, sd=0.5):
    """Thin each gene at a rate of its own in each group but the first."""
    rates = np.minimum(rng.lognormal(-0.7, sd, (group.max() + 1, adata.n_vars)), 1)
    rates[0] = 1
    adata.X = sparse.csr_matrix(rng.binomial(dense(adata.X), rates[group]))


def embed(adata, **options):
    nv.tl.nbvcp(adata, n_factors=options.pop("n_factors", N_FACTORS), outputs=(), **options)
    return adata


def neighbours(adata):
    return NearestNeighbors(n_neighbors=15).fit(adata.obsm["X_nbvcp"]).kneighbors(return_distance=False)


def purity(adata):
    kind = adata.obs["type"].to_numpy()
    return (kind[neighbours(adata)] == kind[:, None]).mean()


def mixing(adata, cells=slice(None)):
    """The share of neighbours from other batches, over that among the cell's own type."""
    batch = adata.obs["batch"].to_numpy()
    in_type = adata.obs.groupby("type")["type"].transform("size")
    in_both = adata.obs.groupby(["type", "batch"], observed=True)["type"].transform("size")
    return (batch[neighbours(adata)] != batch[:, None])[cells].mean() / (1 - in_both / in_type).to_numpy()[cells].mean()

"""Planted and real batches, and the transfer of labels to new cells."""

import warnings

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from common import parser, show
from embedding import codes, components, load, ours, scanpy_values
from neighbourhoods import mixing, wrong
from scoring import binomial, neighbours
from sklearn.neighbors import KNeighborsClassifier

import nbvcp as nv

# A set, part of the name of the types that the last batch lacks, the number of batches, and the bias's deviation.
PLANTED = [
    ("pbmc3k", None, 2, 0.5),
    ("pbmc3k", "Mono", 2, 0.5),
    ("pbmc3k", "CD4", 2, 1.0),
    ("baron_pancreas_human1", "beta", 2, 0.5),
    ("zheng_sorted_pbmc", "CD14", 2, 1.0),
    ("zheng_sorted_pbmc", None, 200, 0.5),
]
REAL = {"pbmc_3chemistries": "batch", "mixology_2protocols": "batch", "kang_8donors": "condition"}


def plant(counts, batch, rng, sd):
    """Thin every batch but the first, by log-normal rates for each gene around a median of a half."""
    rates = np.minimum(0.5 * np.exp(sd * rng.standard_normal((batch.max() + 1, counts.shape[1]))), 1)
    rates[0], out = 1, counts.copy()
    out.data[:] = rng.binomial(out.data.astype(int), rates[np.repeat(batch, np.diff(out.indptr)), out.indices])
    return out


def planted(adata, missing, n_batches, sd):
    rng = np.random.default_rng(0)
    batch = rng.integers(n_batches, size=adata.n_obs)
    lone = adata.obs["label"].astype(str).str.contains(missing or "^$").to_numpy()
    keep = ~(lone & (batch == n_batches - 1))
    nearest, lone = neighbours(ours(plant(adata.X[keep], batch[keep], rng, sd), batch[keep])), lone[keep]
    return {"mixing": mixing(batch[keep], nearest, ~lone), "apart": lone[nearest[lone]].mean() if missing else np.nan}


def harmony(points, batch):
    import harmonypy

    result = harmonypy.run_harmony(points.astype(float), pd.DataFrame({"b": batch.astype(str)}), "b", verbose=False)
    corrected = np.asarray(result.Z_corr)
    return corrected if len(corrected) == len(points) else corrected.T


def real(adata, column):
    batch, scores = codes(adata.obs[column]), {}
    embeddings = {"ours": (points := ours(adata.X, batch)), "ours, Harmony": harmony(points, batch)}
    embeddings["Scanpy, Harmony"] = harmony(components(scanpy_values(adata.X, batch), 50), batch)
    for method, points in embeddings.items():
        nearest = neighbours(points)
        scores["mixing", method] = mixing(batch, nearest)
        scores["wrong", method] = wrong(codes(adata.obs["label"]), nearest) if "label" in adata.obs else np.nan
    return scores


def transfer(adata):
    """Return the accuracy of labels for a third of the cells, which keep a quarter of their molecules."""
    rng, adata = np.random.default_rng(0), adata[adata.obs["label"].notna()]
    new = rng.random(adata.n_obs) < 1 / 3
    reference, truth = adata[~new].copy(), adata.obs["label"][new].to_numpy()
    shallow = ad.AnnData(binomial(adata.X[new], 0.25, rng), var=adata.var[[]].copy())
    biased = ad.AnnData(plant(adata.X[new], np.ones(new.sum(), int), rng, 0.5), var=adata.var[[]].copy())
    biased.obs["batch"] = "new"
    nv.tl.nbvcp(reference, n_factors=30, outputs=())
    vote = KNeighborsClassifier(15).fit(reference.obsm["X_nbvcp"], reference.obs["label"])
    queries = {"ours": shallow, "half the genes": shallow[:, ::2], "a new batch": biased}
    scores = {}
    for name, query in queries.items():
        placed = nv.tl.project(query, reference, batch_key="batch" if query is biased else None, copy=True)
        scores[name] = np.mean(vote.predict(placed.obsm["X_nbvcp"]) == truth)
    for cells in (reference, shallow):
        sc.pp.normalize_total(cells, target_sum=np.median(adata.X.sum(1).A))
        sc.pp.log1p(cells)
    sc.pp.highly_variable_genes(reference, n_top_genes=2000)
    sc.pp.pca(reference)
    sc.pp.neighbors(reference)
    sc.tl.ingest(shallow, reference, obs="label", embedding_method="pca")
    return scores | {"sc.tl.ingest": np.mean(shallow.obs["label"].to_numpy() == truth)}


def main():
    folder = parser(__doc__).parse_args().data
    show("Planted batches", pd.DataFrame({str(case): planted(load(folder, case[0]), *case[1:]) for case in PLANTED}).T)
    show("Real batches", pd.DataFrame({name: real(load(folder, name), key) for name, key in REAL.items()}).sort_index())
    names = "zheng_sorted_pbmc", "pbmc3k", "baron_pancreas_human1"
    show("Transferred labels", pd.DataFrame({name: transfer(load(folder, name)) for name in names}).T)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()

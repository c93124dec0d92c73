"""Unthinned data against their labels: neighbours, rare populations, hubs, clustering and variable genes."""

import warnings

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
import scoring
from common import LABELLED, cell_data_sets, parser, show
from depth_challenge import log_normalised, ours
from sklearn.metrics import adjusted_rand_score

import nbvcp as nv

METHODS = {"log-normalised": log_normalised, "nbvcp": ours}


def nearest(counts, normalise, genes):
    return scoring.neighbours(scoring.components(normalise(counts), genes))


def rare_agreement(counts, labels, genes):
    """Cut each label in turn to 1% of the cells (at least 8), and average its agreement."""
    rng, scores = np.random.default_rng(0), {name: [] for name in METHODS}
    for label in np.unique(labels):
        own, others = np.flatnonzero(labels == label), np.flatnonzero(labels != label)
        rows = np.concatenate([rng.permutation(own)[: max(len(others) // 99, 8)], others])
        for name, normalise in METHODS.items():
            scores[name].append(
                scoring.label_agreement(labels[rows], nearest(counts[rows], normalise, genes), labels[rows] == label)
            )
    return {name: np.mean(values) for name, values in scores.items()}


def clustering(values, labels, scale, seeds):
    """Return the ARI of Scanpy's usual steps: the mean over seeds, at the best of three resolutions."""
    adata = ad.AnnData(values.copy())
    sc.pp.highly_variable_genes(adata, n_top_genes=2000, subset=True)
    if scale:
        sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata, 30)
    sc.pp.neighbors(adata)

    def agreement(resolution, seed):
        sc.tl.leiden(adata, resolution, flavor="igraph", n_iterations=2, random_state=seed)
        return adjusted_rand_score(labels, adata.obs["leiden"])

    return max(np.mean([agreement(resolution, seed) for seed in range(seeds)]) for resolution in (0.3, 0.6, 1.0))


def gene_rankings(counts):
    adata = ad.AnnData(counts)
    nv.tl.nbvcp(adata, outputs=())
    nv.tl.goodness_of_fit(adata)
    seurat = sc.pp.highly_variable_genes(ad.AnnData(log_normalised(counts)), inplace=False)["dispersions_norm"]
    return {
        "misfit": adata.var["nbvcp_misfit"],
        "residual variance": adata.var["nbvcp_residual_variance"],
        "Scanpy, seurat": seurat,
        "Scanpy, Pearson": sc.experimental.pp.highly_variable_genes(adata, n_top_genes=2000, inplace=False)[
            "residual_variances"
        ],
    }


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=5)
    options = arguments.parse_args()
    rows, rankings = {}, {}
    for name, adata in cell_data_sets(options.data, LABELLED):
        adata = scoring.filtered(adata[adata.obs["label"].notna()])
        counts, labels = adata.X, adata.obs["label"].cat.codes.to_numpy()
        genes = scoring.variable_genes(counts)
        rare = rare_agreement(counts, labels, genes)
        for method, normalise in METHODS.items():
            neighbours, values = nearest(counts, normalise, genes), normalise(counts)
            rows[name, method] = {
                "agreement": scoring.label_agreement(labels, neighbours),
                "rare": rare[method],
                "hubs": scoring.hubness(np.asarray(counts.sum(1)).ravel(), neighbours),
                "ARI": clustering(values, labels, False, options.seeds),
                "ARI, scaled": clustering(values, labels, True, options.seeds),
            }
        rankings[name] = {
            ranking: scoring.label_agreement(
                labels, nearest(counts, ours, np.argsort(-np.nan_to_num(score.to_numpy()))[:2000])
            )
            for ranking, score in gene_rankings(counts).items()
        }
    show("Against the labels", pd.DataFrame(rows).T)
    show("Label agreement of the log1p layer, on the top 2,000 genes by each ranking", pd.DataFrame(rankings).T)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()

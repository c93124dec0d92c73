"""PCA of the `log1p` layer on unthinned data: neighbours, rare populations, hubs, clustering and variable genes."""

import numpy as np
import ours
import peers
import scanpy as sc
import scoring
from common import parser, run
from data import BASIC, as_anndata, codes, cut_to_one_percent, load_labelled, present
from report import show

import nbvcp as nv

METHODS = {"nbvcp": ours.log1p, "log-normalised": lambda counts: peers.log_normalised(counts).X}


def nearest_by(values, genes):
    return scoring.neighbours(peers.components(values[:, genes]))


def rare_agreement(counts, labels, genes, normalise):
    """Cut each label in turn to 1% of the cells, and average its agreement."""
    rng = np.random.default_rng(0)
    scores = []
    for label in np.unique(labels):
        keep = cut_to_one_percent(labels, [label], rng)
        nearest = nearest_by(normalise(counts[keep]), genes)
        scores.append(scoring.agreement(labels[keep], nearest, labels[keep] == label))
    return np.mean(scores)


def clustering(values, labels, scale, n_seeds):
    """Return the ARI of Scanpy's usual steps from these values on."""
    points = peers.with_pca(as_anndata(values), scale=scale).obsm["X_pca"]
    return scoring.leiden_ari(labels, points, n_seeds)


def against_labels(counts, labels, normalise, n_seeds):
    genes = peers.pearson_genes(counts)
    values = normalise(counts)
    nearest = nearest_by(values, genes)
    return {
        "Agreement": scoring.agreement(labels, nearest),
        "Rare": rare_agreement(counts, labels, genes, normalise),
        "Hubs": scoring.hubs(counts, nearest),
        "ARI": clustering(values, labels, scale=False, n_seeds=n_seeds),
        "ARI with scaling": clustering(values, labels, scale=True, n_seeds=n_seeds),
    }


def highest(scores):
    return np.argsort(-np.nan_to_num(scores.to_numpy()))[: peers.N_GENES]


def variable_genes(counts):
    """Return each method's choice."""
    adata = as_anndata(counts)
    nv.tl.nbvcp(adata, outputs=())
    nv.tl.goodness_of_fit(adata)
    seurat = sc.pp.highly_variable_genes(peers.log_normalised(counts), inplace=False)
    return {
        "`nbvcp_misfit`": highest(adata.var["nbvcp_misfit"]),
        "`nbvcp_residual_variance`": highest(adata.var["nbvcp_residual_variance"]),
        "Scanpy, `seurat`": highest(seurat["dispersions_norm"]),
        "Scanpy, Pearson": peers.pearson_genes(counts),
    }


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=5, help="of Leiden")
    options = arguments.parse_args()
    rows = {}
    by_genes = {}
    for name in present(options.data, BASIC):
        adata = load_labelled(options.data, name)
        labels = codes(adata.obs["label"])
        for method, normalise in METHODS.items():
            rows[name, method] = against_labels(adata.X, labels, normalise, options.seeds)
        values = ours.log1p(adata.X)
        by_genes[name] = {
            method: scoring.agreement(labels, nearest_by(values, genes))
            for method, genes in variable_genes(adata.X).items()
        }
    show("Against the labels", rows, {"Agreement": 3})
    show(f"Label agreement of the `log1p` layer, on the top {peers.N_GENES:,} genes by each ranking", by_genes, 3)


if __name__ == "__main__":
    run(main)

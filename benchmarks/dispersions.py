"""Dispersions, means, denoised values and fractions on real data, against independent estimates and held-out counts."""

import warnings

import anndata as ad
import numpy as np
import pandas as pd
from common import cell_data_sets, parser, show
from scipy import optimize, special
from scoring import binomial, filtered, neighbours

import nbvcp as nv

MODELS = {"default": {}, "own p": {"shared_p": False}, "mixture": {"n_components": 10}, "factors": {"n_factors": 30}}
# A set, a gene, and parts of the labels of the cells that express it and of cells that do not.
MARKERS = [
    ("pbmc3k", "LYZ", "CD14", "^B"),
    ("pbmc3k", "CD79A", "^B", "CD4"),
    ("pbmc3k", "GNLY", "NK", "^B"),
    ("pbmc3k", "CD3E", "CD4", "^B"),
    ("baron_pancreas_human1", "PRSS1", "acinar", "beta"),
]


def maximum_likelihood(counts, size):
    """Return a gene's dispersion, from its exact likelihood."""

    def loss(x):
        r, mean = np.exp(-x[1]), size * np.exp(x[0])
        terms = special.gammaln(counts + r) - special.gammaln(r) + counts * np.log(mean / (mean + r))
        return -(terms - r * np.log1p(mean / r)).sum()

    return np.exp(optimize.minimize(loss, [np.log(counts.mean()), 0], bounds=[(-20, 20), (-8, 8)]).x[1])


def dispersions(adata, rng):
    fit = nv.tl.nbvcp(adata, outputs=(), copy=True)
    thinned = nv.tl.nbvcp(ad.AnnData(binomial(adata.X, 0.5, rng)), outputs=(), copy=True)
    real = (fit.obs["nbvcp_total"] >= fit.uns["nbvcp"]["depth_floor"]).to_numpy()
    ours, measured = fit.var["nbvcp_dispersion"].to_numpy(), fit.var["nbvcp_mean"].to_numpy() > 0.3
    genes, size = rng.permutation(np.flatnonzero(measured))[:100], fit.obs["nbvcp_relative_capture"].to_numpy()[real]
    exact = np.array([maximum_likelihood(counts, size) for counts in adata.X[real][:, genes].toarray().T])
    chosen = measured & (ours > 0.1)
    return {
        "within 20%": np.mean(np.abs(ours[genes] / exact - 1)[exact > 0.1] < 0.2),
        "median after thinning": np.median(thinned.var["nbvcp_dispersion"].to_numpy()[chosen])
        / np.median(ours[chosen]),
    }


def held_out(adata, rng):
    """Return the nats that `fractions` gains on each held-out molecule, and how often intervals cover all molecules."""
    seen = ad.AnnData(binomial(adata.X, 0.5, rng), obs=adata.obs[[]])
    rest, overall, scores = (adata.X - seen.X).tocoo(), np.asarray(seen.X.sum(0)).ravel() + 0.1, {}
    overall /= overall.sum()

    def gain(fractions):
        return np.average(np.log(fractions[rest.row, rest.col] / overall[rest.col]), weights=rest.data)

    for name, model in MODELS.items():
        scores["fractions", name] = gain(
            nv.tl.nbvcp(seen, outputs="fractions", copy=True, **model).layers["nbvcp_fractions"]
        )
    nv.tl.nbvcp(seen, n_factors=30, outputs=())
    pooled = sum(seen.X[column] for column in neighbours(seen.obsm["X_nbvcp"]).T).toarray()
    pooled /= pooled.sum(1, keepdims=True)
    scores["fractions", "neighbours"] = max(gain(w * pooled + (1 - w) * overall) for w in (0.5, 0.7, 0.85))

    # The model reads depth as capture, so thin in proportion to it: the truth is then the counts at one depth.
    totals = np.asarray(adata.X.sum(1)).ravel()
    level = binomial(adata.X, np.minimum(np.percentile(totals, 10) / totals, 1), rng)
    thinned, genes = ad.AnnData(binomial(level, 0.25, rng)), np.argsort(-overall)[:300]
    for name in ("default", "factors"):
        nv.tl.nbvcp(thinned, mean_capture=0.25, outputs=(), **MODELS[name])
        summary, truth = nv.get.expression(thinned, "denoised", genes=genes, interval=0.95), level[:, genes].toarray()
        scores["coverage", name] = ((summary["lower"] <= truth) & (truth <= summary["upper"])).mean(axis=None)
    return scores


def outside_over_inside(adata, gene, inside, outside):
    labels, scores = adata.obs["label"].astype(str), {}
    sides = [labels.str.contains(pattern).to_numpy() for pattern in (outside, inside)]
    counts = adata[:, gene].X.toarray().ravel() / np.asarray(adata.X.sum(1)).ravel()
    scores["counts, mean"] = counts[sides[0]].mean() / counts[sides[1]].mean()
    for name in ("default", "mixture", "factors"):
        values = nv.get.expression(adata, "denoised", genes=gene, key=name).to_numpy()
        scores[name] = np.median(values[sides[0]]) / np.median(values[sides[1]])
    return scores


def ranking(adata):
    """Return the noisiest genes by the manual's advice, and the largest bursts of genes that one cell shows."""
    genes = nv.tl.nbvcp(adata, outputs=(), copy=True).var
    genes["noise"] = genes["nbvcp_mean"] * genes["nbvcp_dispersion"]
    alone = np.asarray((adata.X > 0).sum(0)).ravel() == 1
    chosen = pd.concat([genes.nlargest(10, "noise"), genes[alone].nlargest(2, "nbvcp_mean")])
    return chosen[["nbvcp_mean", "nbvcp_dispersion", "noise"]]


def dot_sizes(adata):
    """Return the share of CD8 T cells, taken as those that show CD8B, in which each layer shows CD3E."""
    fit = nv.tl.nbvcp(adata, outputs=["log1p", "resampled_log1p"], copy=True)
    cells = fit[fit[:, "CD8B"].X.toarray().ravel() > 0, "CD3E"]
    matrices = {"counts": cells.X} | {name: cells.layers[f"nbvcp_{name}"] for name in ("log1p", "resampled_log1p")}
    return pd.Series({name: (matrix.toarray() > 0).mean() for name, matrix in matrices.items()})


def main():
    data = dict(cell_data_sets(parser(__doc__).parse_args().data))
    rng = np.random.default_rng(0)
    show("The default's dispersions", pd.DataFrame({name: dispersions(adata, rng) for name, adata in data.items()}).T)
    show("Noisy genes of PBMC 3k", ranking(data["pbmc3k"]))
    show("CD3E in a dot plot", dot_sizes(data["covid_6samples"]))
    names = "pbmc3k", "baron_pancreas_human1"
    show("Held-out molecules", pd.DataFrame({name: held_out(filtered(data[name]), rng) for name in names}))
    for name in names:
        for key in ("default", "mixture", "factors"):
            nv.tl.nbvcp(data[name], outputs=(), key_added=key, **MODELS[key])
    ratios = {case[1]: outside_over_inside(data[case[0]], *case[1:]) for case in MARKERS}
    show("A marker's median outside its type, over that inside", pd.DataFrame(ratios).T)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()

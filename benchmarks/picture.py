"""The README's picture: sorted blood cells, half of them thinned, in Scanpy's UMAP and in ours."""

import warnings
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import scanpy as sc
import scoring
from common import parser
from embedding import codes, components, load, ours, scanpy_values
from neighbourhoods import wrong

KEPT = 0.25


def umap(points):
    adata = ad.AnnData(points)
    sc.pp.neighbors(adata, use_rep="X")
    sc.tl.umap(adata)
    return adata.obsm["X_umap"]


def scatter(ax, points, labels, colours):
    order = np.random.default_rng(0).permutation(len(points))
    ax.scatter(*points[order].T, c=[colours[label] for label in labels[order]], s=3, linewidths=0)
    ax.set(xticks=[], yticks=[])
    return [plt.Line2D([], [], marker="o", linestyle="", color=colour, label=name) for name, colour in colours.items()]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs/_static/umaps.png")
    options, rng = arguments.parse_args(), np.random.default_rng(0)
    adata = load(options.data, "zheng_sorted_pbmc")
    thinned, labels = rng.permutation(adata.n_obs) % 2 == 0, adata.obs["label"].to_numpy(str)
    counts = scoring.binomial(adata.X, np.where(thinned, KEPT, 1), rng)
    methods = {"Scanpy's log-normalisation and PCA": components(scanpy_values(counts), 50), "nbvcp": ours(counts)}
    depths = {"all molecules": "#0072B2", "thinned to a quarter": "#E69F00"}
    rows = {
        "sorted population": (labels, dict(zip(np.unique(labels), plt.get_cmap("tab10").colors, strict=True))),
        "planted depth": (np.array(list(depths))[1 * thinned], depths),
    }
    figure, axes = plt.subplots(2, 2, figsize=(10, 6.6), layout="constrained")
    for column, (name, points) in zip(axes.T, methods.items(), strict=True):
        column[0].set_title(f"{name}\n{wrong(codes(labels), scoring.neighbours(points)):.0%} wrong neighbours")
        flat = umap(points)
        for ax, (title, (values, colours)) in zip(column, rows.items(), strict=True):
            handles = scatter(ax, flat, values, colours)
            if name == "nbvcp":
                ax.legend(
                    handles=handles,
                    title=title,
                    loc="center left",
                    bbox_to_anchor=(1, 0.5),
                    frameon=False,
                    fontsize="small",
                )
    figure.savefig(options.out, dpi=100)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    plt.switch_backend("agg")
    main()

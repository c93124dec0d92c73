"""The README's picture: blood cells from three kits and a sorted lane, uncorrected, after Harmony and after nbvcp."""

from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import ours
import peers
import scanpy as sc
import scoring
from common import parser, run
from data import codes, filtered, read
from PIL import Image
from report import show

LANE = "sorted CD34+ lane"
# Okabe and Ito's colours, which readers with colour blindness can tell apart.
BATCH_COLOURS = {"3′ v2 kit": "#0072B2", "3′ v3 kit": "#E69F00", "5′ kit": "#009E73", LANE: "#CC79A7"}
TYPE_COLOURS = {"T and NK cells": "#56B4E9", "B cells": "#D55E00", "monocytes": "#555555", "CD34+ cells": "#CC79A7"}
NEW_NAMES = {
    "V2": "3′ v2 kit",
    "V3": "3′ v3 kit",
    "VDJ": "5′ kit",
    "T/NK cells": "T and NK cells",
    "Monocytes": "monocytes",
    "CD34+": "CD34+ cells",
}


def blood_study(folder):
    """Join the three kits and the run of bead-sorted CD34+ cells, on the genes that both have. No count is changed."""
    lane = read(folder, "Sorted")
    lane = lane[lane.obs["label"] == "CD34+"].copy()
    lane.obs["batch"] = LANE
    adata = filtered(ad.concat([read(folder, "Kits"), lane], index_unique="-"))
    adata.obs = adata.obs[["batch", "label"]].astype(str).replace(NEW_NAMES)
    return adata


def umap(points):
    graph = peers.neighbour_graph(points)
    sc.tl.umap(graph)
    return graph.obsm["X_umap"]


def scores(adata, points):
    nearest = scoring.neighbours(points)
    batch = codes(adata.obs["batch"])
    labels = codes(adata.obs["label"])
    in_lane = (adata.obs["batch"] == LANE).to_numpy()
    return {
        "Mixing of the kits": scoring.mixing(batch, nearest, labels, ~in_lane),
        "Wrong neighbours, %": scoring.wrong(labels, nearest),
        "of the lane's cells, %": scoring.wrong(labels, nearest, in_lane),
    }


def draw_row(axes, layouts, labels, colours, title):
    # A random order, so that no group hides another.
    order = np.random.default_rng(0).permutation(len(labels))
    for ax, layout in zip(axes, layouts, strict=True):
        ax.scatter(*layout[order].T, c=labels.map(colours).to_numpy()[order], s=5, linewidths=0)
        ax.set(xticks=[], yticks=[])
        ax.spines[:].set_color("#BBBBBB")
    dots = [plt.Line2D([], [], marker="o", linestyle="", color=colour) for colour in colours.values()]
    place = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "alignment": "left"}
    axes[-1].legend(dots, colours, title=title, frameon=False, handletextpad=0, **place)


def draw(adata, embeddings, path):
    plt.switch_backend("agg")
    plt.rcParams["font.size"] = 12
    figure, (top, bottom) = plt.subplots(2, len(embeddings), figsize=(10.5, 5.8), layout="constrained")
    layouts = [umap(points) for points in embeddings.values()]
    draw_row(top, layouts, adata.obs["batch"], BATCH_COLOURS, "Batch")
    draw_row(bottom, layouts, adata.obs["label"], TYPE_COLOURS, "Cell type")
    for ax, method in zip(top, embeddings, strict=True):
        ax.set_title(method)
    figure.savefig(path, dpi=150)
    # A palette makes the file a third of the size.
    Image.open(path).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(path, optimize=True)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs/_static/umaps.png")
    options = arguments.parse_args()
    adata = blood_study(options.data)
    batch = codes(adata.obs["batch"])
    embeddings = {
        "Uncorrected PCA": peers.scanpy_embedding(adata.X),
        "Harmony": peers.harmony_embedding(adata.X, batch),
        "nbvcp": ours.embedding(adata.X, batch),
    }
    rows = {method: scores(adata, points) for method, points in embeddings.items()}
    show(f"The picture's {adata.n_obs:,} cells, on {adata.n_vars:,} genes", rows)
    draw(adata, embeddings, options.out)


if __name__ == "__main__":
    run(main)

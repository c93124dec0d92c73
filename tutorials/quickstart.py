"""Go from raw UMI counts to clusters and markers, and save the results and a figure."""

import argparse
import sys
from itertools import count
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import scanpy as sc

import nbvcp as nv

CLUSTERS = "nbvcp_leiden"  # a file may have a "leiden" of its own


def read(path):
    if path is None:
        return nv.datasets.pbmc()
    if not path.exists():
        raise ValueError(f"{path} does not exist.")
    if path.is_dir():
        return sc.io.read_10x_mtx(path, gex_only=False)
    if path.suffix.lower() == ".h5":
        return sc.io.read_10x_h5(path, gex_only=False)
    if path.suffix.lower() == ".h5ad":
        return ad.read_h5ad(path)
    raise ValueError(f"{path} is not an .h5ad file, a 10x .h5 file or a 10x folder.")


def unused_names(folder, stem):
    """Number the outputs if need be, so that no file is ever overwritten."""
    for n in count(1):
        name = f"{stem}_nbvcp" if n == 1 else f"{stem}_nbvcp_{n}"
        paths = folder / f"{name}.h5ad", folder / f"{name}.png"
        if not any(path.exists() for path in paths):
            return paths
    return None


def analyse(adata, layer):
    nv.tl.nbvcp(adata, n_factors=30, layer=layer)
    sc.pp.neighbors(adata, use="obsm.X_nbvcp")
    sc.tl.leiden(adata, flavor="igraph", n_iterations=2, resolution=0.6, out=f"obs.{CLUSTERS}")
    sc.tl.umap(adata)
    if adata.obs[CLUSTERS].value_counts().ge(4).sum() > 1:  # markers need two clusters of four cells
        nv.tl.markers(adata, CLUSTERS, layer=layer)


def draw(adata, path):
    """Draw the UMAP, with each cluster's top markers in the legend."""
    top = {}
    if "nbvcp_markers" in adata.uns:
        top = nv.get.markers(adata).groupby("group")["names"].agg(lambda names: ", ".join(names[:3]))
    figure, ax = plt.subplots(figsize=(8, 4.5), layout="constrained")
    sc.pl.umap(adata, color=CLUSTERS, title="Clusters and their markers", ax=ax, show=False)
    for text in ax.get_legend().get_texts():
        text.set(text=f"{text.get_text()}: {top.get(text.get_text(), '')}", parse_math=False)
        print(f"Cluster {text.get_text()}")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, help="an .h5ad file, a 10x .h5 file or a 10x folder")
    parser.add_argument("--layer", help="the layer that holds the counts, if X does not")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder to write to")
    options = parser.parse_args()
    try:
        adata = read(options.path)
        print(f"{adata.n_obs:,} cells × {adata.n_vars:,} genes", flush=True)
        analyse(adata, options.layer)
    except (ValueError, KeyError, OSError) as error:
        sys.exit(f"error: {error}")

    options.out.mkdir(parents=True, exist_ok=True)
    results, picture = unused_names(options.out, options.path.resolve().stem if options.path else "pbmc")
    adata.write_h5ad(results)
    plt.switch_backend("agg")
    draw(adata, picture)
    print(f"Wrote {results}, with the embedding in obsm['X_nbvcp'], and {picture}")


if __name__ == "__main__":
    main()

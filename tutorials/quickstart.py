"""Fit nbvcp to raw UMI counts, print a summary, and save the results and a page of diagnostics."""

import argparse
import sys
from itertools import count
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import scanpy as sc

import nbvcp as nv


def read(path):
    if path is None:
        return nv.datasets.pbmc()
    if not path.exists():
        raise ValueError(f"{path} does not exist.")
    if path.is_dir():
        return sc.read_10x_mtx(path, gex_only=False)
    if path.suffix.lower() == ".h5":
        return sc.read_10x_h5(path, gex_only=False)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, help="an .h5ad file, a 10x .h5 file or a 10x folder")
    parser.add_argument("--layer", help="the layer that holds the counts, if X does not")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder to write to")
    options = parser.parse_args()
    try:
        adata = read(options.path)
        nv.tl.nbvcp(adata, layer=options.layer)
    except (ValueError, KeyError, OSError) as error:
        sys.exit(f"error: {error}")
    nv.tl.goodness_of_fit(adata)

    fit, capture = adata.uns["nbvcp"], adata.obs["nbvcp_capture"]
    print(f"{adata.n_obs:,} cells × {adata.n_vars:,} genes")
    print(f"{'Converged' if fit['converged'] else 'Not converged'} after {len(fit['elbo'])} steps")
    print(f"Capture from {capture.min():.2g} to {capture.max():.2g} (scale: {fit['capture_scale']})")
    print(f"layers['nbvcp_log1p'] holds log counts at {fit['reference_depth']:,.0f} UMIs")

    options.out.mkdir(parents=True, exist_ok=True)
    results, picture = unused_names(options.out, options.path.resolve().stem if options.path else "pbmc")
    adata.write_h5ad(results)
    plt.switch_backend("agg")
    nv.pl.diagnostics(adata, show=False).savefig(picture, dpi=100)
    print(f"Wrote {results} and {picture}")


if __name__ == "__main__":
    main()

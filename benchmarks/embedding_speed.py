"""The factor model's time and memory, beside Scanpy's four steps on large data and scVI on small data."""

import warnings

import anndata as ad
import pandas as pd
import scanpy as sc
from common import parser, resampled_cells, seconds, seconds_and_growth, show
from embedding import load, scvi_embedding

import nbvcp as nv


def ours(counts):
    nv.tl.nbvcp(ad.AnnData(counts), n_factors=30, outputs=())


def scanpy_steps(counts):
    adata = ad.AnnData(counts.copy())
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000)
    sc.pp.pca(adata)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--cells", type=int, nargs="*", default=[300_000])
    arguments.add_argument("--scvi", action="store_true")
    options = arguments.parse_args()
    small = load(options.data, "zheng_sorted_pbmc").X
    times = {"first call": seconds(ours, small), "later call": min(seconds(ours, small) for _ in range(2))}
    show("Sorted cells", pd.Series(times | ({"scVI": seconds(scvi_embedding, small)} if options.scvi else {})), 1)
    scanpy_steps(small)  # compiles
    for n_cells in options.cells:
        counts = resampled_cells(load(options.data, "pbmc3k").X, n_cells)[0]
        peer = min(seconds(scanpy_steps, counts) for _ in range(2))  # the second call finds its memory warm
        elapsed, growth = min(seconds_and_growth(ours, counts) for _ in range(2))
        row = {"Scanpy (s)": peer, "ours (s)": elapsed, "ratio": elapsed / peer, "growth, with the output (GB)": growth}
        show(f"{n_cells:,} cells", pd.Series(row), 2)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()

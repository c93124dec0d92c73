"""Fit a file and write its normalised layer to another, each size in a fresh process."""

import multiprocessing
import tempfile
from pathlib import Path

import anndata as ad
import pandas as pd
from common import parser, resampled_cells, seconds_and_growth, show

import nbvcp as nv


def write(source, n_cells, path):
    ad.AnnData(resampled_cells(ad.read_h5ad(source).X, n_cells)[0]).write_h5ad(path)


def recipe(path, backed):
    adata = ad.read_h5ad(path, backed="r") if backed else ad.experimental.read_lazy(path)
    nv.tl.nbvcp(adata, outputs=["log1p"])
    result = ad.AnnData(adata.layers["nbvcp_log1p"], obs=adata.obs, var=adata.var)
    nv.io.write(result, path.with_name(f"normalised_{adata.n_obs}_{backed}.h5ad"))


def measure(source, path, backed):
    nv.tl.nbvcp(ad.read_h5ad(source))  # imports and compiles
    elapsed, growth = seconds_and_growth(recipe, path, backed)
    return {"file (GB)": path.stat().st_size / 1e9, "seconds": elapsed, "memory growth (GB)": growth}


def main():
    source, rows = parser(__doc__).parse_args().data / "pbmc3k.h5ad", {}
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        path = Path(folder) / "counts.h5ad"
        for n_cells in (20_000, 200_000):
            pool.apply(write, (source, n_cells, path))
            for name, backed in (("backed", True), ("read_lazy", False)):
                rows[name, n_cells] = pool.apply(measure, (source, path, backed))
    show("From disk to disk", pd.DataFrame(rows).T, 2)


if __name__ == "__main__":
    main()

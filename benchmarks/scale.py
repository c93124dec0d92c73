"""Large matrices in memory, beside Scanpy's copy, normalize_total and log1p of the same matrix."""

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from common import parser, resampled_cells, seconds_and_growth, show

import nbvcp as nv


def scanpy_steps(adata):
    adata.layers["counts"] = adata.X.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)


def wide(matrix):
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return matrix


def size(matrix):
    return (matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes) / 1e9


def measure(matrix):
    """Take the best of three runs, which leaves out compiling. Scanpy goes last, as it changes the matrix."""
    obs = pd.DataFrame(index=np.arange(matrix.shape[0]).astype(str))

    def run(step):
        adata = ad.AnnData(matrix, obs=obs.copy())
        elapsed, growth = seconds_and_growth(step, adata)
        if step is scanpy_steps:
            return elapsed, 0
        return elapsed, growth - size(adata.layers.get("nbvcp_log1p", adata.X))

    fits = [run(lambda adata: nv.tl.nbvcp(adata, outputs=["log1p"])) for _ in range(3)]
    normalize = min(run(nv.pp.normalize)[0] for _ in range(3))
    fit, scanpy = min(fits)[0], min(run(scanpy_steps)[0] for _ in range(3))
    return {
        "Scanpy (s)": scanpy,
        "tl.nbvcp (s)": fit,
        "ratio": fit / scanpy,
        "extra (GB)": max(extra for _, extra in fits),
        "pp.normalize (s)": normalize,
        "ratio ": normalize / scanpy,
    }


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", default="", help="run the cases whose names contain this")
    options = arguments.parse_args()
    pbmc, deep = (ad.read_h5ad(options.data / f"{name}.h5ad").X for name in ("pbmc3k", "mixology_rnamix_celseq2"))
    cases = {
        "100,000 cells": lambda: resampled_cells(pbmc, 100_000)[0],
        "1,000,000 cells": lambda: resampled_cells(pbmc, 1_000_000)[0],
        "50,000 deep cells": lambda: resampled_cells(deep, 50_000)[0],
        "300,000 cells, CSC": lambda: resampled_cells(pbmc, 300_000)[0].tocsc(),
        "300,000 cells, 64-bit indices": lambda: wide(resampled_cells(pbmc, 300_000)[0]),
        "30,000 cells, dense": lambda: resampled_cells(pbmc, 30_000)[0].toarray(),
    }
    show(
        "In memory", pd.DataFrame({name: measure(make()) for name, make in cases.items() if options.only in name}).T, 2
    )


if __name__ == "__main__":
    main()

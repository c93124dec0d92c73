"""Large matrices in memory, beside Scanpy's copy, normalize_total and log1p of the same matrix."""

from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from common import parser, resampled_cells, seconds_and_growth, show

import nbvcp as nv

BURST = 3
FITS = {"default": {}, "own p": {"shared_p": False}, "gates": {"zero_inflated": True}}


def scanpy_steps(adata):
    adata.X = adata.X.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)


def wide(matrix):
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return matrix


def size(matrix):
    return (matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes) / 1e9


def measure(matrix, fits, repeats):
    """Alternate bursts of each call, and take its best time.

    A virtual machine hands idle memory back within seconds, and touching it again can take ten times as long as
    Scanpy's work. Only a call that comes straight after its like is free of that.
    """
    obs = pd.DataFrame(index=np.arange(matrix.shape[0]).astype(str))
    steps = {"Scanpy": scanpy_steps, "pp.normalize": nv.pp.normalize}
    steps |= {name: partial(nv.tl.nbvcp, outputs=["log1p"], **FITS[name]) for name in fits}
    times, extra = dict.fromkeys(steps, np.inf), 0
    for name in [*np.repeat([*steps], BURST)] * repeats:
        adata = ad.AnnData(matrix, obs=obs.copy())
        elapsed, growth = seconds_and_growth(steps[name], adata)
        times[name] = min(times[name], elapsed)
        if name == "default":
            extra = max(extra, growth - size(adata.layers["nbvcp_log1p"]))
    peer = times.pop("Scanpy")
    return {"Scanpy (s)": peer} | {name: elapsed / peer for name, elapsed in times.items()} | {"extra (GB)": extra}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", default="", help="run the cases whose names contain this")
    arguments.add_argument("--repeats", type=int, default=2)
    options = arguments.parse_args()
    pbmc, deep = (ad.read_h5ad(options.data / f"{name}.h5ad").X for name in ("pbmc3k", "mixology_rnamix_celseq2"))
    cases = {
        "200,000 cells": lambda: resampled_cells(pbmc, 200_000)[0],
        "1,000,000 cells": lambda: resampled_cells(pbmc, 1_000_000)[0],
        "50,000 deep cells": lambda: resampled_cells(deep, 50_000)[0],
        "300,000 cells, CSC": lambda: resampled_cells(pbmc, 300_000)[0].tocsc(),
        "300,000 cells, 64-bit indices": lambda: wide(resampled_cells(pbmc, 300_000)[0]),
        "30,000 cells, dense": lambda: resampled_cells(pbmc, 30_000)[0].toarray(),
    }
    for name, make in cases.items():
        if options.only in name:
            fits = FITS if name == "200,000 cells" else ["default"]
            show(f"{name}, as ratios to Scanpy", pd.Series(measure(make(), fits, options.repeats)), 2)


if __name__ == "__main__":
    main()

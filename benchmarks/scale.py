"""Large matrices in memory, beside Scanpy's copy, normalize_total and log1p of the same matrix."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import anndata as ad
import numpy as np
import ours
import pandas as pd
import peers
from common import parser, run
from data import read, resampled_cells
from report import show
from scipy import sparse
from timing import best_seconds, seconds_and_growth

import nbvcp as nv


def with_64_bit_indices(matrix):
    matrix.indices = matrix.indices.astype(np.int64)
    matrix.indptr = matrix.indptr.astype(np.int64)
    return matrix


class Case(NamedTuple):
    source: str
    n_cells: int
    convert: Callable = sparse.csr_matrix
    models: tuple[str, ...] = ("Default",)


CASES = {
    "200,000 cells": Case("PBMC 3k", 200_000, models=("Default", "Own `p`", "Gates")),
    "1,000,000 cells": Case("PBMC 3k", 1_000_000),
    "50,000 cells of 30,000 UMIs": Case("Mixtures", 50_000),
    "300,000 cells, 64-bit indices": Case("PBMC 3k", 300_000, with_64_bit_indices),
    "300,000 cells, CSC": Case("PBMC 3k", 300_000, sparse.csc_matrix),
    "30,000 cells, dense": Case("PBMC 3k", 30_000, sparse.csr_matrix.toarray),
}


def gigabytes(matrix):
    return (matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes) / 1e9


def extra_memory(adata):
    """Return the GB that the default fit needs beyond its input and output."""
    _, growth = seconds_and_growth(partial(nv.tl.nbvcp, adata, outputs="log1p"))
    return growth - gigabytes(adata.layers["nbvcp_log1p"])


def measure(matrix, models, n_rounds):
    # Naming a million cells takes time that is no method's, so it is done once.
    obs = pd.DataFrame(index=np.arange(matrix.shape[0]).astype(str))

    def fresh():
        return ad.AnnData(matrix, obs=obs.copy())

    def fit(model):
        nv.tl.nbvcp(fresh(), outputs="log1p", **ours.MODELS[model])

    calls = {
        "Scanpy": lambda: peers.log_normalise(ad.AnnData(matrix.copy(), obs=obs.copy())),
        "`pp.normalize`": lambda: nv.pp.normalize(fresh()),
    }
    calls |= {f"`tl.nbvcp`: {model}": partial(fit, model) for model in models}
    times = best_seconds(calls, n_rounds)
    ratios = times.drop("Scanpy") / times["Scanpy"]
    return {"Scanpy (s)": times["Scanpy"], "Our fit's extra memory (GB)": extra_memory(fresh()), **ratios}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", default="", help="run the cases whose names match this pattern")
    arguments.add_argument("--rounds", type=int, default=1, help="of two calls of each method")
    arguments.add_argument("--shrink", type=int, default=1, help="divide the cells by this, to try the script")
    options = arguments.parse_args()
    rows = {}
    for name, case in CASES.items():
        if re.search(options.only, name):
            counts, _ = resampled_cells(read(options.data, case.source).X, case.n_cells // options.shrink)
            counts = case.convert(counts)
            rows[name] = measure(counts, case.models, options.rounds)
    show("Our times over Scanpy's", rows)


if __name__ == "__main__":
    run(main)

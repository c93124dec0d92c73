"""The factor model's time and memory, beside Scanpy's four steps and Harmony."""

import subprocess
import sys
import warnings

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from common import parser, resampled_cells, seconds, seconds_and_growth, show
from designs import plant
from embedding import load, with_batches
from integration import harmony

import nbvcp as nv

SETS = ("zheng_sorted_pbmc", "pbmc3k", "baron_pancreas_human1")
ROUNDS = 2  # of two calls of each method in turn; the second call finds its memory warm
FIRST_CALL = """
import sys, time, anndata, nbvcp
adata = anndata.read_h5ad(sys.argv[1])
start = time.perf_counter()
nbvcp.tl.nbvcp(adata, n_factors=30, outputs=())
print(time.perf_counter() - start)
"""


def ours(counts, batch=None, n_factors=30):
    adata = ad.AnnData(counts)
    if batch is not None:
        adata.obs["batch"] = pd.Categorical(batch)
    nv.tl.nbvcp(adata, n_factors=n_factors, batch_key=None if batch is None else "batch", outputs=())
    return adata


def scanpy_steps(counts, batch=None):
    adata = with_batches(counts, None)
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000)
    sc.pp.pca(adata)
    if batch is not None:
        harmony(adata.obsm["X_pca"], batch)


def best_times(calls, rounds=ROUNDS):
    times = [{name: min(seconds(call), seconds(call)) for name, call in calls.items()} for _ in range(rounds)]
    return pd.DataFrame(times).min()


def beside_scanpy(source, n_cells, n_batches):
    counts = resampled_cells(source, n_cells)[0]
    batch = np.arange(n_cells) % n_batches if n_batches else None
    if n_batches:
        counts = plant(counts, batch, np.random.default_rng(0), 0.3)
    calls = {"Scanpy": lambda: scanpy_steps(counts), "ours": lambda: ours(counts, batch)}
    if n_batches:
        calls["with Harmony"] = lambda: scanpy_steps(counts, batch)
    times = best_times(calls, ROUNDS if n_cells < 100_000 else 1)
    return {**times, **(times["ours"] / times.drop("ours")).add_prefix("over ")}


def first_call(path):
    runs = (subprocess.check_output([sys.executable, "-c", FIRST_CALL, path], text=True) for _ in range(3))
    return min(map(float, runs))


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--cells", type=int, nargs="*", default=[5000, 300_000])
    arguments.add_argument("--sets", nargs="+", default=SETS)
    arguments.add_argument("--parts", nargs="+", default=["scanpy", "others", "memory"])
    options = arguments.parse_args()
    sources = {name: load(options.data, name).X for name in options.sets}
    if "scanpy" in options.parts:
        cases = [(n_cells, n_batches, name) for n_cells in options.cells for n_batches in (0, 12) for name in sources]
        rows = {case: beside_scanpy(sources[case[2]], *case[:2]) for case in cases}
        show("Seconds, by cells and batches", pd.DataFrame(rows).T, 2)
    source = sources[options.sets[0]]
    if "others" in options.parts:
        reference = ours(source)
        query = resampled_cells(source, max(options.cells))[0]
        calls = {f"{n} factors": lambda n=n: ours(source, n_factors=n) for n in (10, 100)}
        calls["project"] = lambda: nv.tl.project(ad.AnnData(query), reference)
        show("Seconds", pd.Series({**best_times(calls, 1), "first call": first_call(options.data / "pbmc3k.h5ad")}), 2)
    if "memory" in options.parts:
        counts = resampled_cells(source, 1_000_000)[0]
        results = []
        elapsed, growth = seconds_and_growth(lambda: results.append(ours(counts, np.arange(1_000_000) % 12)))
        output = (sum(array.nbytes for array in results[0].obsm.values()) + results[0].obs.memory_usage().sum()) / 1e9
        show(
            "A million cells in 12 batches", pd.Series({"seconds": elapsed, "GB beyond the output": growth - output}), 2
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()

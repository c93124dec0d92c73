"""What the benchmarks share: the data folder, large inputs and timing."""

import argparse
import threading
import time
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import psutil
from scipy import sparse
from scoring import binomial

# The sets of the benchmarks of layers, models and markers.
LABELLED = ("kang_ifnb", "mixology_rnamix_celseq2", "pbmc3k", "zheng_sorted_pbmc")


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("data", type=Path, help="a folder of .h5ad files with raw counts")
    return arguments


def cell_data_sets(folder, names=None):
    """Yield the name and contents of each file that has more than spike-ins."""
    for path in sorted(folder.glob("*.h5ad")):
        adata = ad.read_h5ad(path)
        if (names is None or path.stem in names) and not np.all(adata.var.get("is_spike", False)):
            yield path.stem, adata


def resampled_cells(counts, n_cells, seed=0):
    """Draw rows from a pool of lightly thinned real cells, so that sparsity and count sizes are real."""
    rng = np.random.default_rng(seed)
    pool = sparse.vstack([binomial(counts, rng.uniform(0.9, 1, counts.shape[0]), rng) for _ in range(4)], format="csr")
    rows = rng.integers(pool.shape[0], size=n_cells)
    return pool[rows], rows % counts.shape[0]


def seconds(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def seconds_and_growth(function, *args, **kwargs):
    """Also return how far resident memory peaked above its start, in GB."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch():
        while not done.wait(0.02):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        elapsed = seconds(function, *args, **kwargs)
    finally:
        done.set()
        watcher.join()
    return elapsed, (max(*samples, process.memory_info().rss) - samples[0]) / 1e9


def show(title, table, digits=3):
    print(f"\n{title}\n{pd.DataFrame(table).round(digits).to_string()}", flush=True)

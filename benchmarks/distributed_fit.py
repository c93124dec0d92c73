"""Fit many cells on two small Dask workers, and again while one of them is killed."""

import threading
from functools import partial

import anndata as ad
import dask
import dask.array as da
import numpy as np
import psutil
from common import parser, run
from dask.distributed import Client, LocalCluster
from data import read, resampled_cells
from report import show
from scipy import sparse
from timing import seconds_and_growth

import nbvcp as nv

CHUNK = 20_000
CLUSTER = {
    "n_workers": 2,
    "threads_per_worker": 1,
    "memory_limit": "3GB",
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
}


def make_pool(folder):
    counts, _ = resampled_cells(read(folder, "PBMC 3k").X, CHUNK)
    return counts


def make_chunk(pool, seed):
    return pool[np.random.default_rng(seed).integers(CHUNK, size=CHUNK)]


def lazy_counts(folder, n_cells):
    """Return counts whose chunks the workers make on the fly, so that no disk limits their size or speed."""
    pool = dask.delayed(make_pool)(folder)
    shape = (CHUNK, read(folder, "PBMC 3k").n_vars)
    meta = sparse.csr_matrix((0, 0), dtype=np.float32)
    chunks = [dask.delayed(make_chunk)(pool, seed) for seed in range(n_cells // CHUNK)]
    return da.concatenate([da.from_delayed(chunk, shape, meta=meta) for chunk in chunks])


def timed_fit(adata, cluster, kill_after=None):
    workers = [psutil.Process(worker.pid) for worker in cluster.workers.values()]
    if kill_after is not None:
        threading.Timer(kill_after, workers[0].kill).start()
    elapsed, growth = seconds_and_growth(partial(nv.tl.nbvcp, adata))
    replaced = [worker for worker in workers if not worker.is_running()]
    return {"Seconds": elapsed, "The client's growth (GB)": growth, "Workers replaced": len(replaced)}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--cells", type=int, default=2_000_000)
    options = arguments.parse_args()
    counts = lazy_counts(options.data, options.cells)
    first = ad.AnnData(counts)
    second = ad.AnnData(counts)
    with LocalCluster(**CLUSTER) as cluster, Client(cluster):
        undisturbed = timed_fit(first, cluster)
        # The first fit also compiled, so a sixth of its time falls within the second one's pass.
        disturbed = timed_fit(second, cluster, kill_after=undisturbed["Seconds"] / 6)
    disturbed["Same result"] = second.obs.equals(first.obs) and second.var.equals(first.var)
    show(f"{first.n_obs:,} cells on Dask", {"undisturbed": undisturbed, "one worker killed": disturbed}, 1)


if __name__ == "__main__":
    run(main)

"""Fit ten million cells on two small workers, and again while one of them is killed."""

import threading

import anndata as ad
import dask
import dask.array as da
import numpy as np
import pandas as pd
import psutil
from common import parser, resampled_cells, seconds_and_growth, show
from dask.distributed import Client, LocalCluster
from scipy import sparse

import nbvcp as nv

CHUNK = 20_000


def pool(path):
    return resampled_cells(ad.read_h5ad(path).X, CHUNK)[0]


def chunk(cells, seed):
    return cells[np.random.default_rng(seed).integers(CHUNK, size=CHUNK)]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--cells", type=int, default=10_000_000)
    options = arguments.parse_args()
    path = options.data / "pbmc3k.h5ad"
    cells, shape = dask.delayed(pool)(path), (CHUNK, ad.read_h5ad(path).n_vars)
    meta = sparse.csr_matrix((0, 0), dtype=np.float32)
    counts = da.concatenate(
        [da.from_delayed(dask.delayed(chunk)(cells, i), shape, meta=meta) for i in range(options.cells // CHUNK)]
    )
    obs = pd.DataFrame(index=np.arange(counts.shape[0]).astype(str))

    settings = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "3GB", "host": "127.0.0.1"}
    with LocalCluster(**settings, dashboard_address="127.0.0.1:0") as cluster, Client(cluster):
        fits, rows = [], {}
        for name in ("undisturbed", "one worker killed"):
            processes = [psutil.Process(worker.pid) for worker in cluster.workers.values()]
            if fits:
                threading.Timer(rows["undisturbed"]["seconds"] / 3, processes[0].kill).start()
            fits.append(ad.AnnData(counts, obs=obs.copy()))
            elapsed, growth = seconds_and_growth(nv.tl.nbvcp, fits[-1])
            rows[name] = {
                "seconds": elapsed,
                "client growth (GB)": growth,
                "workers replaced": sum(not process.is_running() for process in processes),
                "same result": fits[-1].obs.equals(fits[0].obs) and fits[-1].var.equals(fits[0].var),
            }
    show(f"{counts.shape[0]:,} cells on Dask", rows)


if __name__ == "__main__":
    main()

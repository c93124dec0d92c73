"""First and later calls on PBMC 3k in fresh processes, and the test of conditions beside PyDESeq2."""

import importlib
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import ours
import peers
from common import parser, run
from conditions import BLOOD, by_donor
from data import read
from report import show, show_results
from timing import import_in_advance, in_fresh_process, seconds

import nbvcp as nv

PARTS = ["fits", "import"]
FITS = ours.MODELS | {"Factors": {"n_factors": ours.N_FACTORS, "outputs": ()}}
N_DENSE_BLOCKS = 20  # since the gradient of the whole matrix does not fit in memory


def first_and_later(call, adata, n_later):
    warnings.simplefilter("ignore")
    first, *later = (seconds(partial(call, adata.copy())) for _ in range(1 + n_later))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return {"First (s)": first, "Later (s)": np.median(later), "Peak memory (GB)": peak}


def time_fit(folder, arguments):
    import_in_advance()
    return first_and_later(partial(nv.tl.nbvcp, **arguments), read(folder, "PBMC 3k"), n_later=3)


def time_sctransform(folder):
    from sctransform import SCTransform

    return first_and_later(partial(SCTransform, vst_flavor="v2", verbosity=0), read(folder, "PBMC 3k"), n_later=1)


def time_dense_step(folder):
    """Time the work of one full-batch SVI step on the model as it is written on paper."""
    import jax
    import numpyro
    import numpyro.distributions as dist

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import oracle

    def sample(name, family, shape):
        log_parameters = numpyro.param(f"log_{name}", np.ones((2, *shape)))
        numpyro.sample(name, family(*jax.numpy.exp(log_parameters)))

    def guide(counts):
        n_cells, n_genes = counts.shape
        sample("p", dist.Beta, ())
        sample("r", dist.Gamma, (n_genes,))
        sample("capture", dist.Beta, (n_cells,))

    numpyro.enable_x64()
    adata = read(folder, "PBMC 3k")
    blocks = jax.device_put(np.split(adata.X.toarray(), N_DENSE_BLOCKS))
    svi = numpyro.infer.SVI(oracle.model, guide, numpyro.optim.Adam(0.01), numpyro.infer.Trace_ELBO())
    state = svi.init(jax.random.key(0), blocks[0])
    update = jax.jit(svi.update)

    def step(_):
        for block in blocks:
            jax.block_until_ready(update(state, block))

    return first_and_later(step, adata, n_later=1)


def fill_numba_cache(folder, names):
    """Compile the kernels, as any earlier run would have."""
    warnings.simplefilter("ignore")
    for name in names:
        nv.tl.nbvcp(read(folder, "PBMC 3k"), **FITS[name])


def show_fits(options):
    rows = {}
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=empty):
        rows["Default, just after installing"] = in_fresh_process(time_fit, options.data, {})
    # A new process inherits its parent's peak memory, so this one fits nothing itself.
    in_fresh_process(fill_numba_cache, options.data, options.fits)
    for name in options.fits:
        rows[name] = in_fresh_process(time_fit, options.data, FITS[name])
    if options.sctransform:
        rows["sctransform v2"] = in_fresh_process(time_sctransform, options.data)
    if options.dense:
        rows["one step of the literal model"] = in_fresh_process(time_dense_step, options.data)
    show("`tl.nbvcp` on PBMC 3k", rows, {"First (s)": 1, "Peak memory (GB)": 1})


def show_import():
    script = "import time, scanpy; start = time.perf_counter(); import nbvcp; print(time.perf_counter() - start)"
    times = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3)]
    show_results("After `import scanpy`", {"`import nbvcp`, in seconds": np.median(times)})


def processor_seconds(call):
    start = time.process_time()
    call()
    return time.process_time() - start


def show_conditions(folder):
    blood = read(folder, "Donors")
    rows = {}
    for kind in BLOOD:
        cells = blood[blood.obs["label"] == kind].copy()
        by_donor(cells)  # so that no time includes compiling
        from_cells = processor_seconds(partial(by_donor, cells))
        from_sums = processor_seconds(partial(peers.deseq2, *peers.sums_by_sample(cells, [])))
        rows[kind] = {"Ours, from the cells": from_cells, "PyDESeq2, from the sums": from_sums}
        rows[kind]["Times as fast"] = from_sums / from_cells
    show("Interferon against control in 8 pairs, in processor seconds", rows, {"Times as fast": 0})


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    arguments.add_argument("--fits", nargs="+", default=list(FITS), choices=FITS, metavar="MODEL")
    arguments.add_argument("--sctransform", action="store_true", help="add sctransform")
    arguments.add_argument("--deseq2", action="store_true", help="add the test of conditions, beside PyDESeq2")
    arguments.add_argument("--dense", action="store_true", help="add one step of the literal model")
    options = arguments.parse_args()
    if "fits" in options.parts:
        show_fits(options)
    if "import" in options.parts:
        show_import()
    if options.deseq2:
        importlib.import_module("pydeseq2.ds")  # imports are not timed
        show_conditions(options.data)


if __name__ == "__main__":
    run(main)

"""First and later calls in fresh processes, against sctransform and between the variants."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from common import parser, seconds, show

VARIANTS = {
    "default": {},
    "variable_capture=False": {"variable_capture": False},
    "shared_p=False": {"shared_p": False},
    "zero_inflated=True": {"zero_inflated": True},
    "groupby": {"groupby": "label"},
    "n_components=10": {"n_components": 10},
}


def dense_step(adata):
    """Return a function that does the work of one full-batch SVI step on the literal model."""
    import jax
    import numpyro
    import numpyro.distributions as dist

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import oracle

    def guide(counts):
        for name, family, shape in (
            ("p", dist.Beta, ()),
            ("r", dist.Gamma, counts.shape[1:]),
            ("capture", dist.Beta, counts.shape[:1]),
        ):
            numpyro.sample(name, family(*jax.numpy.exp(numpyro.param(f"log_{name}", np.ones((2, *shape))))))

    numpyro.enable_x64()
    blocks = jax.device_put(np.split(adata.X.toarray(), 20))  # all at once, its gradient needs over 60 GB
    svi = numpyro.infer.SVI(oracle.model, guide, numpyro.optim.Adam(0.01), numpyro.infer.Trace_ELBO())
    state, update = svi.init(jax.random.key(0), blocks[0]), jax.jit(svi.update)
    return lambda _: [jax.block_until_ready(update(state, block)) for block in blocks]


def child(path, name):
    adata = ad.read_h5ad(path)
    if name == "sctransform":
        from sctransform import SCTransform

        def call(copy):
            SCTransform(copy, vst_flavor="v2", verbosity=0)
    elif name == "one dense step":
        call = dense_step(adata)
    else:
        import numpyro  # noqa: F401  (imports are not timed)
        import sklearn.cluster  # noqa: F401

        import nbvcp as nv

        def call(copy):
            nv.tl.nbvcp(copy, **VARIANTS[name])

    times = [seconds(call, adata.copy()) for _ in range(4 if name in VARIANTS else 2)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(json.dumps({"first (s)": times[0], "later (s)": np.median(times[1:]), "peak (GB)": peak}))


def measure(path, name, **environment):
    command = [sys.executable, "-W", "ignore", __file__, str(path), "--child", name]
    output = subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def import_time():
    script = "import time, scanpy; t = time.perf_counter(); import nbvcp; print(time.perf_counter() - t)"
    return np.median([float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3)])


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--child")
    arguments.add_argument("--no-peers", action="store_true")
    arguments.add_argument("--dense", action="store_true", help="add one step of the literal model")
    options = arguments.parse_args()
    if options.child:
        return child(options.data, options.child)
    path = options.data / "pbmc3k.h5ad"
    with tempfile.TemporaryDirectory() as empty:
        rows = {"default, empty Numba cache": measure(path, "default", NUMBA_CACHE_DIR=empty)}
    measure(path, "n_components=10")  # fills Numba's cache, as any earlier run would have
    rows |= {name: measure(path, name) for name in VARIANTS}
    if not options.no_peers:
        rows |= {name: measure(path, name) for name in ("sctransform", *["one dense step"] * options.dense)}
    table = pd.DataFrame(rows).T
    for call in ("first", "later"):
        table[f"{call} / default"] = table[f"{call} (s)"] / table.loc["default", f"{call} (s)"]
    show("PBMC 3k", table, 2)
    return print(f"\nimport nbvcp after import scanpy: {import_time():.2f} s")


if __name__ == "__main__":
    main()

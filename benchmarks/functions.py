"""Every public function and plot at two sizes, in seconds once compiled, beside Scanpy's nearest equivalents."""

import io
import re
import tempfile
from functools import cached_property, partial
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import ours
import pandas as pd
import peers
import scanpy as sc
from common import parser, run
from data import read, resampled_cells
from report import show
from timing import seconds

import nbvcp as nv

# Seconds. A shorter call is repeated, since compiling and cold memory would weigh too much.
LONG_CALL = 5
MOST_DENSE_CELLS = 100_000
N_DENSE_GENES = 2000
# Together these take minutes at the large size.
SLOW_PEERS = ("Scanpy: Wilcoxon test", "Scanpy: downsample_counts")
TWO_MODELS = {name: ours.MODELS[name] for name in ("Default", "Own `p`")}
PLOTS_OF_ANY_FIT = (
    "diagnostics",
    "elbo",
    "capture",
    "dispersion",
    "posterior",
    "ppc",
    "mean_variance",
    "zeros",
    "dilution",
    "depth_effect",
    "saturation",
)


class Inputs:
    """What the calls work on. Each input is made when it is first needed, and that is not timed."""

    def __init__(self, source, n_cells, scratch):
        self.counts, origin = resampled_cells(source.X, n_cells)
        rng = np.random.default_rng(0)
        columns = {
            "label": source.obs["label"].array[origin],
            "donor": pd.Categorical(rng.integers(8, size=n_cells).astype(str)),
            "condition": pd.Categorical(rng.choice(["ctrl", "stim"], n_cells)),
        }
        self.obs = pd.DataFrame(columns, index=np.arange(n_cells).astype(str))
        self.scratch = scratch

    def fresh(self):
        """Return a new object around the same counts."""
        return ad.AnnData(self.counts, obs=self.obs.copy())

    def new_path(self):
        path = self.scratch / "result.h5ad"
        path.unlink(missing_ok=True)
        return path

    def fit(self, **arguments):
        adata = self.fresh()
        nv.tl.nbvcp(adata, outputs=(), **arguments)
        return adata

    @cached_property
    def fitted(self):
        return self.fit()

    @cached_property
    def embedded(self):
        return self.fit(n_factors=ours.N_FACTORS)

    @cached_property
    def integrated(self):
        return self.fit(n_factors=ours.N_FACTORS, batch_key="donor")

    @cached_property
    def tested(self):
        adata = self.fresh()
        nv.tl.markers(adata, "label")
        return adata

    @cached_property
    def compared(self):
        return nv.tl.compare(self.fresh(), TWO_MODELS)

    @cached_property
    def logged(self):
        return peers.log_normalise(self.fresh().copy())

    def top_genes(self, n_genes):
        return list(self.fitted.var["nbvcp_mean"].nlargest(n_genes).index)

    def for_dense(self):
        """Return a part that is small enough for a dense output."""
        return self.fresh()[:MOST_DENSE_CELLS, self.top_genes(N_DENSE_GENES)].copy()


def draw(name, subject, **arguments):
    figure = getattr(nv.pl, name)(subject, show=False, **arguments).figure
    figure.savefig(io.BytesIO())
    plt.close(figure)


# In the tables below, each row prepares its input and returns the call that is timed.


def preprocessing_rows(inputs):
    return {
        "pp.normalize": lambda: partial(nv.pp.normalize, inputs.fresh()),
        "Scanpy: copy, normalize_total and log1p": lambda: partial(peers.log_normalised, inputs.counts),
        "pp.add_layers, log1p": lambda: partial(nv.pp.add_layers, inputs.fitted.copy(), "log1p"),
        "pp.add_layers, resampled": lambda: partial(nv.pp.add_layers, inputs.fitted.copy(), "resampled"),
        "pp.round_counts": lambda: partial(nv.pp.round_counts, ad.AnnData(inputs.counts * np.float32(0.9))),
        "pp.thin": lambda: partial(nv.pp.thin, inputs.fresh(), 0.5),
        "Scanpy: downsample_counts": lambda: partial(sc.pp.downsample_counts, inputs.fresh().copy(), 700),
        "pp.split": lambda: partial(nv.pp.split, inputs.fresh()),
        "pp.split, Dirichlet-multinomial": lambda: partial(
            nv.pp.split, inputs.fitted.copy(), method="dirichlet-multinomial"
        ),
    }


def fitting_rows(inputs):
    def fit(make_input, **arguments):
        return lambda: partial(nv.tl.nbvcp, make_input(), **arguments)

    rows = {f"tl.nbvcp, {model}": fit(inputs.fresh, **arguments) for model, arguments in ours.MODELS.items()}
    for output in ("norm", "log1p", "resampled"):
        rows[f"tl.nbvcp, {output} only"] = fit(inputs.fresh, outputs=output)
    for output in ("denoised", "fractions", "residuals"):
        rows[f"tl.nbvcp, dense {output}"] = fit(inputs.for_dense, outputs=output)
    rows["Scanpy: dense Pearson residuals"] = lambda: partial(
        sc.experimental.pp.normalize_pearson_residuals, inputs.for_dense()
    )
    rows["tl.nbvcp, factors"] = fit(inputs.fresh, n_factors=ours.N_FACTORS, outputs=())
    rows["tl.nbvcp, factors in 8 batches"] = fit(inputs.fresh, n_factors=ours.N_FACTORS, batch_key="donor", outputs=())
    return rows


def tool_rows(inputs):
    return {
        "tl.project": lambda: partial(nv.tl.project, inputs.fresh(), inputs.fitted),
        "tl.project, factors": lambda: partial(nv.tl.project, inputs.fresh(), inputs.embedded),
        "tl.project, factors and labels": lambda: partial(
            nv.tl.project, inputs.fresh(), inputs.embedded, labels="label"
        ),
        "tl.goodness_of_fit": lambda: partial(nv.tl.goodness_of_fit, inputs.fitted.copy()),
        "tl.goodness_of_fit, factors": lambda: partial(nv.tl.goodness_of_fit, inputs.embedded.copy()),
        "Scanpy: highly_variable_genes": lambda: partial(sc.pp.highly_variable_genes, inputs.logged),
        "tl.compare, two models": lambda: partial(nv.tl.compare, inputs.fresh(), TWO_MODELS),
        "tl.saturation": lambda: partial(nv.tl.saturation, inputs.fresh()),
        "tl.markers": lambda: partial(nv.tl.markers, inputs.fresh(), "label"),
        "tl.markers, 8 paired donors within ten types": lambda: partial(
            nv.tl.markers, inputs.fresh(), "condition", sample="donor", within="label"
        ),
        "Scanpy: Wilcoxon test": lambda: partial(sc.tl.rank_genes_groups, inputs.logged, "label", method="wilcoxon"),
    }


def result_rows(inputs):
    denoised = partial(nv.get.expression, kind="denoised")
    return {
        "get.expression, 20 genes": lambda: partial(denoised, inputs.fitted, genes=inputs.top_genes(20)),
        "Scanpy: get.obs_df, 20 genes": lambda: partial(sc.get.obs_df, inputs.fitted, inputs.top_genes(20)),
        "get.expression, 2 genes with intervals": lambda: partial(
            denoised, inputs.fitted, genes=inputs.top_genes(2), interval=0.95
        ),
        "get.composition": lambda: partial(nv.get.composition, inputs.fitted),
        "get.posterior, 3,000 cells": lambda: partial(nv.get.posterior, inputs.fitted, cells=slice(3000)),
        "get.markers": lambda: partial(nv.get.markers, inputs.tested),
        "get.summary": lambda: partial(nv.get.summary, inputs.fitted, "donor"),
        "get.verdict": lambda: partial(nv.get.verdict, inputs.fitted),
        "io.write": lambda: partial(nv.io.write, inputs.fitted, inputs.new_path()),
    }


def plot_rows(inputs):
    def of_any_fit(name):
        return partial(draw, name, inputs.fitted)

    rows = {f"pl.{name}": partial(of_any_fit, name) for name in PLOTS_OF_ANY_FIT}
    return rows | {
        "pl.diagnostics, factors": lambda: partial(draw, "diagnostics", inputs.embedded),
        "pl.factors": lambda: partial(draw, "factors", inputs.embedded),
        "pl.batches": lambda: partial(draw, "batches", inputs.integrated),
        "pl.markers": lambda: partial(draw, "markers", inputs.tested, group="CD19+ B"),
        "pl.compare": lambda: partial(draw, "compare", inputs.compared),
    }


def closed_form_rows(inputs):
    """Each closed form gets one capture for each cell."""
    capture = np.linspace(0.01, 1, len(inputs.obs))
    return {
        "thinning.mean": lambda: partial(nv.thinning.mean, 10, capture),
        "thinning.variance": lambda: partial(nv.thinning.variance, 10, capture, 0.5),
        "thinning.zero_probability": lambda: partial(nv.thinning.zero_probability, 10, capture, 0.5),
        "thinning.generating_function": lambda: partial(nv.thinning.generating_function, 0.5, 10, capture, 0.5),
        "thinning.non_detection": lambda: partial(nv.thinning.non_detection, 10, capture),
    }


def dataset_rows(inputs):
    n_cells = min(len(inputs.obs), MOST_DENSE_CELLS)
    return {
        "datasets.pbmc, always 700 cells": lambda: nv.datasets.pbmc,
        "datasets.simulate, dense": lambda: partial(nv.datasets.simulate, n_cells, N_DENSE_GENES),
    }


def all_rows(inputs):
    rows = preprocessing_rows(inputs) | fitting_rows(inputs) | tool_rows(inputs) | result_rows(inputs)
    rows |= plot_rows(inputs) | closed_form_rows(inputs) | dataset_rows(inputs)
    timed = {name.partition(",")[0] for name in rows}
    modules = ("pp", "tl", "get", "io", "pl", "thinning", "datasets")
    public = {f"{module}.{name}" for module in modules for name in getattr(nv, module).__all__}
    if public - timed:
        raise NotImplementedError(f"No row times {sorted(public - timed)}.")
    return rows


def time_row(prepare, is_compiled):
    elapsed = seconds(prepare())
    if is_compiled and elapsed >= LONG_CALL:
        return elapsed
    return min(elapsed, seconds(prepare()))


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", default="", help="time the rows whose names match this pattern")
    arguments.add_argument("--cells", type=int, nargs="+", default=[3000, 300_000])
    arguments.add_argument("--slow-peers", action="store_true", help="time Scanpy's slowest calls at every size")
    options = arguments.parse_args()
    plt.switch_backend("agg")
    source = read(options.data, "Sorted")
    times = {}
    with tempfile.TemporaryDirectory() as scratch:
        for n_cells in options.cells:
            is_first = n_cells == options.cells[0]
            left_out = () if is_first or options.slow_peers else SLOW_PEERS
            for name, prepare in all_rows(Inputs(source, n_cells, Path(scratch))).items():
                if re.search(options.only, name) and name not in left_out:
                    times.setdefault(name, {})[f"{n_cells:,} cells"] = time_row(prepare, is_compiled=not is_first)
    show(f"Seconds; dense rows have {N_DENSE_GENES:,} genes and at most {MOST_DENSE_CELLS:,} cells", times)


if __name__ == "__main__":
    run(main)

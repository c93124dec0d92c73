"""Every public function at several sizes, in seconds once compiled, beside Scanpy's nearest equivalent."""

import io
import re
import warnings

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import scanpy as sc
from common import parser, resampled_cells, seconds
from speed import VARIANTS

import nbvcp as nv

LONG_CALL = 30  # seconds; shorter calls are repeated, since compiling and cold memory would weigh too much


def plot(name):
    def draw(adata):
        figure = getattr(nv.pl, name)(adata, show=False).figure
        figure.savefig(io.BytesIO())
        plt.close(figure)

    return draw


def on_copy(step):
    """Run on a new object around the same counts."""
    return lambda adata: step(ad.AnnData(adata.X, obs=adata.obs[["label"]].copy(), var=adata.var[[]].copy()))


def log_normalised(adata):
    adata = ad.AnnData(adata.X.copy(), obs=adata.obs[["label"]].copy())
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    return adata


def calls(fitted):
    genes, logged = fitted.var["nbvcp_mean"].nlargest(20).index, log_normalised(fitted)
    yield "Scanpy: copy, normalize_total, log1p", log_normalised
    yield "pp.normalize", on_copy(nv.pp.normalize)
    for name, arguments in VARIANTS.items():
        yield f"tl.nbvcp, {name}", on_copy(lambda a, arguments=arguments: nv.tl.nbvcp(a, **arguments))
    yield "tl.project", on_copy(lambda a: nv.tl.project(a, fitted))
    for kind in ("norm", "log1p", "resampled"):
        yield f"tl.nbvcp, {kind} only", on_copy(lambda a, kind=kind: nv.tl.nbvcp(a, outputs=kind))
    some = fitted[:, fitted.var["nbvcp_mean"].nlargest(2000).index].copy()
    yield (
        "Scanpy: Pearson residuals, 2,000 genes",
        lambda _: sc.experimental.pp.normalize_pearson_residuals(some[:100_000].copy()),
    )
    for kind in ("denoised", "fractions", "residuals"):
        yield f"tl.nbvcp, {kind}, 2,000 genes", lambda _, kind=kind: nv.tl.nbvcp(some[:100_000].copy(), outputs=kind)
    yield "Scanpy: get.obs_df, 20 genes", lambda a: sc.get.obs_df(a, list(genes))
    yield "get.expression, 20 genes", lambda a: nv.get.expression(a, "denoised", genes=genes)
    yield (
        "get.expression, 2 genes with intervals",
        lambda a: nv.get.expression(a, "denoised", genes=genes[:2], interval=0.95),
    )
    yield "get.composition", nv.get.composition
    yield "get.posterior, 3,000 cells", lambda a: nv.get.posterior(a, cells=slice(3000))
    yield "Scanpy: downsample_counts", lambda a: sc.pp.downsample_counts(ad.AnnData(a.X.copy()), counts_per_cell=700)
    yield "pp.thin", on_copy(lambda a: nv.pp.thin(a, 0.5))
    yield "pp.round_counts", lambda a: nv.pp.round_counts(ad.AnnData(a.X * np.float32(0.9)))
    yield "pp.split", on_copy(nv.pp.split)
    yield "pp.split, Dirichlet-multinomial", lambda a: nv.pp.split(a.copy(), method="dirichlet-multinomial")
    yield "Scanpy: Wilcoxon test", lambda _: sc.tl.rank_genes_groups(logged, "label", method="wilcoxon")
    yield "tl.markers", lambda a: nv.tl.markers(a, "label")
    yield "tl.markers, 16 samples", lambda a: nv.tl.markers(a, "half", sample="donor", within="label", key_added="half")
    yield "get.markers", nv.get.markers
    yield "get.summary", lambda a: nv.get.summary(a, "donor")
    yield "get.verdict", nv.get.verdict
    yield "tl.saturation", nv.tl.saturation
    yield "tl.compare, two models", lambda a: nv.tl.compare(a, {"default": {}, "own p": {"shared_p": False}})
    yield "Scanpy: highly_variable_genes", lambda _: sc.pp.highly_variable_genes(logged)
    yield "tl.goodness_of_fit", lambda a: nv.tl.goodness_of_fit(a.copy())
    yield from ((f"pl.{name}", plot(name)) for name in nv.pl.__all__ if name not in ("compare", "factors"))
    embedded = ad.AnnData(fitted.X)  # the calls after the first need its result; `--only factors` runs them all
    yield "tl.nbvcp, n_factors=30", lambda _: nv.tl.nbvcp(embedded, n_factors=30, outputs=())
    yield "tl.project, with factors", on_copy(lambda a: nv.tl.project(a, embedded, outputs=()))
    yield "pl.factors", lambda _: plot("factors")(embedded)
    yield "pl.diagnostics, with factors", lambda _: plot("diagnostics")(embedded)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", default="", help="run the calls whose names match this pattern")
    options = arguments.parse_args()
    source = ad.read_h5ad(options.data / "zheng_sorted_pbmc.h5ad")
    for n_cells in (3000, 300_000):
        counts, origin = resampled_cells(source.X, n_cells)
        adata = ad.AnnData(counts)
        adata.obs["label"] = source.obs["label"].array[origin]
        adata.obs["donor"], adata.obs["half"] = np.random.default_rng(0).integers([[8], [2]], size=(2, n_cells))
        nv.tl.nbvcp(adata, outputs=())
        print(f"\n{n_cells:,} cells (dense outputs on at most 100,000)")
        for name, call in calls(adata):
            if re.search(options.only, name):
                elapsed = seconds(call, adata)
                if elapsed < LONG_CALL:
                    elapsed = min(elapsed, seconds(call, adata))
                print(f"{name:45}{elapsed:8.2f} s", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    plt.switch_backend("agg")
    main()

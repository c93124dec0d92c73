"""Batches integrated by us, by Harmony and optionally by scVI: do they mix, and do cell types stay apart?"""

import warnings
from pathlib import Path

import designs
import numpy as np
import pandas as pd
from common import parser, resampled_cells, show
from embedding import components, load, ours, scanpy_values, scvi_embedding, with_batches
from neighbourhoods import mixing, wrong
from scoring import neighbours


def harmony(points, batch):
    import harmonypy

    result = harmonypy.run_harmony(points.astype(float), pd.DataFrame({"b": batch.astype(str)}), "b", verbose=False)
    return np.asarray(result.Z_corr)


METHODS = {
    "PCA": lambda study: components(scanpy_values(study.counts, study.batch), 50),
    "Harmony": lambda study: harmony(METHODS["PCA"](study), study.batch),
    "scVI": lambda study: scvi_embedding(study.counts, study.batch),
    "no batch_key": lambda study: ours(study.counts),
    "ours": lambda study: ours(study.counts, study.batch),
}


def embedding(study, name, method, cache):
    """Compute an embedding, or read a peer's from the cache."""
    if cache is None or method in ("ours", "no batch_key"):
        return METHODS[method](study)
    path = cache / f"{name}, {method}.npy"
    if not path.exists():
        np.save(path, METHODS[method](study))
    return np.load(path)


def scores(study, points):
    nearest = neighbours(points)
    found = {"mixing": mixing(study.batch, nearest, study.label, study.judged)}
    if study.label is not None:
        found["wrong"] = wrong(study.label, nearest)
    return found


def scib_totals(study, embeddings, unintegrated):
    """Return scib-metrics' unscaled total for each embedding."""
    from scib_metrics.benchmark import Benchmarker

    adata = with_batches(study.counts, study.batch.astype(str))
    adata.obs["label"] = pd.Categorical(study.label.astype(str))
    adata.obsm = {**embeddings, "unintegrated": unintegrated}
    benchmark = Benchmarker(
        adata, "batch", "label", list(embeddings), pre_integrated_embedding_obsm_key="unintegrated", progress_bar=False
    )
    benchmark.benchmark()
    return benchmark.get_results(min_max_scale=False)["Total"][list(embeddings)].astype(float)


def table(studies, methods, options, scib=False):
    rows = {}
    for name, study in studies:
        embeddings = {method: embedding(study, name, method, options.cache) for method in methods}
        rows[name] = {
            (measure, method): value
            for method, points in embeddings.items()
            for measure, value in scores(study, points).items()
        }
        if scib and study.label is not None:
            totals = scib_totals(study, embeddings, embedding(study, name, "PCA", options.cache))
            rows[name] |= {("scib", method): total for method, total in totals.items()}
    return pd.DataFrame.from_dict(rows, orient="index").sort_index(axis=1)


def small_batches(folder, n_cells=200_000, sd=1.0):
    """Return how far eight biased batches of 30 cells lie from where they belong, beside what chance gives."""
    adata = load(folder, "zheng_sorted_pbmc")
    counts, origin = resampled_cells(adata.X, n_cells)
    batch = np.where(np.arange(n_cells) < 240, 1 + np.arange(n_cells) // 30, 0)
    counts = designs.plant(counts, batch, np.random.default_rng(0), sd)
    offsets = {}
    for method, key in (("no batch_key", None), ("ours", batch)):
        points = pd.DataFrame(ours(counts, key))
        # Each cell has unbiased copies, which show where it belongs.
        home = points[batch == 0].groupby(origin[batch == 0]).mean().loc[origin[:240]].to_numpy()
        errors = (points[:240] - home).groupby(batch[:240])
        offsets[method] = np.linalg.norm(errors.mean(), axis=1)
    offsets["noise"] = np.linalg.norm(errors.sem(), axis=1)
    return pd.DataFrame(offsets).assign(kept=lambda table: table["ours"] / table["no batch_key"])


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--scvi", action="store_true", help="add scVI on the real studies, which takes an hour")
    arguments.add_argument("--scib", action="store_true", help="add scib-metrics' total on the real studies")
    arguments.add_argument("--cache", type=Path, help="a folder in which to keep the peers' embeddings")
    options = arguments.parse_args()
    methods = ["Harmony", "scVI", "ours"] if options.scvi else ["Harmony", "ours"]
    studies = ((name, designs.real(options.data, name)) for name in designs.REAL)
    real = table(studies, methods, options, options.scib)
    show("Real studies", real)
    show("Their means", real.mean().unstack())
    # One wrong neighbour in a thousand is added, since some studies have none.
    ratios = (real["wrong"] + 0.001).div(real["wrong", "Harmony"] + 0.001, axis=0)
    show("Geometric mean of wrong neighbours, over Harmony's", np.exp(np.log(ratios).mean()))
    arranged = {"Planted": designs.PLANTED, "Types not shared": designs.UNSHARED, "One type": designs.ONE_POPULATION}
    for title, makers in arranged.items():
        studies = ((name, make(options.data)) for name, make in makers.items())
        show(title, table(studies, ["Harmony", "no batch_key", "ours"], options))
    show("Small batches in a large study", small_batches(options.data))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()

"""The factor model's embedding beside its peers, on every cell data set, at full depth and thinned."""

import pickle
import warnings
from dataclasses import dataclass
from pathlib import Path

import anndata as ad
import neighbourhoods as judge
import numpy as np
import pandas as pd
import scanpy as sc
import scoring
from common import parser, show
from neighbourhoods import totals
from scipy import sparse
from sklearn.decomposition import PCA

import nbvcp as nv

# Each set's columns of labels. The first serves for Leiden and for rare populations.
SETS = {
    "zheng_sorted_pbmc": ["label"],
    "kang_ifnb": ["label"],
    "mixology_rnamix_celseq2": ["label"],
    "mixology_2protocols": ["label"],
    "kang_8donors": ["label", "donor", "condition"],
    "pbmc3k": ["label"],
    "cite_pbmc_bremsc": ["label"],
    "baron_pancreas_human1": ["label"],
    "worm_embryo": ["label"],
    "pbmc_3chemistries": [],
    "xenium_breast": [],
    "visium_shallow": [],
}
EXPERIMENTAL = [
    ("zheng_sorted_pbmc", "wrong_label"),
    ("kang_ifnb", "wrong_label"),
    ("mixology_rnamix_celseq2", "wrong_label"),
    ("mixology_2protocols", "wrong_label"),
    ("kang_8donors", "wrong_donor"),
]
# Share of cells that are thinned again, share of their molecules that is kept, and the least total of a cell.
DESIGNS = {"full": (0, 1, 50), "quarter": (1, 0.25, 50), "half": (0.5, 0.25, 200), "minority": (0.15, 0.2, 200)}
# Populations that are cut to 1% of the cells, all at once.
RARE = {"zheng_sorted_pbmc": 3, "pbmc3k": 3, "baron_pancreas_human1": 3, "cite_pbmc_bremsc": 2}


@dataclass
class Task:
    counts: sparse.csr_matrix  # what the methods see
    held_out: sparse.csr_matrix
    profiles: sparse.csr_matrix
    thinned: np.ndarray
    labels: dict[str, np.ndarray]  # -1 where there is none
    protein: np.ndarray | None
    rare: np.ndarray  # the labels that were cut to 1%


def load(folder, name, least=200):
    adata = ad.read_h5ad(folder / f"{name}.h5ad")
    adata = adata[totals(adata.X) >= least]
    adata = adata[:, np.asarray((adata.X > 0).sum(0)).ravel() >= 3].copy()
    adata.X = sparse.csr_matrix(adata.X, dtype=np.float32)
    return adata


def codes(column):
    return pd.Categorical(column).codes.astype(int)


def cut_to_one_percent(labels, how_many, rng):
    """Return the cells to keep, and the labels cut: every second one by size, from the second largest on."""
    rare = np.argsort(-np.bincount(labels[labels >= 0]), kind="stable")[1::2][:how_many]
    keep = ~np.isin(labels, rare)
    size = max(round(keep.sum() / (100 - how_many)), 8)
    for label in rare:
        keep[rng.permutation(np.flatnonzero(labels == label))[:size]] = True
    return keep, rare


def make_task(folder, name, design, seed):
    rng = np.random.default_rng(seed)
    share, keep, least = DESIGNS.get(design, DESIGNS["full"])
    adata, rare = load(folder, name, least), np.array([], int)
    labels = {column: codes(adata.obs[column]) for column in SETS[name]}
    if design == "rare":
        kept, rare = cut_to_one_percent(labels["label"], RARE[name], rng)
        adata, labels = adata[kept].copy(), {"label": labels["label"][kept]}
    before = scoring.binomial(adata.X, 0.8, rng)
    thinned = rng.permutation(adata.n_obs) < share * adata.n_obs
    seen, depth = scoring.binomial(before, np.where(thinned, keep, 1.0), rng), totals(before)
    level = scoring.binomial(before, np.minimum(np.percentile(depth, 10) / depth, 1), rng)
    profiles = sparse.csr_matrix(sparse.diags(1 / np.maximum(totals(level), 1)) @ level)
    protein = np.asarray(adata.obsm["protein"], float) if "protein" in adata.obsm else None
    return Task(seen, adata.X - before, profiles, thinned, labels, protein, rare)


def ours(counts, batch=None, n_factors=30):
    adata = with_batches(counts, batch)
    nv.tl.nbvcp(adata, n_factors=n_factors, batch_key=None if batch is None else "batch", outputs=())
    return adata.obsm["X_nbvcp"]


def with_batches(counts, batch):
    adata = ad.AnnData(counts.copy())
    if batch is not None:
        adata.obs["batch"] = pd.Categorical(batch)
    return adata


def components(values, n):
    pca = PCA(n, svd_solver="randomized", iterated_power=7, n_oversamples=20, random_state=0)
    return pca.fit_transform(np.asarray(values, np.float32))


def scanpy_values(counts, batch=None):
    adata = with_batches(counts, batch)
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000, batch_key=None if batch is None else "batch")
    return adata.X[:, adata.var["highly_variable"].to_numpy()].toarray()


def scvi_embedding(counts, batch=None):
    import scvi

    adata = with_batches(counts[:, scoring.variable_genes(counts)], batch)
    scvi.model.SCVI.setup_anndata(adata, batch_key=None if batch is None else "batch")
    size = {} if batch is None else {"n_layers": 2, "n_latent": 30}  # as its tutorial on integration has them
    model = scvi.model.SCVI(adata, gene_likelihood="nb", **size)
    model.train(enable_progress_bar=False)
    return model.get_latent_representation()


def peers(counts):
    """Return each peer's embedding. `scanpy50` is Scanpy's default pipeline."""
    logged, genes = scanpy_values(counts), scoring.variable_genes(counts)
    plain = components(logged, 50)
    scaled = components(np.minimum((logged - logged.mean(0)) / (logged.std(0) + 1e-12), 10), 50)
    return {
        "scanpy50": plain,
        "scanpy15": plain[:, :15],
        "scaled50": scaled,
        "scaled15": scaled[:, :15],
        "pearson": components(scoring.pearson_residuals(counts)[:, genes], 30),
        "log1p": components(nv.pp.normalize(ad.AnnData(counts), copy=True).X[:, genes].toarray(), 30),
    }


def score(task, design, points):
    nearest = scoring.neighbours(points)
    if design in ("half", "minority"):
        return {"leak": scoring.leak(task, points), "sorting": judge.sorting(task.thinned, nearest)}
    if design == "rare":
        labels = task.labels["label"]
        return {"rare_found": np.mean([1 - judge.wrong(labels, nearest, labels == label) for label in task.rare])}
    scores = {f"wrong_{column}": judge.wrong(labels, nearest) for column, labels in task.labels.items()}
    scores["signal"] = judge.level_signal(task.held_out, task.profiles, nearest)
    if design == "full":
        scores["hubs"] = scoring.hubness(totals(task.counts), nearest)
    if task.labels:
        scores["ari"] = judge.leiden_ari(task.labels["label"], points)
    if task.protein is not None:
        scores["antibodies"] = judge.antibodies(task.protein, nearest)
    return scores


def peer_scores(task, design, cache):
    if cache and cache.exists():
        return pickle.loads(cache.read_bytes())
    quick = design in ("half", "minority")
    embeddings = {"scanpy50": components(scanpy_values(task.counts), 50)} if quick else peers(task.counts)
    scores = {peer: score(task, design, points) for peer, points in embeddings.items()}
    if cache:
        cache.write_bytes(pickle.dumps(scores))
    return scores


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--sets", nargs="+", default=list(SETS))
    arguments.add_argument("--designs", nargs="+", default=[*DESIGNS, "rare"])
    arguments.add_argument("--seed", type=int, default=2)
    arguments.add_argument("--factors", type=int, default=30)
    arguments.add_argument("--scvi", action="store_true", help="add scVI, which takes minutes on each set")
    arguments.add_argument("--cache", type=Path, help="a folder in which to keep the peers' scores")
    options, rows = arguments.parse_args(), {}
    for name in options.sets:
        for design in (design for design in options.designs if design != "rare" or name in RARE):
            task = make_task(options.data, name, design, options.seed)
            results = peer_scores(task, design, options.cache and options.cache / f"{name}-{design}-{options.seed}.pkl")
            if options.scvi:
                results["scVI"] = score(task, design, scvi_embedding(task.counts))
            results["ours"] = score(task, design, ours(task.counts, n_factors=options.factors))
            for method, scores in results.items():
                for measure, value in scores.items():
                    rows.setdefault((design, measure, name), {})[method] = value
    table = pd.DataFrame.from_dict(rows, orient="index").sort_index()
    show("In percent", 100 * table, 1)
    for design in sorted({"full", "quarter"} & set(options.designs)):
        part = table.loc[design]
        experimental = part.reindex([(measure, name) for name, measure in EXPERIMENTAL]).median()
        summary = {"median wrong, experimental labels": experimental, "mean ARI": part.loc["ari"].mean()}
        show(design, 100 * pd.DataFrame(summary).T, 1)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()

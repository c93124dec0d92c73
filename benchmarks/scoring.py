"""Scores of neighbourhoods and of tests, independent of any method. Labels are integers, with -1 for none."""

import numpy as np
import pandas as pd
import peers
from data import as_anndata, by_entry, dense, totals
from scipy import sparse, stats
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

N_NEIGHBOURS = 15  # Scanpy's default
LEVEL = 0.05  # of every test
RESOLUTIONS = (0.5, 1)
# Percent that is added to both sides of a ratio of wrong neighbours, since some sets have none.
ADDED_WRONG = 0.1
# Weights of the neighbours' composition, beside that of all cells. The best one counts.
NEIGHBOUR_WEIGHTS = (0.5, 0.7, 0.85)


def neighbours(points):
    """Return the rows of each cell's nearest other cells."""
    return NearestNeighbors(n_neighbors=N_NEIGHBOURS).fit(points).kneighbors(return_distance=False)


def wrong(labels, nearest, cells=None):
    """Return the percentage of the labelled neighbours of labelled cells that carry another label."""
    judged = labels >= 0
    if cells is not None:
        judged &= cells
    theirs = labels[nearest[judged]]
    differs = theirs != labels[judged, None]
    return 100 * differs[theirs >= 0].mean()


def wrong_ratio(ours, theirs):
    return (ours + ADDED_WRONG) / (theirs + ADDED_WRONG)


def agreement(labels, nearest, cells=None):
    """Return the share of neighbours that carry the cell's own label."""
    return 1 - wrong(labels, nearest, cells) / 100


def mixing(batch, nearest, labels=None, cells=None):
    """Return the share of neighbours from other batches, over that expected within the cell's own label."""
    table = pd.DataFrame({"batch": batch, "label": 0 if labels is None else labels})
    of_label = table.groupby("label")["batch"].transform("size")
    of_label_and_batch = table.groupby(["label", "batch"])["batch"].transform("size")
    table["expected"] = 1 - of_label_and_batch / of_label
    table["observed"] = (batch[nearest] != batch[:, None]).mean(axis=1)
    if cells is not None:
        table = table[cells]
    if not table["expected"].any():
        return np.nan
    return table["observed"].mean() / table["expected"].mean()


def antibodies(protein, nearest):
    """Return the mean R² of the centred log antibody counts, each predicted by the neighbours' mean."""
    logged = np.log1p(np.asarray(protein, float))
    logged -= logged.mean(axis=1, keepdims=True)
    errors = logged - logged[nearest].mean(axis=1)
    return np.mean(1 - (errors**2).mean(axis=0) / logged.var(axis=0))


def hubs(counts, nearest):
    """Return the rank correlation of a cell's total with the number of cells whose neighbour it is."""
    in_degree = np.bincount(nearest.ravel(), minlength=len(nearest))
    return stats.spearmanr(totals(counts), in_degree).statistic


def sorting(thinned, nearest):
    """Return how much more often a thinned cell's neighbours are thinned than another cell's are."""
    share = thinned[nearest].mean(axis=1)
    return share[thinned].mean() - share[~thinned].mean()


def leak(thinned, points):
    """Return the adjusted R² of "was thinned" on the coordinates."""
    n_cells, n_coordinates = points.shape
    target = np.where(thinned, 1.0, 0.0)
    design = np.column_stack([np.ones(n_cells), points])
    residuals = target - design @ np.linalg.lstsq(design, target)[0]
    return 1 - residuals.var() / target.var() * (n_cells - 1) / (n_cells - n_coordinates - 1)


def neighbour_sums(values, nearest):
    """Add up the rows of each cell's neighbours."""
    n_cells = len(nearest)
    cells = np.repeat(np.arange(n_cells), N_NEIGHBOURS)
    graph = sparse.csr_matrix((np.ones(nearest.size, np.float32), (cells, nearest.ravel())), (n_cells, n_cells))
    return graph @ dense(values.astype(np.float32))


def signal(held_out, compositions, nearest):
    """Return the nats for each held-out molecule that the neighbours' composition gains over that of all cells."""
    cells = by_entry(held_out, np.arange(len(nearest)))
    local = neighbour_sums(compositions, nearest)[cells, held_out.indices] / N_NEIGHBOURS
    overall = np.ravel(compositions.mean(axis=0))[held_out.indices]
    ratio = np.divide(local, overall, out=np.ones(held_out.nnz), where=overall > 0)
    # Every cell counts alike, however many molecules it has.
    share = held_out.data / totals(held_out)[cells] / len(nearest)
    return max(share @ np.log(weight * ratio + 1 - weight) for weight in NEIGHBOUR_WEIGHTS)


def leiden_ari(labels, points, n_seeds=1):
    """Return the adjusted Rand index of Leiden's clusters, as the mean over resolutions and seeds."""
    graph = peers.neighbour_graph(points)
    known = labels >= 0
    scores = []
    for resolution in RESOLUTIONS:
        for seed in range(n_seeds):
            clusters = peers.leiden(graph, resolution, seed)
            scores.append(adjusted_rand_score(labels[known], clusters[known]))
    return np.mean(scores)


def scib_total(points, uncorrected, batch, labels):
    """Return scib-metrics' unscaled total."""
    from scib_metrics.benchmark import Benchmarker

    adata = as_anndata(uncorrected, batch=batch.astype(str), label=labels.astype(str))
    adata.obsm["corrected"] = points
    adata.obsm["uncorrected"] = uncorrected
    benchmark = Benchmarker(
        adata, "batch", "label", ["corrected"], pre_integrated_embedding_obsm_key="uncorrected", progress_bar=False
    )
    benchmark.benchmark()
    return float(benchmark.get_results(min_max_scale=False).loc["corrected", "Total"])


def called(pvalues):
    """Mark the genes that pass Benjamini and Hochberg's adjustment."""
    return stats.false_discovery_control(np.nan_to_num(pvalues, nan=1)) < LEVEL


def hits(table):
    """Mark the genes that one of our marker tables calls."""
    return table["pvals_adj"].to_numpy() < LEVEL


def discoveries(pvalues, is_called, truth):
    """Score a test against the planted genes."""
    ranked = np.argsort(np.nan_to_num(pvalues, nan=1), kind="stable")
    true_so_far = np.cumsum(truth[ranked])
    precision = true_so_far / np.arange(1, len(truth) + 1)
    return {
        "True hits": np.count_nonzero(is_called & truth),
        "False discovery rate": np.count_nonzero(is_called & ~truth) / max(np.count_nonzero(is_called), 1),
        "Found at an actual 0.05": true_so_far[precision >= 1 - LEVEL].max(initial=0),
    }

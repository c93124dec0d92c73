"""Observed against expected, for each gene and cell, from one pass over the non-zeros."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.special import kl_div

from ._chebyshev import Chebyshev
from ._counts import Counts, Summary, per_entry, with_values
from ._distribution import CountDistribution
from ._fit import Cells, Fit, Genes

_BINS = 8  # counts from 0 to 7 have their own bins, and the rest share one
_CELLS_AT_ONCE = 200_000
# A cell is scored on genes with at least this mean; one molecule of a rarer gene would swamp the rest.
_LEAST_MEAN = 0.05
# The log of a residual variance is near enough normal when its standard deviation is below this.
_LARGEST_ERROR = 0.15


class Goodness(NamedTuple):
    """Genes are judged on the cells above the depth floor."""

    genes: pd.DataFrame
    cell_score: np.ndarray


def goodness(counts: Counts, fit: Fit) -> Goodness:
    """Compare the counts with the fit."""
    real, fitted = fit.real_cells, fit.genes.fitted
    n_cells = real.sum()
    if not n_cells or not fitted.any():
        raise ValueError("The object has no fitted genes left, or only near-empty cells.")
    genes = fit.genes[fitted]
    means = fit.group_means[fitted] @ fit.group_weights
    scored = means >= min(_LEAST_MEAN, np.median(means))
    work = partial(_observe, genes=genes, fitted=fitted, scored=scored)
    of_cells, observed = counts.reduce(work, fit.cells, real)

    expected: dict[str, np.ndarray] = {}
    cell_score = of_cells["residuals"]
    for members, weights, model in _on_nodes(genes, fit.cells, real):
        mean, variance = model.mean, model.variance
        at_zero = mean**2 / variance  # the squared residual of a zero, and the gene's information on capture
        cell_score[members] += weights @ at_zero[:, scored].sum(1)
        if not real[members[0]]:
            continue
        cells, leverage = weights.sum(0), fit.cells.capture_cv[members] ** 2 @ weights
        sums = {
            "mean": cells @ mean,
            "square": cells @ (variance + mean**2),
            "at_zero": cells @ at_zero,
            "absorbed": leverage @ at_zero,
            "kurtosis": cells @ model.kurtosis,
            "bins": np.array([cells @ probability for probability in model.small_count_probabilities(_BINS)]),
            "ungated_zeros": cells @ (1 + model.theta) ** -model.r,
        }
        expected = {name: expected.get(name, 0) + values for name, values in sums.items()}

    bins = observed["bins"].T.astype(float)
    bins[0] = n_cells - bins.sum(0)
    residual_variance = (observed["residuals"] + expected["at_zero"]) / n_cells
    misfit = np.maximum(
        _histogram_score(bins, np.vstack([expected["bins"], n_cells - expected["bins"].sum(0)])),
        _variance_score(residual_variance, 1 - expected["absorbed"] / n_cells, expected["kurtosis"] / n_cells, n_cells),
    )
    # Noise in the fitted captures biases both statistics a little, which many shallow cells would make significant.
    misfit /= np.sqrt(1 + n_cells * np.mean(fit.cells.capture_cv[real] ** 2) ** 2 / 4)
    columns = {
        "residual_variance": residual_variance,
        "zeros_expected": expected["bins"][0] / n_cells,
        "zeros_observed": bins[0] / n_cells,
        "zeros_ungated": expected["ungated_zeros"] / n_cells,
        "misfit": misfit,
        # Bonferroni over the histogram's tail and the variance's two.
        "misfit_fdr": stats.false_discovery_control(np.minimum(3 * stats.norm.sf(misfit), 1)),
    }
    for name, sums in (("observed", observed), ("expected", expected)):
        columns[f"mean_{name}"] = sums["mean"] / n_cells
        columns[f"variance_{name}"] = sums["square"] / n_cells - columns[f"mean_{name}"] ** 2
    table = pd.DataFrame(columns, index=np.flatnonzero(fitted)).reindex(np.arange(len(fitted)))
    return Goodness(table, cell_score / scored.sum())


def _on_nodes(
    genes: Genes, cells: Cells, real: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, CountDistribution]]:
    """Yield like cells, their weights on a few captures, and the genes' distributions at those captures."""
    kinds = 2 * cells.group + real
    for kind in np.unique(kinds):
        alike = np.flatnonzero(kinds == kind)
        for members in np.array_split(alike, -(-len(alike) // _CELLS_AT_ONCE)):
            x = np.log(cells.relative_capture[members])
            grid = Chebyshev(x.min(), x.max() + 1e-3, 8 + int(6 * np.ptp(x)))
            nodes, weights = (x, np.eye(len(x))) if len(x) <= grid.size else (grid.nodes, grid.weights(x))
            yield members, weights, genes.counts(np.exp(nodes), kind // 2)


def _observe(
    block: sparse.csr_array, cells: Cells, real: np.ndarray, *, genes: Genes, fitted: np.ndarray, scored: np.ndarray
) -> Summary:
    block = block if fitted.all() else block[:, fitted]
    gene, count, n_genes = block.indices.astype(np.intp), block.data.astype(float), block.shape[1]
    r = genes.r[gene, per_entry(block, cells.group)] if genes.r.shape[1] > 1 else genes.r[:, 0][gene]
    theta = per_entry(block, cells.relative_capture) * genes.theta[gene]
    model = CountDistribution(r, theta, genes.gate[gene] if genes.gate.any() else np.zeros(()))
    # How far each squared residual exceeds that of a zero.
    residuals = with_values(block, count * (count - 2 * model.mean) / model.variance)
    counted = real.astype(float)
    keys = gene * (_BINS + 1) + np.minimum(block.data, _BINS)
    sums = {
        "residuals": counted @ residuals,
        "mean": counted @ with_values(block, count),
        "square": counted @ with_values(block, count**2),
        "bins": np.bincount(keys[per_entry(block, real)], minlength=n_genes * (_BINS + 1)).reshape(n_genes, -1),
    }
    return Summary({"residuals": residuals @ scored.astype(float)}, sums)


def _histogram_score(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the G statistic of each gene's histogram as a normal score, by Wilson and Hilferty's cube root."""
    # A floor, since one cell in a bin that hardly ever fills is weaker evidence than the asymptotics make it.
    statistic = 2 * kl_div(observed, np.maximum(expected, 0.01)).sum(0)
    freedom = np.maximum(np.minimum(np.maximum(expected, 0) * 4, 1).sum(0) - 1, 1)
    return (np.cbrt(statistic / freedom) - 1 + 2 / (9 * freedom)) / np.sqrt(2 / (9 * freedom))


def _variance_score(observed: np.ndarray, expected: np.ndarray, kurtosis: np.ndarray, n_cells: int) -> np.ndarray:
    """Return how far each residual variance is from what fitting capture leaves of it, in standard deviations."""
    error = np.sqrt(np.maximum(kurtosis - 1, 1) / n_cells)
    usable = (error < _LARGEST_ERROR) & (expected > 0.5) & (observed > 0)
    score = np.zeros(len(observed))
    score[usable] = np.abs(np.log(observed[usable] / expected[usable])) / error[usable]
    return score

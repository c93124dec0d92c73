"""Observed against expected, for each gene and cell, from one pass over the non-zeros."""

from dataclasses import dataclass
from functools import partial

import numba
import numpy as np
from scipy import sparse, stats
from scipy.special import kl_div

from .._base._fields import Record, spread, stored
from .._counts import Counts, Summary, per_entry
from .._models import Fit

_BINS = 8  # counts from 0 to 7 have their own bins, and the rest share one
# A cell is scored on genes with at least this mean; one molecule of a rarer gene would swamp the rest.
_LEAST_MEAN = 0.05
# The log of a residual variance is near enough normal when its standard deviation is below this.
_LARGEST_ERROR = 0.15
_TAILS = 3  # that Bonferroni's correction counts: the histogram's one, and the variance's two
_MOMENTS = ("residuals", "mean", "square")  # the columns of a table, so that a gene's sums share a line of the cache


@dataclass(frozen=True, kw_only=True)
class Goodness(Record):
    """Each cell's score, and each gene's scores and moments over the cells above the floor."""

    residual_score: np.ndarray = stored("obs")
    residual_variance: np.ndarray = stored("var")
    zeros_expected: np.ndarray = stored("var")
    zeros_observed: np.ndarray = stored("var")
    misfit: np.ndarray = stored("var")
    misfit_fdr: np.ndarray = stored("var")
    moments: dict[str, np.ndarray] | None = None  # for plots


def goodness(counts: Counts, whole_fit: Fit, above_floor: np.ndarray) -> Goodness:
    """Compare the counts with the fit."""
    fitted = whole_fit.fitted
    n_cells = above_floor.sum()
    if not n_cells or not fitted.any():
        raise ValueError("The object has no fitted genes left, or only near-empty cells.")
    fit = whole_fit.subset(genes=fitted)
    scored = fit.mean >= min(_LEAST_MEAN, np.median(fit.mean))
    observe = partial(_observe, fitted=fitted, scored=scored)
    non_zeros = counts.reduce(*fit.by_block(observe), above_floor)
    observed = non_zeros.sums
    zeros_of_cells, zeros_of_genes = fit.zero_residuals(scored, above_floor)
    cell_score = non_zeros.cells["residuals"] + zeros_of_cells
    expected = _expect(fit.subset(above_floor))

    bins = observed["bins"].T.astype(float)
    bins[0] = n_cells - bins.sum(0)
    residual_variance = (observed["residuals"] + zeros_of_genes) / n_cells
    expected_bins = np.vstack([expected["bins"], n_cells - expected["bins"].sum(0)])
    expected_variance = 1 - expected["absorbed"] / n_cells
    misfit = np.maximum(
        _histogram_score(bins, expected_bins),
        _variance_score(residual_variance, expected_variance, expected["kurtosis"] / n_cells, n_cells),
    )
    # Noise in the fitted captures biases both statistics a little, which many shallow cells would make significant.
    bias = np.mean(fit.capture_cv[above_floor] ** 2) / 2
    misfit /= np.sqrt(1 + n_cells * bias**2)
    moments = {"zeros_ungated": expected["ungated_zeros"] / n_cells}
    for name, sums in (("observed", observed), ("expected", expected)):
        moments[f"mean_{name}"] = sums["mean"] / n_cells
        moments[f"variance_{name}"] = sums["square"] / n_cells - moments[f"mean_{name}"] ** 2
    return Goodness(
        residual_score=cell_score / scored.sum(),
        residual_variance=residual_variance,
        zeros_expected=expected["bins"][0] / n_cells,
        zeros_observed=bins[0] / n_cells,
        misfit=misfit,
        misfit_fdr=stats.false_discovery_control(np.minimum(_TAILS * stats.norm.sf(misfit), 1)),
        moments={name: spread(values, fitted) for name, values in moments.items()},
    ).spread(fitted)


def _expect(fit: Fit) -> dict[str, np.ndarray]:
    """Sum each gene's expectations over the cells."""
    expected: dict[str, np.ndarray] = {}
    for model, cells, capture_variance, genes in fit.stand_ins():
        mean = model.mean
        variance = model.variance
        of_one_cell = {
            "mean": mean,
            "square": variance + mean**2,
            "kurtosis": model.kurtosis,
            "bins": np.array(model.small_count_probabilities(_BINS)),
            "ungated_zeros": (1 + model.theta) ** -model.r,
        }
        sums = {name: (cells * values).sum(-2) for name, values in of_one_cell.items()}
        # Fitting a cell's capture absorbs some of each residual, by the gene's information on that capture.
        sums["absorbed"] = (capture_variance * mean**2 / variance).sum(0)
        for name, values in sums.items():
            if name not in expected:
                expected[name] = np.zeros((*values.shape[:-1], len(fit.r)))
            expected[name][..., genes] += values
    return expected


def _observe(
    block: sparse.csr_array, fit: Fit, above_floor: np.ndarray, *, fitted: np.ndarray, scored: np.ndarray
) -> Summary:
    block = block if fitted.all() else block[:, fitted]
    model = fit.distribution(per_entry(block, np.arange(len(above_floor))), block.indices)
    moments = np.zeros((block.shape[1], len(_MOMENTS)))
    bins = np.zeros((block.shape[1], _BINS + 1))
    of_cells = _add_entries(
        block.data, block.indices, block.indptr, model.mean, model.variance, above_floor, scored, moments, bins
    )
    of_genes = dict(zip(_MOMENTS, moments.T, strict=True))
    return Summary({"residuals": of_cells}, of_genes | {"bins": bins})


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _add_entries(
    data: np.ndarray,
    genes: np.ndarray,
    indptr: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    above_floor: np.ndarray,
    scored: np.ndarray,
    moments: np.ndarray,
    bins: np.ndarray,
) -> np.ndarray:
    """Add the non-zeros to their genes' `moments` and `bins`, and return each cell's sum of residuals."""
    of_cells = np.empty(len(above_floor))
    for cell in range(len(above_floor)):
        score = 0.0
        for entry in range(np.uint32(indptr[cell]), np.uint32(indptr[cell + 1])):
            count = float(data[entry])
            gene = np.uint32(genes[entry])
            excess = count * (count - 2 * mean[entry]) / variance[entry]  # of the squared residual over that of a zero
            score += excess if scored[gene] else 0.0
            if above_floor[cell]:
                for column, value in enumerate((excess, count, count * count)):
                    moments[gene, column] += value
                bins[gene, np.uint32(min(data[entry], _BINS))] += 1
        of_cells[cell] = score
    return of_cells


def _histogram_score(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the G statistic of each gene's histogram as a normal score, by Wilson and Hilferty's cube root."""
    # A floor, since one cell in a bin that hardly ever fills is weaker evidence than the asymptotics make it.
    statistic = 2 * kl_div(observed, np.maximum(expected, 0.01)).sum(0)
    # A bin counts as a whole degree of freedom once a quarter of a cell is expected in it.
    freedom = np.maximum(np.clip(expected * 4, 0, 1).sum(0) - 1, 1)
    variance = 2 / (9 * freedom)
    return (np.cbrt(statistic / freedom) - 1 + variance) / np.sqrt(variance)


def _variance_score(observed: np.ndarray, expected: np.ndarray, kurtosis: np.ndarray, n_cells: int) -> np.ndarray:
    """Return how far each residual variance is from what fitting capture leaves of it, in standard deviations."""
    error = np.sqrt(np.maximum(kurtosis - 1, 1) / n_cells)
    # A gene that sets its cells' capture has lost most of its residuals to it.
    usable = (error < _LARGEST_ERROR) & (expected > 0.5) & (observed > 0)
    score = np.zeros(len(observed))
    score[usable] = np.abs(np.log(observed[usable] / expected[usable])) / error[usable]
    return score

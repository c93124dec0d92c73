"""Each gene's own mean and dispersion, given the cells' captures.

With size factors s, the log-likelihood of a mean μ and a dispersion φ = 1 / r is

    Σ over counts u of [lgamma(u + r) - lgamma(r) + u log(μ φ)]  -  Σ over cells of (u + r) log(1 + s μ φ).

The first sum needs the gene's histogram, and the second only its molecules in narrow bands of s.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import digamma

from .._base._fields import spread
from .._counts import Histogram, Statistics, depth_band, sums_by
from .._math._trend import expression_trend

# The prior variance of log φ around its trend is narrow for a rare gene. It widens with the gene's molecules, so that
# it leaves measured genes alone, up to a limit that keeps those that look Poisson finite.
_NARROWEST, _WIDEST, _MOLECULES_PER_UNIT = 0.25, 9.0, 20
_MOST_STEPS, _TREND_STEPS, _LONGEST_STEP = 40, 5, 1.5
_SETTLED = 0.1  # in posterior deviations; a Newton step this short leaves far less to go


class Bands(NamedTuple):
    """Sums over bands of cells: bands × genes, or bands × 1 where all genes share them."""

    cells: np.ndarray
    size: np.ndarray  # the cells' mean size factor
    molecules: np.ndarray


class Own(NamedTuple):
    """For each gene, or genes × groups."""

    mean: np.ndarray
    dispersion: np.ndarray
    dispersion_sd: np.ndarray


def own_parameters(
    statistics: Statistics, totals: np.ndarray, size: np.ndarray, counted: np.ndarray, group: np.ndarray | None = None
) -> Own:
    """Return genes × groups tables, from the `counted` cells. The first pass suffices if those are all alike."""
    group = np.zeros_like(totals) if group is None else group
    n_groups, n_genes = int(group.max()) + 1, len(statistics.mask)
    bands, band = np.unique(depth_band(np.maximum(totals, 1)), return_inverse=True)
    rows, n_rows = np.where(counted, group * len(bands) + band, -1), n_groups * len(bands)
    if n_groups == 1 and np.array_equal(totals * counted, statistics.totals):
        histogram = statistics.histogram
        sums = [np.array([statistics.by_band.get(band, np.zeros(n_genes)) for band in bands])]
    else:
        histogram, of_rows = sums_by(statistics, np.where(counted, group, -1), rows, n_rows)
        sums = (of_rows[first : first + len(bands)].toarray() for first in range(0, n_rows, len(bands)))  # type: ignore[assignment]
    cells, sizes = (np.bincount(rows[counted], w, n_rows).reshape(n_groups, -1, 1) for w in (None, size[counted]))
    tables = []
    for k, molecules in enumerate(sums):
        used, of_group = cells[k, :, 0] > 0, Histogram(*(values[histogram.group == k] for values in histogram))
        bands_k = Bands(cells[k, used], sizes[k, used] / cells[k, used], molecules[used][:, statistics.mask])
        tables.append(estimate(of_group.of_genes(statistics.mask), bands_k))
    return Own(*(spread(np.transpose(values), statistics.mask) for values in zip(*tables, strict=True)))


def estimate(histogram: Histogram, bands: Bands) -> Own:
    """Return each gene's mean count, and the mode and deviation of its dispersion."""
    molecules = bands.molecules.sum(0)
    mean, seen = molecules / np.maximum(bands.cells.sum(0), 1), molecules > 0
    if not seen.any():
        return Own(mean, np.ones_like(mean), np.full_like(mean, _WIDEST**0.5))
    of_seen = Bands(*(values if values.shape[1] == 1 else values[:, seen] for values in bands))
    log_dispersion, variance = _solve(histogram.of_genes(seen), of_seen)
    # A gene without a molecule is taken to be like the rarest of the others.
    rarest = molecules[seen] == molecules[seen].min()
    dispersion = np.exp(spread(log_dispersion, seen, log_dispersion[rarest].mean()))
    return Own(mean, dispersion, dispersion * np.sqrt(spread(variance, seen, _WIDEST)))


def _solve(histogram: Histogram, bands: Bands) -> tuple[np.ndarray, np.ndarray]:
    """Take Newton steps in log μ and log φ, which are orthogonal, while the prior's trend settles."""
    cells, size, by_band = bands
    molecules, n_genes = by_band.sum(0), by_band.shape[1]
    gene, count, repeats = (values[histogram.value > 1] for values in histogram[1:])
    mean = molecules / (cells * size).sum(0)
    # Pairs of molecules within a cell, over those that chance would give, estimate 1 + φ.
    pairs, by_chance = np.bincount(gene, repeats * count * (count - 1.0), n_genes), mean**2 * (cells * size**2).sum(0)
    x = np.log(np.maximum((pairs + 2) / (by_chance + 1) - 1, 0.03))
    centre = expression_trend(x * np.minimum(pairs / 10, 1), np.minimum(pairs / 10, 1), molecules)
    precision = 1 / np.minimum(_NARROWEST + molecules / _MOLECULES_PER_UNIT, _WIDEST)
    longest, step = np.full(n_genes, _LONGEST_STEP), np.zeros(n_genes)
    for iteration in range(_MOST_STEPS):
        r = np.exp(-x)
        odds = size * (mean / r)
        p, log_term, shape = odds / (1 + odds), (cells * np.log1p(odds)).sum(0), by_band + cells * r
        expected, information = (shape * p).sum(0), (shape * p / (1 + odds)).sum(0)
        # r times the differences of digamma and r² times those of trigamma, between 1 + r and u + r.
        at = r[gene]
        first = r * np.bincount(gene, repeats * (digamma(count + at) - digamma(1 + r)[gene]), n_genes)
        second = r**2 * np.bincount(gene, repeats * (_trigamma(count + at) - _trigamma(1 + r)[gene]), n_genes)
        slope = np.bincount(gene, repeats * (count - 1), n_genes) - first + r * log_term - expected
        curvature = np.maximum(information + r * (log_term - 2 * (cells * p).sum(0)) - first - second, 0)
        newton = (slope - precision * (x - centre)) / (curvature + precision)
        # The likelihood is not concave, so a gene that overshoots takes shorter steps.
        longest = np.where((newton * step < 0) & (iteration > _TREND_STEPS), longest / 2, longest)
        step = np.clip(newton, -longest, longest)
        x, mean = x + step, mean * np.exp(np.clip((molecules - expected) / information, -1, 1))
        if iteration < _TREND_STEPS:
            determined = curvature / (curvature + precision)
            shift = np.clip(expression_trend(x - centre, determined, molecules), -1, 1)
            centre, x = centre + shift, x + (1 - determined) * shift
        elif (step**2 * (curvature + precision)).max() < _SETTLED**2:
            break
    return x, 1 / (curvature + precision)


def _trigamma(x: np.ndarray) -> np.ndarray:
    """Approximate ψ'(x) for x ≥ 1 to 0.1%, which SciPy would take ten times as long to give exactly."""
    y = 1 / (x + 1)
    return 1 / x**2 + y * (1 + y * (1 / 2 + y / 6))

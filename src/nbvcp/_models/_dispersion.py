"""Each gene's own mean and dispersion, given the cells' captures.

With size factors s, the log-likelihood of a mean μ and a dispersion φ = 1 / r is

    Σ over counts u of [lgamma(u + r) - lgamma(r) + u log(μ φ)]  -  Σ over cells of (u + r) log(1 + s μ φ).

The first sum needs the gene's histogram, and the second only its molecules in narrow bands of s.

One cell, such as a doublet or a PCR jackpot, could carry that likelihood alone, so its count is first cut down.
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
_TREND_STEPS = 5  # in which the prior's trend moves with the genes
_MOST_STEPS = 35  # after those; only a flat likelihood needs more than a few
_LONGEST_STEP = 1.5  # in log φ, beyond which the quadratic approximation fails
_SETTLED = 0.1  # in posterior deviations; a Newton step this short leaves far less to go
# A count is left alone up to what the deepest cells should show, plus so many deviations, plus an ordinary burst.
_DEVIATIONS_KEPT = 4
_RARE = 0.1  # a mean count at which chance seldom brings two molecules together
_UNUSUAL = 1e-3  # the share of rare genes' non-zero counts that are larger than an ordinary burst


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
    mean = molecules / np.maximum(bands.cells.sum(0), 1)
    showing = np.bincount(histogram.gene, histogram.cells, len(mean))
    seen = showing > 0
    known = showing > 1  # variation between cells takes two to show
    if not known.any():
        return Own(mean, np.ones_like(mean), np.full_like(mean, _WIDEST**0.5))
    solution = _solve(*_without_lone_outliers(histogram.of_genes(seen), _of_genes(bands, seen)))
    log_dispersion, variance = (values[known[seen]] for values in solution)
    # The trend rises steeply towards rare genes, and would rank first those that nothing is known of.
    dispersion = np.exp(spread(log_dispersion, known, np.median(log_dispersion)))
    return Own(mean, dispersion, dispersion * np.sqrt(spread(variance, known, _WIDEST)))


def _without_lone_outliers(histogram: Histogram, bands: Bands) -> tuple[Histogram, Bands]:
    """Cut a gene's largest count, if it is unusual, until it holds no more pairs of molecules than all others.

    Pairs within a cell are the evidence of dispersion. Every gene must have a molecule.
    """
    n_genes = bands.molecules.shape[1]
    last = np.cumsum(np.bincount(histogram.gene, minlength=n_genes)) - 1
    largest = histogram.value[last].astype(float)
    molecules = histogram.gene_sums(n_genes)
    other_pairs = histogram.gene_sums(n_genes, power=2) - molecules - largest * (largest - 1)
    matched = 0.5 + np.sqrt(0.25 + np.maximum(other_pairs, 0))  # solves u (u - 1) = other pairs
    burst = _ordinary_burst(histogram, molecules < _RARE * bands.cells.sum(0))
    genes = np.flatnonzero(largest > np.maximum(matched, burst))

    cells, size, by_band = _of_genes(bands, genes)
    rate = (molecules - largest)[genes] / (cells * size).sum(0)
    deepest = rate * np.where(cells > 0, size, 0).max(0)
    explained = burst + deepest + _DEVIATIONS_KEPT * np.sqrt(deepest)
    kept = np.round(np.maximum(matched[genes], deepest))
    excess = np.where(largest[genes] > explained, largest[genes] - kept, 0)
    # The histogram does not say which band the cell is in: take the one that has most molecules to spare.
    band = np.where(by_band >= largest[genes], by_band - rate * cells * size, -np.inf).argmax(0)

    values = histogram.value.copy()
    values[last[genes]] -= excess.astype(values.dtype)
    cut = bands.molecules.astype(float)
    cut[band, genes] -= excess
    return histogram._replace(value=values), bands._replace(molecules=cut)


def _ordinary_burst(histogram: Histogram, rare: np.ndarray) -> float:
    """Return how many molecules of a rare gene one cell can hold, taking the tail of their counts as geometric."""
    cells = histogram.cells * rare[histogram.gene]
    # Without rare genes, the pseudo-counts make one molecule in ten bring another.
    repeating = (cells[histogram.value > 1].sum() + 1) / (cells.sum() + 10)
    return float(1 + np.log(_UNUSUAL) / np.log(repeating))


def _of_genes(bands: Bands, genes: np.ndarray) -> Bands:
    cells, size = (table if table.shape[1] == 1 else table[:, genes] for table in bands[:2])
    return Bands(cells, size, bands.molecules[:, genes])


def _solve(histogram: Histogram, bands: Bands) -> tuple[np.ndarray, np.ndarray]:
    """Return the mode and variance of log φ, by Newton steps in log μ and log φ, which are orthogonal."""
    molecules = bands.molecules.sum(0)
    n_genes = len(molecules)
    histogram = Histogram(*(values[histogram.value > 1] for values in histogram))  # ones add nothing to the first sum
    mean = molecules / (bands.cells * bands.size).sum(0)
    # Pairs of molecules within a cell, over those that chance would give, estimate 1 + φ.
    pairs = histogram.gene_sums(n_genes, power=2) - histogram.gene_sums(n_genes)
    by_chance = mean**2 * (bands.cells * bands.size**2).sum(0)
    x = np.log(np.maximum((pairs + 2) / (by_chance + 1) - 1, 0.03))
    centre = expression_trend(x * np.minimum(pairs / 10, 1), np.minimum(pairs / 10, 1), molecules)
    precision = 1 / np.minimum(_NARROWEST + molecules / _MOLECULES_PER_UNIT, _WIDEST)

    for _ in range(_TREND_STEPS):
        slope, curvature, mean = _derivatives(histogram, bands, x, mean)
        x += np.clip((slope - precision * (x - centre)) / (curvature + precision), -_LONGEST_STEP, _LONGEST_STEP)
        determined = curvature / (curvature + precision)
        shift = np.clip(expression_trend(x - centre, determined, molecules), -1, 1)
        centre += shift
        x += (1 - determined) * shift

    # With the trend fixed the genes are independent, and most settle at once.
    variance = np.empty(n_genes)
    moving = np.arange(n_genes)
    longest = np.full(n_genes, _LONGEST_STEP)
    step = np.zeros(n_genes)
    for _ in range(_MOST_STEPS):
        slope, curvature, mean[moving] = _derivatives(histogram, bands, x[moving], mean[moving])
        variance[moving] = 1 / (curvature + precision[moving])
        newton = (slope - (precision * (x - centre))[moving]) * variance[moving]
        # The likelihood is not concave, so a gene that overshoots takes shorter steps.
        longest[moving[newton * step[moving] < 0]] /= 2
        step[moving] = np.clip(newton, -longest[moving], longest[moving])
        x[moving] += step[moving]
        unsettled = step[moving] ** 2 >= _SETTLED**2 * variance[moving]
        if not unsettled.any():
            break
        moving = moving[unsettled]
        histogram = histogram.of_genes(unsettled)
        bands = _of_genes(bands, unsettled)
    return x, variance


def _derivatives(
    histogram: Histogram, bands: Bands, log_dispersion: np.ndarray, mean: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the log-likelihood's slope and curvature in log φ, and the mean after a Newton step of its own."""
    cells, size, by_band = bands
    _, gene, count, repeats = histogram
    r = np.exp(-log_dispersion)
    odds = size * (mean / r)
    log_term = _over_bands(cells, np.log1p(odds))
    q = 1 / (1 + odds)
    p = odds * q
    weighted = (by_band + cells * r) * p
    expected = weighted.sum(0)
    information = _over_bands(weighted, q)
    # r times the differences of digamma and r² times those of trigamma, between 1 + r and u + r.
    at = count + r[gene]
    first = r * np.bincount(gene, repeats * (digamma(at) - digamma(1 + r)[gene]), len(r))
    second = r**2 * np.bincount(gene, repeats * (_trigamma(at) - _trigamma(1 + r)[gene]), len(r))
    slope = np.bincount(gene, repeats * (count - 1), len(r)) - first + r * log_term - expected
    curvature = np.maximum(information + r * (log_term - 2 * _over_bands(cells, p)) - first - second, 0)
    return slope, curvature, mean * np.exp(np.clip((by_band.sum(0) - expected) / information, -1, 1))


def _over_bands(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each gene's weighted sum, without a table of the products."""
    return np.einsum("bg,bg->g", np.broadcast_to(weights, values.shape), values)


def _trigamma(x: np.ndarray) -> np.ndarray:
    """Approximate ψ'(x) for x ≥ 1 to 0.1%, which SciPy would take ten times as long to give exactly."""
    y = 1 / (x + 1)
    return 1 / x**2 + y * (1 + y * (1 / 2 + y / 6))

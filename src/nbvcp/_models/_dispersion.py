"""Each gene's own mean and dispersion, given the cells' captures.

With size factors s, the log-likelihood of a mean μ and a dispersion φ = 1 / r is

    Σ over counts u of [lgamma(u + r) - lgamma(r) + u log(μ φ)]  -  Σ over cells of (u + r) log(1 + s μ φ).

The first sum needs the gene's histogram, and the second only its molecules in narrow bands of s.

One cell, such as a doublet or a PCR jackpot, could carry that likelihood alone, so its count is first cut down.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import digamma

from .._base._fields import spread
from .._counts import Histogram, Statistics, depth_band, sums_by
from .._math._trend import expression_trend

# The prior variance of log φ around its trend is narrow for a rare gene. It widens with the gene's molecules, so that
# it leaves measured genes alone, up to a limit that keeps those that look Poisson finite.
_NARROWEST = 0.25
_WIDEST = 9.0
_MOLECULES_PER_UNIT = 20
_LEAST_START = 0.03  # of φ, since the estimate by moments may be negative
_PAIRS_TO_TRUST = 10  # a gene with fewer pairs of molecules counts for less in the first trend
_TREND_STEPS = 5  # in which the prior's trend moves with the genes; after one, rare genes are often a deviation off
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

    def of_genes(self, genes: np.ndarray) -> Bands:
        def narrowed(table: np.ndarray) -> np.ndarray:
            is_shared = table.shape[1] == 1
            return table if is_shared else table[:, genes]

        return Bands(narrowed(self.cells), narrowed(self.size), self.molecules[:, genes])


class Own(NamedTuple):
    """For each gene, or genes × groups."""

    mean: np.ndarray
    dispersion: np.ndarray
    dispersion_sd: np.ndarray


def own_parameters(
    statistics: Statistics, totals: np.ndarray, size: np.ndarray, counted: np.ndarray, group: np.ndarray | None = None
) -> Own:
    """Return genes × groups tables, from the `counted` cells."""
    if group is None:
        group = np.zeros_like(totals)
    mask = statistics.mask
    estimates = [
        estimate(histogram.of_genes(mask), bands.of_genes(mask))
        for histogram, bands in _sums_of_groups(statistics, totals, size, counted, group)
    ]

    def table(columns: list[np.ndarray]) -> np.ndarray:
        return spread(np.transpose(columns), mask)

    return Own(
        mean=table([own.mean for own in estimates]),
        dispersion=table([own.dispersion for own in estimates]),
        dispersion_sd=table([own.dispersion_sd for own in estimates]),
    )


def _sums_of_groups(
    statistics: Statistics, totals: np.ndarray, size: np.ndarray, counted: np.ndarray, group: np.ndarray
) -> Iterator[tuple[Histogram, Bands]]:
    """Yield each group's sums. One at a time is dense, since there may be hundreds."""
    band_numbers, band = np.unique(depth_band(np.maximum(totals, 1)), return_inverse=True)
    n_bands = len(band_numbers)
    n_groups = int(group.max()) + 1
    n_rows = n_groups * n_bands
    row = np.where(counted, group * n_bands + band, -1)  # of the tables below
    cells = np.bincount(row[counted], minlength=n_rows)
    summed_size = np.bincount(row[counted], size[counted], n_rows)

    def bands_of(rows: np.ndarray, molecules: np.ndarray) -> Bands:
        return Bands(cells[rows, None], summed_size[rows, None] / cells[rows, None], molecules)

    filled = np.flatnonzero(cells)
    first_pass_suffices = n_groups == 1 and np.array_equal(np.where(counted, totals, 0), statistics.totals)
    if first_pass_suffices:
        molecules = np.array([statistics.by_band[number] for number in band_numbers[filled]], dtype=float)
        yield statistics.histogram, bands_of(filled, molecules)
        return
    histogram, by_row = sums_by(statistics, np.where(counted, group, -1), row, n_rows)
    for k in range(n_groups):
        rows = filled[filled // n_bands == k]
        yield histogram.where(histogram.group == k), bands_of(rows, by_row[rows].toarray())


def estimate(histogram: Histogram, bands: Bands) -> Own:
    """Return each gene's mean count, and the mode and deviation of its dispersion."""
    mean = bands.molecules.sum(0) / np.maximum(bands.cells.sum(0), 1)
    n_showing = np.bincount(histogram.gene, histogram.cells, len(mean))
    seen = n_showing > 0
    known = n_showing > 1  # variation between cells takes two to show
    if not known.any():
        return Own(mean, np.ones_like(mean), np.full_like(mean, _WIDEST**0.5))
    histogram, bands = _without_lone_outliers(histogram.of_genes(seen), bands.of_genes(seen))
    log_dispersion, variance = _solve(histogram, bands)
    log_dispersion = log_dispersion[known[seen]]
    variance = variance[known[seen]]
    # The others get the median. The trend rises steeply towards rare genes, and would rank them first.
    dispersion = np.exp(spread(log_dispersion, known, np.median(log_dispersion)))
    return Own(mean, dispersion, dispersion * np.sqrt(spread(variance, known, _WIDEST)))


def _without_lone_outliers(histogram: Histogram, bands: Bands) -> tuple[Histogram, Bands]:
    """Cut a gene's largest count, if it is unusual, until it holds no more pairs of molecules than all others.

    Pairs within a cell are the evidence of dispersion. Every gene must have a molecule.
    """
    n_genes = bands.molecules.shape[1]
    last = np.cumsum(np.bincount(histogram.gene, minlength=n_genes)) - 1  # each gene's last entry
    largest = histogram.value[last].astype(float)
    molecules = histogram.gene_sums(n_genes)
    other_pairs = histogram.gene_sums(n_genes, power=2) - molecules - largest * (largest - 1)
    matched = 0.5 + np.sqrt(0.25 + np.maximum(other_pairs, 0))  # solves u (u - 1) = other pairs
    burst = _ordinary_burst(histogram, molecules < _RARE * bands.cells.sum(0))
    genes = np.flatnonzero(largest > np.maximum(matched, burst))

    cells, size, by_band = bands.of_genes(genes)
    # What the gene's other molecules lead one to expect in the deepest cells.
    rate = (molecules - largest)[genes] / (cells * size).sum(0)
    deepest = rate * np.where(cells > 0, size, 0).max(0)
    explained = burst + deepest + _DEVIATIONS_KEPT * np.sqrt(deepest)
    kept = np.round(np.maximum(matched[genes], deepest))
    excess = np.where(largest[genes] > explained, largest[genes] - kept, 0)
    # The histogram does not say which band the cell is in: take the one that has most molecules to spare.
    to_spare = by_band - rate * cells * size
    band = np.where(by_band >= largest[genes], to_spare, -np.inf).argmax(0)

    values = histogram.value.copy()
    values[last[genes]] -= excess.astype(values.dtype)
    cut = bands.molecules.astype(float)
    cut[band, genes] -= excess
    return histogram._replace(value=values), bands._replace(molecules=cut)


def _ordinary_burst(histogram: Histogram, rare: np.ndarray) -> float:
    """Return how many molecules of a rare gene one cell can hold, taking the tail of their counts as geometric."""
    cells = np.where(rare[histogram.gene], histogram.cells, 0)
    # Without rare genes, the pseudo-counts make one molecule in ten bring another.
    repeating = (cells[histogram.value > 1].sum() + 1) / (cells.sum() + 10)
    return float(1 + np.log(_UNUSUAL) / np.log(repeating))


def _solve(histogram: Histogram, bands: Bands) -> tuple[np.ndarray, np.ndarray]:
    """Return the mode and variance of log φ, by Newton steps in log μ and log φ, which are orthogonal."""
    molecules = bands.molecules.sum(0)
    n_genes = len(molecules)
    histogram = histogram.where(histogram.value > 1)  # ones add nothing to the first sum
    mean = molecules / (bands.cells * bands.size).sum(0)

    # Pairs of molecules within a cell, over those that chance would give, estimate 1 + φ. With neither, φ starts at 1.
    pairs = histogram.gene_sums(n_genes, power=2) - histogram.gene_sums(n_genes)
    by_chance = mean**2 * (bands.cells * bands.size**2).sum(0)
    log_phi = np.log(np.maximum((pairs + 2) / (by_chance + 1) - 1, _LEAST_START))
    trust = np.minimum(pairs / _PAIRS_TO_TRUST, 1)
    prior_mean = expression_trend(log_phi * trust, trust, molecules)
    prior_precision = 1 / np.minimum(_NARROWEST + molecules / _MOLECULES_PER_UNIT, _WIDEST)

    for _ in range(_TREND_STEPS):
        slope, curvature, mean = _derivatives(histogram, bands, log_phi, mean)
        precision = curvature + prior_precision
        newton = (slope - prior_precision * (log_phi - prior_mean)) / precision
        log_phi += np.clip(newton, -_LONGEST_STEP, _LONGEST_STEP)
        # The trend follows the genes that their counts determine, and the others follow the trend.
        determined = curvature / precision
        shift = np.clip(expression_trend(log_phi - prior_mean, determined, molecules), -1, 1)
        prior_mean += shift
        log_phi += (1 - determined) * shift

    # With the trend fixed the genes are independent, and most settle at once.
    variance = np.empty(n_genes)
    moving = np.arange(n_genes)
    for _ in range(_MOST_STEPS):
        slope, curvature, mean[moving] = _derivatives(histogram, bands, log_phi[moving], mean[moving])
        variance[moving] = 1 / (curvature + prior_precision[moving])
        prior_slope = prior_precision * (prior_mean - log_phi)
        newton = (slope + prior_slope[moving]) * variance[moving]
        step = np.clip(newton, -_LONGEST_STEP, _LONGEST_STEP)
        log_phi[moving] += step
        unsettled = step**2 >= _SETTLED**2 * variance[moving]
        if not unsettled.any():
            break
        moving = moving[unsettled]
        histogram = histogram.of_genes(unsettled)
        bands = bands.of_genes(unsettled)
    return log_phi, variance


def _derivatives(
    histogram: Histogram, bands: Bands, log_phi: np.ndarray, mean: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the log-likelihood's slope and curvature in log φ, and the mean after a Newton step of its own."""
    r = np.exp(-log_phi)
    n_genes = len(r)

    # The sum over cells.
    cells, size, by_band = bands
    odds = size * (mean / r)
    log_term = _over_bands(cells, np.log1p(odds))
    q = 1 / (1 + odds)
    p = odds * q
    expected_by_band = (by_band + cells * r) * p
    expected = expected_by_band.sum(0)  # molecules, which at the mode of μ equal those that were seen
    information = _over_bands(expected_by_band, q)  # on log μ

    # The sum over counts: r times the differences of digamma and r² times those of trigamma, between 1 + r and u + r.
    _, gene, count, repeats = histogram
    at = count + r[gene]
    digammas = r * np.bincount(gene, repeats * (digamma(at) - digamma(1 + r)[gene]), n_genes)
    trigammas = r**2 * np.bincount(gene, repeats * (_trigamma(at) - _trigamma(1 + r)[gene]), n_genes)
    further_molecules = np.bincount(gene, repeats * (count - 1), n_genes)  # after each cell's first

    slope = further_molecules - digammas + r * log_term - expected
    curvature = information + r * (log_term - 2 * _over_bands(cells, p)) - digammas - trigammas
    mean_step = np.clip((by_band.sum(0) - expected) / information, -1, 1)
    return slope, np.maximum(curvature, 0), mean * np.exp(mean_step)


def _over_bands(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each gene's weighted sum, without a table of the products."""
    return np.einsum("bg,bg->g", np.broadcast_to(weights, values.shape), values)


def _trigamma(x: np.ndarray) -> np.ndarray:
    """Approximate ψ'(x) for x ≥ 1 to 0.1%, which SciPy would take ten times as long to give exactly."""
    y = 1 / (x + 1)
    return 1 / x**2 + y * (1 + y * (1 / 2 + y / 6))

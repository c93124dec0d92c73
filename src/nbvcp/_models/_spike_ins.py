"""Each cell's capture from its own spike-ins, which tell it apart from the cell's size.

    ν[c] ~ Gamma with mean exp(level + slope · log depth[c]) and squared coefficient of variation φ
    spike-ins seen in c ~ Poisson(ν[c] · input molecules)

The first line is learnt from all cells (empirical Bayes), so a cell with few spike-ins borrows from equally deep ones.
The slope comes out near 1 where cells differ only in capture, and near 0 where they differ only in size.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import optimize, special, stats

from .._base import _messages as messages
from .._counts import Statistics, scan
from ._interface import Fit

_MOST_CELLS = 20_000  # to learn three numbers from
_SPREADS = np.geomspace(0.003, 3, 60)  # the coefficients of variation that capture may have around its trend
_SLOPE_PRIOR = stats.norm(0.5, 0.5)  # spans both explanations of depth; it matters only for a handful of molecules
_JEFFREYS = 0.5  # molecules that his prior adds, which keep the level finite where none is seen
_SURELY_SEEN = 30  # a cell that should show so many spike-in molecules, and shows none, was given none
_CLEARLY_BETTER = 8  # nats that three new parameters gain by chance once in a thousand times


class SpikeIns(NamedTuple):
    """What the cells show of their spike-ins."""

    seen: np.ndarray  # molecules, summed over the spike-ins
    added: np.ndarray  # input molecules, likewise
    log_depth: np.ndarray  # of the other genes; 0 if there are none

    @classmethod
    def scanned(cls, statistics: Statistics, amounts: np.ndarray, totals: np.ndarray) -> Self:
        """Make one pass over the spike-ins, which are the features whose `amounts` are not NaN."""
        is_spike = ~np.isnan(amounts)
        seen = scan(statistics.counts, is_spike).totals
        added = np.where(_not_spiked(seen, totals), 0, amounts[is_spike].sum())
        # A depth that holds the spike-ins would count them twice.
        in_depth = (is_spike & statistics.mask).any()
        log_depth = np.zeros(len(seen)) if in_depth else np.log1p(totals)
        return cls(seen, added, log_depth)

    def of(self, cells: np.ndarray) -> SpikeIns:
        return SpikeIns(self.seen[cells], self.added[cells], self.log_depth[cells])

    def mean_capture(self, cells: np.ndarray) -> float:
        """Return the share of these cells' spike-ins that was seen, unless that is impossible."""
        spiked = self.of(cells & (self.added > 0))
        seen = spiked.seen.mean() if len(spiked.seen) else 0
        return checked_capture(seen, self.added.max(), "spike_ins")


class Trend(NamedTuple):
    """The distribution of capture among cells of one depth."""

    level: float  # log capture at the middle of the range
    slope: float
    dispersion: float  # φ
    lowest: float  # log depth; the trend is not followed beyond the cells that it was learnt from
    highest: float

    def mean(self, log_depth: np.ndarray) -> np.ndarray:
        from_middle = np.clip(log_depth, self.lowest, self.highest) - (self.lowest + self.highest) / 2
        return np.exp(self.level + self.slope * from_middle)

    def log_likelihood(self, spikes: SpikeIns) -> float:
        odds = self.mean(spikes.log_depth) * spikes.added * self.dispersion
        return float(stats.nbinom.logpmf(spikes.seen, 1 / self.dispersion, 1 / (1 + odds)).sum())


def checked_capture(seen: float, present: float, argument: str) -> float:
    """Return the share of a mean cell's molecules that was seen, if it is a probability."""
    if not 0 < seen <= present:
        raise ValueError(
            f"`{argument}` states {present:,.6g} molecules in a cell, but the mean cell shows {seen:,.6g} of them. "
            "Capture must be above 0 and at most 1: check the units."
        )
    return float(seen / present)


def placed_with_spike_ins[AnyFit: Fit](
    fit: AnyFit, statistics: Statistics, amounts: np.ndarray, totals: np.ndarray
) -> AnyFit:
    """Measure the capture of cells that have been placed under a fit with spike-ins, if they have some too."""
    spikes = SpikeIns.scanned(statistics, amounts, totals)
    above_floor = totals >= min(fit.depth_floor, np.median(totals))  # of a shallow query, the deeper half counts
    if not spikes.seen[above_floor].any():
        messages.warn(
            "The query shows none of the reference's spike-ins. Its capture is therefore read from depth, and includes "
            "the cells' size; `denoised` is for cells of the reference's mean size, and no content is written."
        )
        return fit
    spikes.mean_capture(above_floor)  # refuses wrong units
    return with_spike_ins(fit, spikes, totals, above_floor)


def with_spike_ins[AnyFit: Fit](fit: AnyFit, spikes: SpikeIns, totals: np.ndarray, above_floor: np.ndarray) -> AnyFit:
    """Give the cells their measured capture and content. New cells share the fit's trend, unless they refute it."""
    spiked = np.flatnonzero(above_floor & (spikes.added > 0))
    subsample = spikes.of(np.random.default_rng(0).permutation(spiked)[:_MOST_CELLS])
    trend = _learn_trend(subsample)
    if fit.spike_trend is None:
        fit = fit.changed(spike_trend=trend._asdict())
    else:
        fitted_trend = Trend(**fit.spike_trend)
        refuted = trend.log_likelihood(subsample) - fitted_trend.log_likelihood(subsample) > _CLEARLY_BETTER
        if not refuted:
            trend = fitted_trend

    n_lacking = np.count_nonzero(spikes.added == 0)
    if n_lacking:
        messages.warn(
            f"{n_lacking:,} of {len(totals):,} cells show no spike-in where dozens are due, so none seems to have been "
            "added. Their capture and molecules are not measured, but taken from other cells of their depth."
        )

    # The Gamma prior is conjugate to the Poisson count.
    shape = 1 / trend.dispersion + spikes.seen
    rate = 1 / (trend.dispersion * trend.mean(spikes.log_depth)) + spikes.added
    capture = np.minimum(shape / rate, 1)
    return fit.changed(
        spike_capture=capture,
        capture_sd=capture / np.sqrt(shape),
        depth_cv=fit.capture_cv,
        molecules=totals / capture,
    )


def _not_spiked(seen: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Mark the cells whose lack of spike-ins neither chance nor a poor capture explains."""
    showing = (seen > 0) & (totals > 0)
    if not showing.any():
        return showing
    relative_depth = totals / np.median(totals[showing])
    due = np.median(seen[showing]) * np.minimum(relative_depth, 1)  # a deep cell may be large, and not well captured
    return (seen == 0) & (due >= _SURELY_SEEN)


def _learn_trend(spikes: SpikeIns) -> Trend:
    """Take the most probable line, and the posterior mean of φ, whose mode is often 0 when molecules are few."""
    molecules = spikes.seen.sum() + _JEFFREYS
    trend = _most_probable_trend(spikes, first_level=min(np.log(molecules / spikes.added.sum()), 0))

    log_likelihood = np.array([trend._replace(dispersion=spread**2).log_likelihood(spikes) for spread in _SPREADS])
    weights = special.softmax(log_likelihood + np.log(_SPREADS))  # a flat prior, on a geometric grid
    dispersion = weights @ _SPREADS**2
    # The line's two coefficients are uncertain too.
    of_line = 2 * (dispersion / len(spikes.seen) + 1 / molecules)
    return trend._replace(dispersion=float(dispersion + of_line))


def _most_probable_trend(spikes: SpikeIns, first_level: float) -> Trend:
    lowest = float(spikes.log_depth.min())
    highest = float(spikes.log_depth.max())

    def trend_at(point: np.ndarray) -> Trend:
        level, slope, log_spread = point
        return Trend(float(level), float(slope), float(np.exp(2 * log_spread)), lowest, highest)

    def loss(point: np.ndarray) -> float:
        trend = trend_at(point)
        log_posterior = trend.log_likelihood(spikes) + _SLOPE_PRIOR.logpdf(trend.slope) + _JEFFREYS * trend.level
        return -log_posterior / len(spikes.seen)

    log_spreads = np.log(_SPREADS)
    start = [first_level, _SLOPE_PRIOR.mean(), log_spreads.mean()]
    bounds = [(None, 0), _SLOPE_PRIOR.interval(0.9999), (log_spreads[0], log_spreads[-1])]
    # Nelder and Mead's method takes no differences, which rounding spoils where φ is near 0.
    simplex = np.vstack([start, start + np.eye(3) / 2])
    found = optimize.minimize(loss, start, method="Nelder-Mead", bounds=bounds, options={"initial_simplex": simplex})
    return trend_at(found.x)

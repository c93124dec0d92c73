"""Each cell's capture given the genes, where its total is not sufficient.

A cell's log-likelihood is a smooth function of log capture. A pass gives it at a few nodes, between
which it is interpolated.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._counts import COARSE, Statistics, Summary, merge
from ..._math._chebyshev import Chebyshev
from ..._math._distribution import CountDistribution
from .._capture import DIFFERENCE, first_guess, integrate
from ._bases import WholeRange, Windows
from ._terms import GeneTerms, occurrences


class _Accuracy(NamedTuple):
    error_per_count: float  # that interpolation may cost the log-likelihood, for each non-zero
    deviations: int  # of each cell's posterior, that the nodes span


_FOR_GENES = _Accuracy(1e-6, 3)
_LAST_PASS = _Accuracy(1e-9, 6)  # it can afford more nodes than a pass that feeds SVI, since it compiles nothing
_SLACK = 0.3  # in log capture, for cells to move into before the pass must be repeated
_MOST_PASSES = 8  # a bound that only absurd guesses reach


class Placement(NamedTuple):
    """The cells' posterior, and the genes' statistics under it."""

    capture: np.ndarray
    cv: np.ndarray
    mass: np.ndarray
    log_evidence: np.ndarray
    grid: Chebyshev
    sums: dict[str, np.ndarray]


def place_cells(
    statistics: Statistics,
    genes: CountDistribution,
    prior: np.ndarray | None,
    guess: np.ndarray | None = None,
    *,
    for_genes: int | None = None,
) -> Placement:
    """Return the cells' posterior from one pass, or from more if `guess` proves far out.

    `genes` are at a capture of 1. `for_genes` is a least number of nodes. It asks for the genes' statistics, in which
    empty cells have no part.
    """
    totals = statistics.totals
    if guess is None:
        guess = np.ones(len(totals)) if prior is None else first_guess(totals, np.nansum(genes.mean))
    collect = for_genes is not None
    accuracy = _FOR_GENES if collect else _LAST_PASS
    spanned = totals > 0 if collect and totals.any() else np.ones(len(totals), dtype=bool)
    margin = accuracy.deviations / np.sqrt(1 + totals[spanned])
    terms = GeneTerms(statistics, genes)
    error = accuracy.error_per_count * max(terms.detected.sum(), 1)

    for _ in range(_MOST_PASSES):
        expected = np.log(np.minimum(guess[spanned], 1))
        low = (expected - margin).min() - _SLACK
        high = (expected + margin).max() + _SLACK
        grid = Chebyshev.accurate(low, high, terms.weighted, error, for_genes or 0)
        tables = terms.tables(grid.nodes)
        windows = Windows(grid, tables)
        # A cell whose guess was off gets a second window, around where the first has put it.
        work = partial(_place_block, bases=(windows, windows, WholeRange(grid, tables)), prior=prior, collect=collect)
        cells, sums = statistics.reduce(work, totals, guess, enlarge=COARSE)
        guess = cells["capture"]
        found = np.log(guess[spanned])
        if low < (found - margin).min() and (found + margin).max() < high:
            break
    if "totals" in sums:
        sums["molecules"] = terms.shared_out(sums["totals"])
    return Placement(**cells, grid=grid, sums=sums)


def _place_block(
    block: sparse.csr_array,
    totals: np.ndarray,
    guess: np.ndarray,
    *,
    bases: tuple[WholeRange, ...],
    prior: np.ndarray | None,
    collect: bool,
) -> Summary:
    """Place each cell with the first of the `bases` that holds for it."""
    matrices = occurrences(block, totals, bases[0].tables)
    cells = {name: np.empty(len(totals)) for name in ("capture", "cv", "mass", "log_evidence")}
    cells["capture"][:] = guess
    unplaced = np.ones(len(totals), dtype=bool)
    parts = [Summary({}, {})]
    for basis in bases:
        rows = np.flatnonzero(unplaced & basis.suits(totals, np.log(cells["capture"])))
        if not len(rows):
            continue
        rows = rows[np.argsort(cells["capture"][rows])]  # like cells read the same parts of the tables
        start = np.log(cells["capture"][rows])
        nodes, values = basis.values(matrices, rows, start)
        log_likelihood = _continued(nodes, values)
        posterior = integrate(totals[rows], log_likelihood, np.exp(start), prior)
        capture, cv = posterior.moments()
        cells["capture"][rows] = capture
        cells["cv"][rows] = cv
        cells["mass"][rows] = _mass(log_likelihood, capture)
        cells["log_evidence"][rows] = posterior.log_evidence
        placed = basis.holds(nodes, np.log(capture), cv)
        unplaced[rows] = ~placed
        if collect:
            counted = placed & (totals[rows] > 0)
            weights = nodes.mean_weights(posterior.nodes, posterior.weights)[counted]
            sums = basis.sums(matrices, rows[counted], start[counted], weights)
            # The cells' own part of the ELBO: total · E log ν, less the divergence from the prior.
            sums["constant"] = posterior.log_evidence[counted].sum() - (weights * values[counted]).sum()
            parts.append(Summary({}, sums))
    return Summary(cells, merge(parts).sums)


def _continued(nodes: Chebyshev, values: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Interpolate the values, and go on linearly in capture: right at the low end, and a safe wall at the high end."""
    inside = nodes.interpolant(values)
    low = np.broadcast_to(nodes.low, len(values))
    high = np.broadcast_to(nodes.high, len(values))
    slope_below = (inside(low + DIFFERENCE) - inside(low)) / DIFFERENCE
    slope_above = (inside(high) - inside(high - DIFFERENCE)) / DIFFERENCE

    def anywhere(log_capture: np.ndarray) -> np.ndarray:
        slope = np.where(log_capture < low, slope_below, slope_above)
        beyond = log_capture - np.clip(log_capture, low, high)
        return inside(log_capture) + slope * np.expm1(beyond)

    return anywhere


def _mass(log_likelihood: Callable[[np.ndarray], np.ndarray], capture: np.ndarray) -> np.ndarray:
    """Return the sum of each cell's expected rates, which is minus the slope of the genes' terms."""
    below, above = log_likelihood(np.add.outer([-DIFFERENCE, DIFFERENCE], np.log(capture)))
    return (below - above) / (2 * DIFFERENCE)

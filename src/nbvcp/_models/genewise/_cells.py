"""Each cell's capture given the genes, where its total is not sufficient.

A cell's log-likelihood is a smooth function of log capture. A pass gives it at a few nodes, between
which it is interpolated.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._base._fields import spread
from ..._counts import COARSE, Statistics, Summary, merge, with_values
from ..._math._chebyshev import Chebyshev
from ..._math._distribution import CountDistribution, log_zero_probability
from .._capture import DIFFERENCE, Posterior, first_guess, integrate
from ._bases import WholeRange, Windows

# Interpolation may cost the log-likelihood this much for each non-zero count, and the nodes span this many posterior
# deviations of each cell. A last pass can afford more nodes than one that feeds SVI, since it compiles nothing.
_FOR_GENES, _LAST_PASS = (1e-6, 3), (1e-9, 6)
_SLACK = 0.3  # in log capture, for cells to move into before the pass must be repeated
_MOST_PASSES = 8
# How often a cell has each kind of term, given its counts and their total. With one `p`, all molecules have the same.
_OCCURRENCES = {
    "cells": lambda _, totals: sparse.csr_array(np.ones((len(totals), 1))),
    "totals": lambda _, totals: sparse.csr_array(totals[:, None].astype(float)),
    "molecules": lambda block, _: block,
    "detections": lambda block, _: with_values(block, np.ones(block.nnz, dtype=np.int8)),
}


class Placement(NamedTuple):
    """The cells' posterior, and the genes' statistics under it."""

    capture: np.ndarray
    cv: np.ndarray
    mass: np.ndarray
    log_evidence: np.ndarray
    grid: Chebyshev
    sums: dict[str, np.ndarray]


def capture_terms(log_capture: Any, r: Any, odds: Any, gate: Any, xp: Any) -> tuple[Any, Any, Any]:
    """Return what a gene adds to the log-likelihood for every cell, each non-zero count and each molecule.

    These are all the terms that depend on capture, besides total · log ν. Every cell is first charged log P(0), which
    a non-zero count then swaps for -r log(1 + θ). Without gates (`None`) the two are equal, and the second is `None`.
    """
    softplus = xp.log1p(xp.exp(log_capture) * odds)
    if gate is None:
        return -r * softplus, None, -softplus
    zero = log_zero_probability(r * softplus, gate, xp)
    return zero, -r * softplus - zero, -softplus


def place_cells(
    statistics: Statistics, genes: CountDistribution, prior: Any, guess: Any = None, *, for_genes: int | None = None
) -> Placement:
    """Return the cells' posterior from one pass, or from more if `guess` proves far out.

    `genes` are at a capture of 1. `for_genes` is a least number of nodes. It asks for the genes' statistics, in which
    empty cells have no part.
    """
    totals, fitted = statistics.totals, ~np.isnan(genes.r)
    if guess is None:
        guess = np.ones(len(totals)) if prior is None else first_guess(totals, np.nansum(genes.mean))
    relevant = totals > 0 if for_genes is not None and totals.any() else totals >= 0
    detected, molecules = (statistics.histogram.gene_sums(len(fitted), power)[fitted] for power in (0, 1))
    r, odds, gate = (values[fitted, None] for values in genes)
    one_p = np.ptp(odds) == 0
    terms = partial(capture_terms, r=r, odds=odds, gate=gate if gate.any() else None, xp=np)

    def weighted_terms(nodes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield log P(0) and -log(1 + θ), each with how often the log-likelihood holds it once the swaps are made."""
        zero, _, molecule = terms(nodes)
        yield zero, np.count_nonzero(totals) - detected * gate.any()
        yield molecule, molecules + detected * r[:, 0] * gate.any()

    error_per_count, deviations = _LAST_PASS if for_genes is None else _FOR_GENES
    margin = deviations / np.sqrt(1 + totals[relevant])
    for _ in range(_MOST_PASSES):
        span = np.log(np.minimum(guess[relevant], 1))
        low, high = (span - margin).min() - _SLACK, (span + margin).max() + _SLACK
        grid = Chebyshev.accurate(low, high, weighted_terms, error_per_count * max(detected.sum(), 1), for_genes or 0)
        every, detection, molecule = terms(grid.nodes)
        tables = {"cells": every.sum(0, keepdims=True)}
        tables |= {"totals": molecule[:1]} if one_p else {"molecules": spread(molecule, fitted, 0)}
        tables |= {} if detection is None else {"detections": spread(detection, fitted, 0)}
        windows, collect = Windows(grid, tables), for_genes is not None
        # A cell whose guess was off gets a second window, around where the first has put it.
        work = partial(_place_block, bases=(windows, windows, WholeRange(grid, tables)), prior=prior, collect=collect)
        cells, sums = statistics.reduce(work, totals, guess, enlarge=COARSE)
        guess = cells["capture"]
        found = np.log(guess[relevant])
        if low < (found - margin).min() and (found + margin).max() < high:
            break
    if "totals" in sums:  # only their sum over the genes matters
        sums["molecules"] = spread(molecules / molecules.sum(), fitted, 0)[:, None] * sums["totals"]
    return Placement(**cells, grid=grid, sums=sums)


def _place_block(
    block: sparse.csr_array,
    totals: np.ndarray,
    guess: np.ndarray,
    *,
    bases: tuple[WholeRange, ...],
    prior: Any,
    collect: bool,
) -> Summary:
    """Place each cell with the first of the `bases` that holds for it."""
    matrices = {name: _OCCURRENCES[name](block, totals) for name in bases[0].tables}
    cells = {name: np.empty(len(totals)) for name in ("capture", "cv", "mass", "log_evidence")}
    cells["capture"][:], left, parts = guess, np.ones(len(totals), dtype=bool), [Summary({}, {})]
    for basis in bases:
        rows = np.flatnonzero(left & basis.suits(totals, np.log(cells["capture"])))
        if not len(rows):
            continue
        rows = rows[np.argsort(cells["capture"][rows])]  # like cells read the same parts of the tables
        start = np.log(cells["capture"][rows])
        nodes, values = basis.values(matrices, rows, start)
        posterior, found = _posterior(nodes, values, totals[rows], np.exp(start), prior)
        for name, column in found.items():
            cells[name][rows] = column
        left[rows] = ~basis.holds(nodes, np.log(found["capture"]), found["cv"])
        if collect:
            counted = ~left[rows] & (totals[rows] > 0)
            weights = nodes.mean_weights(posterior.nodes, posterior.weights)[counted]
            # The cells' own part of the ELBO: total · E log ν, less the divergence from the prior.
            constant = posterior.log_evidence[counted].sum() - (weights * values[counted]).sum()
            parts.append(
                Summary({}, basis.sums(matrices, rows[counted], start[counted], weights) | {"constant": constant})
            )
    return Summary(cells, merge(parts).sums)


def _posterior(
    nodes: Chebyshev, values: np.ndarray, totals: np.ndarray, guess: np.ndarray, prior: Any
) -> tuple[Posterior, dict[str, np.ndarray]]:
    inside = nodes.interpolant(values)
    low, high = (np.broadcast_to(end, guess.shape) for end in (nodes.low, nodes.high))
    slopes = (
        (inside(low + DIFFERENCE) - inside(low)) / DIFFERENCE,
        (inside(high) - inside(high - DIFFERENCE)) / DIFFERENCE,
    )

    def rest(x: np.ndarray) -> np.ndarray:
        # Beyond the nodes, go on linearly in capture: right at their low end, and a safe wall at their high end.
        return inside(x) + np.where(x < low, *slopes) * np.expm1(x - np.clip(x, low, high))

    posterior = integrate(totals, rest, guess, prior)
    capture, cv = posterior.moments()
    below, above = rest(np.add.outer([-DIFFERENCE, DIFFERENCE], np.log(capture)))
    mass = (below - above) / (2 * DIFFERENCE)  # the expected rates sum to minus the slope of `rest`
    return posterior, {"capture": capture, "cv": cv, "mass": mass, "log_evidence": posterior.log_evidence}

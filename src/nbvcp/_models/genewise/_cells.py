"""Each cell's capture given the genes, where its total is not sufficient.

A cell's log-likelihood is a smooth function of log capture. One sparse product gives it at a few Chebyshev nodes,
between which it is interpolated.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._base._fields import spread
from ..._counts import Statistics, Summary, with_values
from ..._math._chebyshev import Chebyshev
from ..._math._distribution import CountDistribution, log_zero_probability
from .._capture import DIFFERENCE, first_guess, integrate

# Interpolation may cost the log-likelihood this much for each non-zero count, and the nodes span this many posterior
# deviations of each cell. A last pass can afford more nodes than one that feeds SVI, since it compiles nothing.
_FOR_GENES, _LAST_PASS = (1e-6, 3), (1e-9, 6)
_SLACK = 0.3  # in log capture, for cells to move into before the pass must be repeated
_MOST_PASSES = 8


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
        every, *tables = terms(grid.nodes)
        tables = [None if table is None else spread(table, fitted, 0) for table in tables]
        work = partial(
            _place_block, grid=grid, every=every.sum(0), tables=tables, prior=prior, collect=for_genes is not None
        )
        cells, sums = statistics.reduce(work, totals, guess)
        guess = cells["capture"]
        found = np.log(guess[relevant])
        if low < (found - margin).min() and (found + margin).max() < high:
            break
    return Placement(**cells, grid=grid, sums=sums)


def _place_block(
    block: sparse.csr_array,
    totals: np.ndarray,
    guess: np.ndarray,
    *,
    grid: Chebyshev,
    every: np.ndarray,
    tables: list[Any],
    prior: Any,
    collect: bool,
) -> Summary:
    per_detection, per_molecule = tables
    molecules = with_values(block, block.data.astype(float))
    values = every + molecules @ per_molecule
    if per_detection is not None:
        detections = with_values(block, np.ones(block.nnz))
        values += detections @ per_detection
    inside = grid.interpolant(values)

    def rest(x: np.ndarray) -> np.ndarray:
        # Beyond the grid, go on in proportion to capture: right at its low end, and a safe wall at its high end.
        return inside(x) * np.exp(x - np.clip(x, grid.low, grid.high))

    posterior = integrate(totals, rest, guess, prior)
    capture, cv = posterior.moments()
    below, above = rest(np.add.outer([-DIFFERENCE, DIFFERENCE], np.log(capture)))
    cells = {
        "capture": capture,
        "cv": cv,
        "mass": (below - above) / (2 * DIFFERENCE),  # the expected rates sum to minus the slope of `rest`
        "log_evidence": posterior.log_evidence,
    }
    if not collect:
        return Summary(cells, {})
    weights = np.einsum("nc,ncj->cj", posterior.weights * (totals > 0), grid.weights(posterior.nodes))
    sums = {
        "cells": weights.sum(0),
        "molecules": molecules.T @ weights,
        # The cells' own part of the ELBO: total · E log ν, less the divergence from the prior.
        "constant": posterior.log_evidence @ (totals > 0) - (weights * values).sum(),
    }
    return Summary(cells, sums if per_detection is None else sums | {"detections": detections.T @ weights})

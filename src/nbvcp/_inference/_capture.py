"""Each cell's capture given the genes, by quadrature. Fitting, projecting and scoring all end here.

Capture is on the scale of its prior, and `genes.theta` is the odds at a capture of 1.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy import sparse
from scipy.special import betaln, logit

from .._chebyshev import Chebyshev
from .._counts import Counts, Summary, with_values
from .._distribution import log_zero_probability
from .._fit import Cells, Genes
from .._statistics import Statistics

_NODES, _WEIGHTS = hermegauss(11)
_DIFFERENCE = 1e-3
# Interpolation may cost the log-likelihood this much for each non-zero count; each of those contributes over 1.
_ERROR_PER_COUNT = 1e-6


class Posterior(NamedTuple):
    """A weighted set of values of log capture for each cell."""

    nodes: np.ndarray  # along the first axis
    weights: np.ndarray
    log_evidence: np.ndarray

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the coefficient of variation of capture."""
        capture = np.exp(self.nodes)
        mean = (self.weights * capture).sum(0)
        return mean, np.sqrt((self.weights * (capture / mean - 1) ** 2).sum(0))


def integrate(totals: np.ndarray, rest: Callable[[np.ndarray], np.ndarray], guess: np.ndarray, prior: Any) -> Posterior:
    """Integrate a likelihood of the form ν^total · exp(rest(log ν)) against a Beta `prior`, or at ν = 1 without."""
    if prior is None:
        zero = np.zeros((1, *guess.shape))
        return Posterior(zero, zero + 1, rest(zero)[0])
    a, b = prior

    def log_density(y: np.ndarray) -> np.ndarray:  # of y = logit ν
        x = -np.logaddexp(0, -y)
        return (totals + a) * x + b * (x - y) + rest(x)

    mode = logit(np.clip(guess, 1e-300, 0.99))
    for _ in range(30):
        below, at, above = log_density(np.add.outer([-_DIFFERENCE, 0, _DIFFERENCE], mode))
        curvature = np.maximum((2 * at - below - above) / _DIFFERENCE**2, 0.01)
        step = np.clip((above - below) / (2 * _DIFFERENCE * curvature), -1, 1)
        mode = mode + step
        if np.abs(step).max() < 1e-4:
            break
    y = mode + np.multiply.outer(_NODES, curvature**-0.5)
    log_weights = (log_density(y).T + np.log(_WEIGHTS) + _NODES**2 / 2).T
    peak = log_weights.max(0)
    weights = np.exp(log_weights - peak)
    log_evidence = peak + np.log(weights.sum(0)) - np.log(curvature) / 2 - betaln(a, b)
    return Posterior(-np.logaddexp(0, -y), weights / weights.sum(0), log_evidence)


def given_totals(totals: np.ndarray, r_total: np.ndarray, odds: float, prior: Any) -> Posterior:
    """Integrate capture for a shared `p` and no gates, where a cell's total is sufficient."""
    guess = (totals + 0.1) / (r_total * odds)
    return integrate(totals, lambda x: -(totals + r_total) * np.log1p(odds * np.exp(x)), guess, prior)


def place_by_totals(totals: np.ndarray, group: np.ndarray, genes: Genes, prior: Any) -> Cells:
    """Return the cells' posterior for a shared `p` and no gates, solving each distinct case once."""
    r_total = np.nansum(genes.r, 0)
    keys, members = np.unique(totals * len(r_total) + group, return_inverse=True)
    posterior = given_totals(keys // len(r_total), r_total[keys % len(r_total)], np.nanmax(genes.theta), prior)
    capture, cv = posterior.moments()
    return Cells(capture[members], cv[members], group)


def capture_terms(log_capture: Any, r: Any, odds: Any, gate: Any, xp: Any) -> tuple[Any, Any, Any]:
    """Return what a gene adds to the log-likelihood for every cell, each detection and each molecule.

    These are all the terms that depend on capture, besides total · log ν. Without gates (`None`) the second is `None`.
    """
    softplus = xp.log1p(xp.exp(log_capture) * odds)
    if gate is None:
        return -r * softplus, None, -softplus
    zero = log_zero_probability(r * softplus, gate, xp)
    return zero, -r * softplus - zero, -softplus


class GenewisePass(NamedTuple):
    """The cells' posterior where totals are not sufficient, and the genes' statistics under it."""

    cells: Cells
    log_evidence: np.ndarray
    grid: Chebyshev
    sums: dict[str, np.ndarray]


def place_genewise(
    counts: Counts,
    statistics: Statistics,
    genes: Genes,
    prior: Any,
    guess: np.ndarray | None = None,
    *,
    for_genes: int | None = None,
) -> GenewisePass:
    """Return the cells' posterior from one pass, or from more if `guess` proves far out.

    `for_genes` is a least number of nodes. It asks for the genes' statistics, in which empty cells have no part.
    """
    totals, fitted = statistics.totals, genes.fitted
    if guess is None:
        guess = (totals + 0.1) / np.nansum(genes.counts(np.ones(1)).mean) if prior is not None else np.ones(len(totals))
    relevant = totals > 0 if for_genes is not None and totals.any() else totals >= 0
    detected, molecules = (statistics.histogram.gene_sums(len(fitted), power)[fitted] for power in (0, 1))
    kept = genes[fitted]
    terms = partial(
        capture_terms, r=kept.r, odds=kept.theta[:, None], gate=kept.gate[:, None] if kept.gate.any() else None
    )

    def weighted_terms(nodes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        every, detection, molecule = terms(nodes, xp=np)
        # A detection cancels the zero's term, whose bend is the hardest to follow.
        yield every, np.count_nonzero(totals) - detected * (detection is not None)
        yield molecule, molecules + detected * kept.r[:, 0] * (detection is not None)

    # A last pass compiles nothing, so it can afford to be more exact.
    strictness, widths = (1e-3, 6) if for_genes is None else (1, 3)
    error = strictness * _ERROR_PER_COUNT * max(detected.sum(), 1)
    margin = widths / np.sqrt(1 + totals[relevant])  # the grid covers this much of each cell's posterior
    for _ in range(8):
        span = np.log(np.minimum(guess[relevant], 1))
        low, high = (span - margin).min() - 0.3, (span + margin).max() + 0.3
        grid = Chebyshev.accurate(low, high, weighted_terms, error, for_genes or 0)
        every, *tables = terms(grid.nodes, xp=np)
        tables = [None if table is None else _full_width(table, fitted) for table in tables]
        work = partial(
            _place_block, grid=grid, every=every.sum(0), tables=tables, prior=prior, collect=for_genes is not None
        )
        cells, sums = counts.reduce(work, totals, guess)
        guess = cells["capture"]
        found = np.log(guess[relevant])
        if low < (found - margin).min() and (found + margin).max() < high:
            break
    placed = Cells(guess, cells["cv"], np.zeros(len(totals), dtype=int), mass=cells["mass"])
    return GenewisePass(placed, cells["log_evidence"], grid, sums)


def _full_width(table: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    full = np.zeros((len(fitted), table.shape[1]))
    full[fitted] = table
    return full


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
    below, above = rest(np.add.outer([-_DIFFERENCE, _DIFFERENCE], np.log(capture)))
    cells = {
        "capture": capture,
        "cv": cv,
        "mass": (below - above) / (2 * _DIFFERENCE),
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

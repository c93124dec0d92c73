"""Passes that deal cells to groups or components, through a table over (gene, count) pairs."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from ..._counts import Histogram, PairIndex, Statistics, Summary
from ..._math._distribution import log_coefficient
from ._totals import Solution, given_totals

# Smaller memberships are dropped, which keeps the components' histograms sparse.
_NEGLIGIBLE = 1e-4


class Assignment(NamedTuple):
    """The cells' memberships, and the components' histograms under them."""

    membership: np.ndarray
    log_predictive: np.ndarray  # of each cell's counts, with capture and component integrated out
    histogram: Histogram


def assign(statistics: Statistics, solution: Solution, weights: np.ndarray) -> Assignment:
    """Return each cell's posterior over the components."""
    pairs = PairIndex(statistics.histogram, len(statistics.mask))
    totals, depth_class = np.unique(statistics.totals, return_inverse=True)
    evidence = given_totals(totals[:, None], solution.r_total, solution.odds, solution.capture_prior)
    by_depth = evidence.log_evidence + np.log(weights)  # distinct totals × components
    # What each (gene, count) pair adds to the log-likelihood, whatever the capture: pairs × components.
    value = pairs.value[:, None]
    by_pair = log_coefficient(value, solution.r[pairs.gene]) + value * np.log(solution.odds)
    by_pair = np.nan_to_num(by_pair)  # features outside the fit add nothing
    work = partial(_assign_block, pairs=pairs, by_pair=by_pair, by_depth=by_depth)
    cells, sums = statistics.reduce(work, depth_class)
    return Assignment(cells["membership"], cells["log_predictive"], pairs.histogram(sums["cells"]))


def _assign_block(
    block: sparse.csr_array, depth_class: np.ndarray, *, pairs: PairIndex, by_pair: np.ndarray, by_depth: np.ndarray
) -> Summary:
    indicators = pairs.indicators(block)
    scores = indicators @ by_pair + by_depth[depth_class]
    log_predictive = logsumexp(scores, axis=1)
    membership = np.exp(scores - log_predictive[:, None])
    membership[membership < _NEGLIGIBLE] = 0
    membership /= membership.sum(1, keepdims=True)
    cells = {"membership": membership.astype(np.float32), "log_predictive": log_predictive}
    return Summary(cells, {"cells": sparse.csr_array(membership.T) @ indicators})

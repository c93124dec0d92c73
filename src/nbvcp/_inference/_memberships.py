"""Passes that deal cells to groups or components, through a table over (gene, count) pairs."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from .._counts import Counts, Summary
from .._distribution import log_coefficient
from .._fit import Genes
from .._statistics import Histogram, PairIndex, Statistics
from ._capture import given_totals

# Smaller memberships are dropped, which keeps the components' histograms sparse.
_NEGLIGIBLE = 1e-4


class Assignment(NamedTuple):
    """The cells' memberships, and the components' histograms under them."""

    membership: np.ndarray
    log_predictive: np.ndarray  # of each cell's counts, with capture and component integrated out
    histogram: Histogram


def group_histogram(counts: Counts, statistics: Statistics, group: np.ndarray, n_groups: int) -> Histogram:
    """Return one histogram for each known group."""
    pairs = PairIndex(statistics.histogram, counts.shape[1])

    def tally(block: sparse.csr_array, group: np.ndarray) -> Summary:
        members = sparse.csr_array((np.ones(len(group)), (group, np.arange(len(group)))), shape=(n_groups, len(group)))
        return Summary({}, {"cells": members @ pairs.indicators(block)})

    return pairs.histogram(counts.reduce(tally, group).sums["cells"])


def pair_table(histogram: Histogram, genes: Genes) -> np.ndarray:
    """Return what each (gene, count) pair adds to the log-likelihood, whatever the capture: pairs × groups."""
    gene, value = histogram.gene, histogram.value.astype(float)
    table = log_coefficient(value[:, None], genes.r[gene])
    table += (value * np.log(genes.theta[gene]) + np.log1p(-genes.gate[gene]))[:, None]
    return np.where(genes.fitted[gene, None], table, 0)


def assign(counts: Counts, statistics: Statistics, genes: Genes, prior: Any, weights: np.ndarray) -> Assignment:
    """Return each cell's posterior over components that share one `p`."""
    pairs = PairIndex(statistics.histogram, counts.shape[1])
    totals, depth_class = np.unique(statistics.totals, return_inverse=True)
    evidence = given_totals(totals[:, None], np.nansum(genes.r, 0), np.nanmax(genes.theta), prior).log_evidence
    table = pair_table(statistics.histogram, genes)
    work = partial(_assign_block, pairs=pairs, table=table, by_depth=evidence + np.log(weights))
    cells, sums = counts.reduce(work, depth_class)
    return Assignment(cells["membership"], cells["log_predictive"], pairs.histogram(sums["cells"]))


def _assign_block(
    block: sparse.csr_array, depth_class: np.ndarray, *, pairs: PairIndex, table: np.ndarray, by_depth: np.ndarray
) -> Summary:
    indicators = pairs.indicators(block)
    scores = indicators @ table + by_depth[depth_class]
    log_predictive = logsumexp(scores, axis=1)
    membership = np.exp(scores - log_predictive[:, None])
    membership[membership < _NEGLIGIBLE] = 0
    membership /= membership.sum(1, keepdims=True)
    cells = {"membership": membership.astype(np.float32), "log_predictive": log_predictive}
    return Summary(cells, {"cells": sparse.csr_array(membership.T) @ indicators})

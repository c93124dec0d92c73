"""The terms of the log-likelihood that depend on capture, besides total · log ν."""

from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._base._fields import spread
from ..._base._types import Array
from ..._counts import Statistics, with_values
from ..._math._distribution import CountDistribution, log_zero_probability
from ._bases import Matrices, Tables


class Terms(NamedTuple):
    """What a gene adds. Every cell is first charged log P(0), which a non-zero count then swaps for -r log(1 + θ)."""

    of_cell: Array
    of_detection: Array | None  # None without gates, where the swap changes nothing
    of_molecule: Array


def capture_terms(log_capture: Array, r: Array, odds: Array, gate: Array | None, xp: ModuleType) -> Terms:
    """Evaluate the terms with `xp`, which is NumPy or its JAX counterpart."""
    softplus = xp.log1p(xp.exp(log_capture) * odds)
    if gate is None:
        return Terms(-r * softplus, None, -softplus)
    log_zero = log_zero_probability(r * softplus, gate, xp)
    return Terms(log_zero, -r * softplus - log_zero, -softplus)


class GeneTerms:
    """The fitted genes' terms as tables on nodes in log capture. `genes` are at a capture of 1."""

    def __init__(self, statistics: Statistics, genes: CountDistribution) -> None:
        self._fitted = ~np.isnan(genes.r)
        self._r = genes.r[self._fitted, None]
        self._odds = genes.theta[self._fitted, None]
        gate = genes.gate[self._fitted, None]
        self._gate = gate if gate.any() else None
        self._n_cells = np.count_nonzero(statistics.totals)
        self.detected = statistics.histogram.gene_sums(len(self._fitted), 0)[self._fitted]
        self._molecules = statistics.histogram.gene_sums(len(self._fitted), 1)[self._fitted]

    def weighted(self, nodes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield log P(0) and -log(1 + θ), each with how often the log-likelihood holds it once the swaps are made."""
        terms = self._at(nodes)
        swaps = 0 if self._gate is None else self.detected
        yield np.asarray(terms.of_cell), np.broadcast_to(self._n_cells - swaps, self.detected.shape)
        yield np.asarray(terms.of_molecule), self._molecules + swaps * self._r[:, 0]

    def tables(self, nodes: np.ndarray) -> Tables:
        """Return a table for each kind of term. Terms that are the same for all genes get a single row."""
        terms = self._at(nodes)
        tables = {"cells": np.sum(terms.of_cell, 0, keepdims=True)}
        if np.ptp(self._odds) == 0:
            tables["totals"] = np.asarray(terms.of_molecule[:1])
        else:
            tables["molecules"] = spread(np.asarray(terms.of_molecule), self._fitted, 0)
        if terms.of_detection is not None:
            tables["detections"] = spread(np.asarray(terms.of_detection), self._fitted, 0)
        return tables

    def shared_out(self, totals_at: np.ndarray) -> np.ndarray:
        """Deal the totals' weights on the nodes out to the genes. With one `p`, only their sum matters."""
        share = spread(self._molecules / self._molecules.sum(), self._fitted, 0)
        return share[:, None] * totals_at

    def _at(self, nodes: np.ndarray) -> Terms:
        return capture_terms(nodes, self._r, self._odds, self._gate, np)


def occurrences(block: sparse.csr_array, totals: np.ndarray, tables: Tables) -> Matrices:
    """Return, for each of the `tables`, how often each cell has each of its rows."""
    matrices = {"cells": sparse.csr_array(np.ones((len(totals), 1)))}
    if "totals" in tables:
        matrices["totals"] = sparse.csr_array(totals[:, None].astype(float))
    if "molecules" in tables:
        matrices["molecules"] = block
    if "detections" in tables:
        matrices["detections"] = with_values(block, np.ones(block.nnz, dtype=np.int8))
    return matrices

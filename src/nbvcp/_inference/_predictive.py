"""How well a fit predicts cells that it has not seen."""

import numpy as np

from .._counts import Counts, Summary
from .._fit import Cells, Genes
from .._statistics import PairIndex, Statistics
from ._capture import place_genewise
from ._memberships import assign, pair_table


def population_prior(cells: Cells, n_groups: int) -> np.ndarray:
    """Return, for each group, the Beta distribution that its cells' captures seem to come from: 2 × groups.

    The weak prior of the fit would charge each new cell for a range of captures that no cell has.
    """
    priors = []
    for k in range(n_groups):
        members = cells[cells.group == k] if np.count_nonzero(cells.group == k) > 2 else cells
        mean = members.relative_capture.mean()
        spread = members.relative_capture.var() / mean**2 - (members.capture_cv**2).mean()
        size = max((1 / mean - 1) / max(spread, 1e-4) - 1, 1)
        priors.append((size * mean, size * (1 - mean)))
    return np.array(priors).T


def log_predictive(
    counts: Counts, statistics: Statistics, genes: Genes, prior: np.ndarray | None, weights: np.ndarray
) -> np.ndarray:
    """Return the log probability of each cell's counts, with its capture and its group integrated out."""
    if genes.covariance is None:
        return assign(counts, statistics, genes, prior, weights).log_predictive
    pairs, table = PairIndex(statistics.histogram, counts.shape[1]), pair_table(statistics.histogram, genes)[:, 0]
    of_pairs = counts.reduce(lambda block: Summary({"sum": pairs.indicators(block) @ table}, {})).cells["sum"]
    return of_pairs + place_genewise(counts, statistics, genes, None if prior is None else prior[:, 0]).log_evidence

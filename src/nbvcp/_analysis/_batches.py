"""What the correction did to each batch, measured on a subsample of the cells."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from .._counts import serial_blas
from .._integration import mixing
from .._math._clusters import even_clusters, group_means, members_of
from .._math._neighbours import nearest_others
from .._math._predictor import log_rates
from .._models import Factors, Labels

_MOST_POPULATIONS = 12  # columns of a plot, whose labels must stay legible
_CELLS_IN_POPULATION = 30  # at least, on average; fewer say little of which batches hold it
_NAMING_GENES = 2  # that fit into a label


class BatchReport(NamedTuple):
    """The batches that have cells here."""

    names: list[str]
    codes: np.ndarray  # each cell's position among them
    mixing_before: np.ndarray
    mixing_after: np.ndarray
    moved: np.ndarray  # the median cell's distance, over that between neighbours
    notes: list[str]  # empty for an ordinary match


def batch_report(fit: Factors) -> BatchReport:
    """Compare the embedding with what it would be without the correction."""
    assert fit.batch is not None
    present, codes = np.unique(fit.batch.codes, return_inverse=True)
    n_cells = np.bincount(codes)
    with serial_blas():
        before = fit.layout.uncorrected(fit.z)[0]
        mixing_before = np.bincount(codes, mixing(before, codes)) / n_cells
        mixing_after = np.bincount(codes, mixing(fit.coordinates, codes)) / n_cells
        spacing = _distance_between_neighbours(fit.coordinates)
    distance = np.linalg.norm(fit.coordinates - before, axis=1) / (spacing + 1e-12)
    moved = np.array([np.median(distance[rows]) for rows in members_of(codes, len(present))])
    batch_map = fit.layout.batch_map
    notes = np.select([~batch_map.matched, batch_map.one_population], ["left in place", "one population"], "")
    names = list(fit.batch.categories[present])
    return BatchReport(names, codes, mixing_before, mixing_after, moved, notes[present].tolist())


def _distance_between_neighbours(coordinates: np.ndarray) -> float:
    if len(coordinates) < 2:
        return 1
    return np.median(nearest_others(coordinates, 1).squared_distance) ** 0.5


def populations(fit: Factors, gene_names: pd.Index) -> Labels:
    """Cut the embedding into a few clusters, and name each by the genes that its fitted expression raises most."""
    n_clusters = min(_MOST_POPULATIONS, len(fit.coordinates) // _CELLS_IN_POPULATION + 1)
    cluster = even_clusters(fit.coordinates, n_clusters, np.random.default_rng(0))
    genes = np.flatnonzero(fit.fitted)
    coefficients = np.column_stack([fit.intercept, fit.loadings])[genes]
    rates = np.exp(log_rates(group_means(cluster, fit.factors), coefficients))
    log_counts = np.log1p(rates)  # clusters × genes
    rise = log_counts - log_counts.mean(0)
    naming_genes = genes[np.argsort(-rise, axis=1)[:, :_NAMING_GENES]]
    return Labels(cluster, [", ".join(map(str, gene_names[columns])) for columns in naming_genes])

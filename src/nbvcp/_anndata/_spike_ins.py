"""The spike-ins of cells that are projected onto a fit."""

import numpy as np
from anndata import AnnData

from . import _reading as read


def query_amounts(query: AnnData, reference: AnnData, column: str, source: np.ndarray) -> np.ndarray:
    """Return the input molecules of each of the query's features: from its own column, or else the reference's.

    `source` is each feature's position in the reference, or -1. Features that are no spike-ins get NaN.
    """
    if _lists_spike_ins(query, column):
        return read.spike_amounts(query, column)
    if _lists_spike_ins(reference, column):
        return np.where(source >= 0, read.spike_amounts(reference, column)[source], np.nan)
    return np.full(query.n_vars, np.nan)


def _lists_spike_ins(adata: AnnData, column: str) -> bool:
    return read.has(adata, ("var", column)) and bool(read.column(adata, "var", column, "spike_ins").notna().any())

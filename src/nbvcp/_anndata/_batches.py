"""The cells' groups or batches as a model reads them, and what an earlier fit knows of the batches."""

import numpy as np
import pandas as pd
from anndata import AnnData

from .._base import _messages as messages
from .._models import Factors, Labels, Plan
from ._reading import UNLABELLED, group_labels, has
from ._store import Stored

MAX_BATCHES = 5000
_JOINER = " / "
_FEW_CELLS = 3  # in the average batch; a column with fewer names cells, not samples


def model_labels(adata: AnnData, plan: Plan) -> Labels:
    """Return the labels that the plan asks for. Without a column, all cells are alike."""
    if plan.batch_key is None:
        return group_labels(adata, plan.groupby)
    labels = batch_labels(adata, plan.label_columns)
    incomplete = np.array([UNLABELLED in name.split(_JOINER) for name in labels.names])
    if missing := np.count_nonzero(incomplete[labels.codes]):
        messages.warn(
            f"{missing:,} cells have no label in {plan.batch_key!r}, and are taken to share one, {UNLABELLED!r}. If "
            "they come from different samples, label them."
        )
    if len(labels.names) > max(adata.n_obs / _FEW_CELLS, 1):
        messages.warn(
            f"{plan.batch_key!r} has {len(labels.names):,} different values in {adata.n_obs:,} cells, so nearly every "
            "cell is its own batch. Is it the column of the samples?"
        )
    return labels


def batch_labels(adata: AnnData, columns: list[str]) -> Labels:
    """Make each combination of the columns' values a batch."""
    first, *others = (group_labels(adata, name, "batch_key", MAX_BATCHES) for name in columns)
    for other in others:
        pairs, codes = np.unique(first.codes * len(other.names) + other.codes, return_inverse=True)
        if len(pairs) > MAX_BATCHES:
            raise ValueError(f"{columns} have {len(pairs):,} combinations; at most {MAX_BATCHES:,} are supported.")
        joined = [
            f"{first.names[i]}{_JOINER}{other.names[j]}" for i, j in np.transpose(divmod(pairs, len(other.names)))
        ]
        merged, names = pd.factorize(np.array(joined, dtype=object))
        first = Labels(merged[codes], list(names))
    return first


def with_current_names(adata: AnnData, fit: Factors) -> Factors:
    """Follow any renaming of the batches in the user's column, as long as it still divides the cells as it did."""
    columns = Plan.from_params(fit.params).label_columns
    if fit.batch is None or not columns or not all(has(adata, ("obs", name)) for name in columns):
        return fit
    now = batch_labels(adata, columns)
    fitted, current = np.divmod(np.unique(fit.batch.codes * np.int64(len(now.names)) + now.codes), len(now.names))
    names = np.array(fit.batch.categories, dtype=object)
    names[fitted] = np.array(now.names, dtype=object)[current]
    if len(set(fitted)) < len(fitted) or len(set(names)) < len(names):
        return fit
    return fit.changed(batches=names, batch=fit.batch.rename_categories(names))


def parent_coordinates(stored: Stored, plan: Plan) -> np.ndarray | None:
    """Return these cells' coordinates, if they are a slice of a fit that corrected the same batches."""
    parent = stored.fit
    if not isinstance(parent, Factors) or parent.n_cells <= stored.adata.n_obs or plan.batch_key is None:
        return None
    return parent.coordinates if Plan.from_params(parent.params).label_columns == plan.label_columns else None

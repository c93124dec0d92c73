"""The cells' groups or batches as a model reads them, and what an earlier fit knows of the batches."""

import numpy as np
import pandas as pd
from anndata import AnnData

from .._base import _messages as messages
from .._models import Factors, Labels, Plan
from ._reading import UNLABELLED, group_labels, has
from ._store import Stored

MAX_BATCHES = 5000  # a column with more is likely a measurement, or names the cells
_JOINER = " / "
_FEW_CELLS = 3  # in the average batch; a column with fewer names cells, not samples


def model_labels(adata: AnnData, plan: Plan) -> Labels:
    """Return the labels that the plan asks for. Without a column, all cells are alike."""
    if plan.batch_key is None:
        return group_labels(adata, plan.groupby)
    labels = batch_labels(adata, plan.label_columns)
    incomplete = np.array([UNLABELLED in name.split(_JOINER) for name in labels.names])
    missing = np.count_nonzero(incomplete[labels.codes])
    if missing:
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
    batches = group_labels(adata, columns[0], "batch_key", MAX_BATCHES)
    for name in columns[1:]:
        other = group_labels(adata, name, "batch_key", MAX_BATCHES)
        pairs, pair_of_cell = _distinct_pairs(batches.codes, other)
        if len(pairs) > MAX_BATCHES:
            raise ValueError(f"{columns} have {len(pairs):,} combinations; at most {MAX_BATCHES:,} are supported.")
        joined = [batches.names[first] + _JOINER + other.names[second] for first, second in pairs]
        batch_of_pair, names = pd.factorize(np.array(joined, dtype=object))  # two pairs may join to one name
        batches = Labels(batch_of_pair[pair_of_cell], list(names))
    return batches


def _distinct_pairs(codes: np.ndarray, other: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of a code and another label's code that occur, as sorted rows, and each cell's row."""
    n_other = len(other.names)
    numbers, pair_of_cell = np.unique(codes.astype(np.int64) * n_other + other.codes, return_inverse=True)
    return np.column_stack(np.divmod(numbers, n_other)), pair_of_cell


def with_current_names(adata: AnnData, fit: Factors) -> Factors:
    """Follow any renaming of the batches in the user's column, as long as it still divides the cells as it did."""
    columns = Plan.from_params(fit.params).label_columns
    if fit.batch is None or not columns:
        return fit
    if not all(has(adata, ("obs", name)) for name in columns):
        return fit
    now = batch_labels(adata, columns)
    pairs, _ = _distinct_pairs(fit.batch.codes, now)
    fitted, current = pairs.T
    names = np.array(fit.batch.categories, dtype=object)
    names[fitted] = np.array(now.names, dtype=object)[current]
    was_split = len(set(fitted)) < len(fitted)
    was_merged = len(set(names)) < len(names)
    if was_split or was_merged:
        return fit
    return fit.changed(batches=names, batch=fit.batch.rename_categories(names))


def parent_coordinates(stored: Stored, plan: Plan) -> np.ndarray | None:
    """Return these cells' coordinates, if they are a slice of a fit that corrected the same batches."""
    if plan.batch_key is None:
        return None
    parent = stored.fit
    if not isinstance(parent, Factors):
        return None
    is_slice = stored.adata.n_obs < parent.n_cells
    same_batches = Plan.from_params(parent.params).label_columns == plan.label_columns
    return parent.coordinates if is_slice and same_batches else None

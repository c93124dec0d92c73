"""Reading the user's side of an AnnData object: names, masks, labels and selections."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from .._base import _messages as messages
from .._models import Labels

type Selection = str | int | slice | Sequence[str | int] | set[str] | np.ndarray | pd.Index | pd.Series | None
type Mask = np.ndarray | pd.Series | str | None

UNLABELLED = "(unlabelled)"
MAX_GROUPS = 500  # each costs several numbers for every gene; a column with more is likely a measurement
_FEATURE_COLUMNS = ("feature_types", "feature_type")  # as Cell Ranger and CellBender spell it


def has(adata: AnnData, key: tuple[str, str]) -> bool:
    """Tell whether there is, say, a column of `obs` with this name."""
    attribute, name = key
    entries = getattr(adata, attribute)
    return name in (entries.columns if attribute in ("obs", "var") else entries)


def all_keys(adata: AnnData) -> set[tuple[str, str]]:
    """Return the keys in every place that nbvcp writes to."""
    keys = set()
    for axis in ("obs", "var"):
        keys |= {(axis, name) for name in getattr(adata, axis).columns}
    for attribute in ("obsm", "varm", "layers", "uns"):
        keys |= {(attribute, name) for name in getattr(adata, attribute)}
    return keys


def names(adata: AnnData, axis: str) -> pd.Index:
    """Return the cells' or the genes' names, also where a lazily read object shows only their positions."""
    frame = getattr(adata, axis)
    return frame.index if isinstance(frame, pd.DataFrame) else frame.true_index.astype(str).rename(None)


def layer_names(adata: AnnData) -> list[str]:
    """Return the layers' names. anndata lists `X` among them, as `None`."""
    return [name for name in adata.layers if name is not None]


def column(adata: AnnData, axis: str, name: str | None, argument: str) -> pd.Series:
    """Return the column of `obs` or `var` that `argument` names."""
    frame = getattr(adata, axis)
    if not isinstance(name, str) or name not in frame.columns:
        raise KeyError(
            f"`{argument}` must name a column of `adata.{axis}`, one of {list(frame.columns)}; got {name!r}."
        )
    if not isinstance(frame, pd.DataFrame):  # lazily read; the names must come along if they were not loaded
        needed = {name, frame.true_index_dim} - {frame.index_dim}
        frame = frame[list(needed)].to_memory()
    return frame[name]


def aligned(adata: AnnData, axis: str, values: ArrayLike | pd.Series, argument: str) -> np.ndarray:
    """Return the column that `values` names, a Series in the object's order, or else the values as they are."""
    if isinstance(values, str):
        return np.asarray(column(adata, axis, values, argument))
    # A Series that was made without names can only be meant by position.
    if not isinstance(values, pd.Series) or values.index.equals(pd.RangeIndex(len(values))):
        return np.asarray(values)
    wanted = names(adata, axis)
    given = values.index.astype(str)
    if given.equals(wanted) or given.equals(getattr(adata, axis).index):
        return np.asarray(values)
    if not given.is_unique or not wanted.isin(given).all():
        raise ValueError(
            f"`{argument}` is matched to `adata.{axis}_names` by its index, which repeats or lacks some of them. "
            "To go by position, pass its `.to_numpy()`."
        )
    return np.asarray(values.iloc[given.get_indexer(wanted)])


def gene_mask(adata: AnnData, mask_var: Mask, argument: str = "mask_var") -> np.ndarray | None:
    """Return the features that `mask_var` asks for, if any."""
    if mask_var is None:
        return None
    mask = aligned(adata, "var", mask_var, argument)
    if mask.dtype != bool or mask.shape != (adata.n_vars,):
        raise ValueError(
            f"`{argument}` must hold True or False for each of the {adata.n_vars} genes, as `var_names.isin(...)` does."
        )
    if not mask.any():
        raise ValueError(f"`{argument}` selects no genes.")
    return mask


def gene_expression(adata: AnnData, *, log: bool = False) -> np.ndarray:
    """Return the features that are genes, as opposed to antibodies, guides or peaks."""
    for name in _FEATURE_COLUMNS:
        if not has(adata, ("var", name)):
            continue
        kinds = column(adata, "var", name, name)
        is_gene = kinds.astype(str).str.lower().isin(["gene expression", "gex"]).to_numpy()
        if not is_gene.any():  # CELLxGENE keeps the genes' biotypes under the second name
            continue
        mask = is_gene | kinds.isna().to_numpy()
        if log and not mask.all():
            others = ", ".join(map(str, kinds[~mask].unique()))
            messages.info(f"    using the {mask.sum():,} gene expression features only, not those of: {others}")
        return mask
    return np.ones(adata.n_vars, dtype=bool)


def spike_amounts(adata: AnnData, name: str) -> np.ndarray:
    """Return each feature's input molecules per cell, with NaN for ordinary genes."""
    values = column(adata, "var", name, "spike_ins")
    if values.dtype.kind in "iuf":
        amounts = values.to_numpy(dtype=float, na_value=np.nan)
        known = amounts[~np.isnan(amounts)]
        if len(known) and np.isfinite(known).all() and (known > 0).all():
            return amounts
    raise ValueError(
        f"`var[{name!r}]` must hold a positive number of input molecules for each spike-in, and NaN for other genes."
    )


def group_labels(adata: AnnData, groupby: str | None, argument: str = "groupby", most: int = MAX_GROUPS) -> Labels:
    """Return each cell's group. Cells without a label come last, as one group. Without a column, all are alike."""
    if groupby is None:
        return Labels(np.zeros(adata.n_obs, dtype=np.int64), [""])
    labels = pd.Categorical(column(adata, "obs", groupby, argument)).remove_unused_categories()
    if "" in labels.categories.tolist():
        labels = labels.remove_categories("")
    group_of_category, distinct = pd.factorize(_as_text(labels.categories.tolist()))  # 2 and "2" are one group
    groups = list(distinct)
    if len(groups) > most:
        raise ValueError(f"`obs[{groupby!r}]` has {len(groups):,} different values; at most {most:,} are supported.")

    labelled = labels.codes >= 0
    codes = np.empty(adata.n_obs, dtype=np.int64)
    codes[labelled] = group_of_category[labels.codes[labelled]]
    if not labelled.all():
        if UNLABELLED not in groups:
            groups.append(UNLABELLED)
        codes[~labelled] = groups.index(UNLABELLED)
    return Labels(codes, groups)


def _as_text(categories: list) -> np.ndarray:
    # One missing label turns whole numbers into floats, which must keep their names.
    if all(isinstance(name, float) and name.is_integer() for name in categories):
        categories = [int(name) for name in categories]
    return np.array([str(name) for name in categories], dtype=object)


def positions(adata: AnnData, axis: str, selection: Selection) -> np.ndarray:
    """Turn names, positions, a slice or a mask into positions. A repeated name selects all that bear it."""
    everything = np.arange(adata.n_obs if axis == "obs" else adata.n_vars)
    argument = "cells" if axis == "obs" else "genes"
    if selection is None:
        return everything
    if isinstance(selection, slice):
        return everything[selection]
    if isinstance(selection, set):
        selection = sorted(selection)
    if isinstance(selection, pd.Series) and pd.api.types.is_bool_dtype(selection):
        selection = aligned(adata, axis, selection, argument)

    chosen = np.atleast_1d(np.asarray(selection))
    n_chosen = np.count_nonzero(chosen) if chosen.dtype == bool else len(chosen)
    if n_chosen == 0:
        raise ValueError(f"`{argument}` selects nothing.")
    if chosen.dtype.kind in "biu":
        return everything[chosen]
    found, missing = names(adata, axis).get_indexer_non_unique(pd.Index(chosen))
    if len(missing):
        raise KeyError(f"`{argument}` has {len(missing)} unknown names, such as {chosen[missing[:5]].tolist()}.")
    return found

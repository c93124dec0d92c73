"""Reading the user's side of an AnnData object: names, masks, labels and selections."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from .._base import _messages as messages
from .._models import Labels

Selection: TypeAlias = str | int | slice | Sequence[Any] | set[str] | np.ndarray | pd.Index | pd.Series | None
Mask: TypeAlias = np.ndarray | pd.Series | str | None

UNLABELLED = "(unlabelled)"
MAX_GROUPS = 500
_FEATURE_COLUMNS = ("feature_types", "feature_type")  # as Cell Ranger and CellBender spell it


def has(adata: AnnData, key: tuple[str, str]) -> bool:
    """Tell whether there is, say, a column of `obs` with this name."""
    entries = getattr(adata, key[0])
    return key[1] in (entries.columns if key[0] in ("obs", "var") else entries)


def all_keys(adata: AnnData) -> set[tuple[str, str]]:
    """Return the keys in every place that nbvcp writes to."""
    tables = {(axis, name) for axis in ("obs", "var") for name in getattr(adata, axis).columns}
    return tables | {(place, name) for place in ("obsm", "varm", "layers", "uns") for name in getattr(adata, place)}


def names(adata: AnnData, axis: str) -> pd.Index:
    """Return the cells' or the genes' names, also where a lazily read object shows only their positions."""
    frame = getattr(adata, axis)
    return frame.index if isinstance(frame, pd.DataFrame) else frame.true_index.astype(str).rename(None)


def layer_names(adata: AnnData) -> list[str]:
    """Return the layers' names. From anndata 0.13 on, `X` is among them as `None`."""
    return [name for name in adata.layers if name is not None]


def column(adata: AnnData, axis: str, name: Any, argument: str) -> pd.Series:
    """Return the column of `obs` or `var` that `argument` names."""
    frame = getattr(adata, axis)
    if not isinstance(name, str) or name not in frame.columns:
        raise KeyError(
            f"`{argument}` must name a column of `adata.{axis}`, one of {list(frame.columns)}; got {name!r}."
        )
    if not isinstance(frame, pd.DataFrame):  # lazily read; the names must come along if they were not loaded
        frame = frame[list({name, frame.true_index_dim} - {frame.index_dim})].to_memory()
    return frame[name]


def aligned(adata: AnnData, axis: str, values: Any, argument: str) -> np.ndarray:
    """Return the column that `values` names, a Series in the object's order, or else the values as they are."""
    if isinstance(values, str):
        return np.asarray(column(adata, axis, values, argument))
    # A Series that was made without names can only be meant by position.
    if not isinstance(values, pd.Series) or values.index.equals(pd.RangeIndex(len(values))):
        return np.asarray(values)
    wanted, given = names(adata, axis), values.index.astype(str)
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
    mask = np.ones(adata.n_vars, dtype=bool)
    for name in (name for name in _FEATURE_COLUMNS if has(adata, ("var", name))):
        kinds = column(adata, "var", name, name)
        genes = kinds.astype(str).str.lower().isin(["gene expression", "gex"]).to_numpy()
        if genes.any():  # CELLxGENE keeps the genes' biotypes under the second name
            mask = genes | kinds.isna().to_numpy()
            if log and (others := ", ".join(map(str, kinds[~mask].unique()))):
                messages.info(f"    using the {mask.sum():,} gene expression features only, not those of: {others}")
            break
    return mask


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
    labels = labels.remove_categories([name for name in labels.categories if name == ""])
    # One missing label turns whole numbers into floats, which must keep their names.
    whole = all(isinstance(name, float) and name.is_integer() for name in labels.categories.tolist())
    merged, unique = pd.factorize(
        np.array([str(int(name) if whole else name) for name in labels.categories], dtype=object)
    )
    codes, groups = np.append(merged, -1)[labels.codes].astype(np.int64), list(unique)  # 2 and "2" are one group
    if len(groups) > most:
        raise ValueError(f"`obs[{groupby!r}]` has {len(groups):,} different values; at most {most:,} are supported.")
    if (codes < 0).any():
        groups += [UNLABELLED] * (UNLABELLED not in groups)
        codes[codes < 0] = groups.index(UNLABELLED)
    return Labels(codes, groups)


def positions(adata: AnnData, axis: str, selection: Selection) -> np.ndarray:
    """Turn names, positions, a slice or a mask into positions. A repeated name selects all that bear it."""
    everything, what = (np.arange(adata.n_obs), "cells") if axis == "obs" else (np.arange(adata.n_vars), "genes")
    if isinstance(selection, pd.Series) and pd.api.types.is_bool_dtype(selection):
        selection = aligned(adata, axis, selection, what)
    if selection is None or isinstance(selection, slice):
        return everything[selection or slice(None)]
    chosen = np.atleast_1d(np.asarray(sorted(selection) if isinstance(selection, set) else selection))
    if not (chosen.any() if chosen.dtype == bool else len(chosen)):
        raise ValueError(f"`{what}` selects nothing.")
    if chosen.dtype.kind in "biu":
        return everything[chosen]
    found, missing = names(adata, axis).get_indexer_non_unique(pd.Index(chosen))
    if len(missing):
        raise KeyError(f"`{what}` has {len(missing)} unknown names, such as {chosen[missing[:5]].tolist()}.")
    return found

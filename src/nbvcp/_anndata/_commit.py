"""Writing to an AnnData object: all of a change, or none of it."""

from collections.abc import MutableMapping
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd
from anndata import AnnData

if TYPE_CHECKING:
    from anndata.experimental.backed import Dataset2D

type Table = pd.DataFrame | Dataset2D  # `obs` or `var`, in memory or lazily read
type Key = tuple[str, str]  # an attribute and a name, such as ("obs", "nbvcp_total")
type Values = dict[Key, Any]  # by key: a column, an array, a matrix or a dictionary; or `None`, to remove it
type Uns = dict[str, Any]  # an owner's dictionary in `uns`: numbers, text, arrays, and dictionaries of those
X: Key = ("X", "")


def check_key(key: object, argument: str) -> None:
    """Refuse a name that the file formats cannot hold."""
    if not isinstance(key, str) or not key or "/" in key:
        raise ValueError(f"{argument} must be a name without a slash, not {key!r}.")


def check_target(adata: AnnData, key: str, *, copy: bool = False) -> None:
    """Refuse, before any work, a place that results cannot be written to."""
    check_key(key, "`key_added`")
    if adata.isbacked and (copy or adata.is_view):
        raise ValueError("A backed object cannot be copied, nor a slice of it changed: call `.to_memory()` first.")


def writable(adata: AnnData, *, copy: bool) -> AnnData:
    """Return the object to write to: a copy, or `adata` itself, which stops being a view of another."""
    if copy:
        return adata.copy()
    if adata.is_view:
        adata.obs = adata.obs.copy()
    return adata


def commit(adata: AnnData, changes: Values) -> None:
    """Rule 2. Set the keys of a `writable` object, deleting those given as `None`. On any error, put all back."""
    undo = []
    try:
        for axis in ("obs", "var"):
            columns = {name: value for (attribute, name), value in changes.items() if attribute == axis}
            if columns:
                table = getattr(adata, axis)
                changed = _with_columns(table, columns)
                undo.append(partial(setattr, adata, axis, table))
                setattr(adata, axis, changed)
        for (attribute, name), value in changes.items():
            if (attribute, name) == X:
                undo.append(partial(setattr, adata, "X", adata.X))
                adata.X = value
            elif attribute not in ("obs", "var"):
                entries = getattr(adata, attribute)
                undo.append(partial(_put, entries, name, entries.get(name)))
                _put(entries, name, value)
    except BaseException:
        for step in reversed(undo):
            step()
        raise


def _with_columns(table: Table, columns: dict[str, Any]) -> Table:
    """Return a changed copy. A lazy table stays lazy, since that alone stops anndata from writing over its source."""
    changed = table.copy(deep=False)
    for name, value in columns.items():
        _put(changed, name, value)
    return changed


def _put(entries: Table | MutableMapping[str, Any], name: str, value: Any) -> None:
    if value is not None:
        entries[name] = value
    elif name in list(entries):
        # A lazily read table lets only the xarray data set inside it delete a column.
        holder = entries if isinstance(entries, pd.DataFrame | MutableMapping) else entries.ds
        del holder[name]

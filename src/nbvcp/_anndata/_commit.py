"""Writing to an AnnData object: all of a change, or none of it."""

from functools import partial
from typing import Any, TypeAlias

import pandas as pd
from anndata import AnnData

Key: TypeAlias = tuple[str, str]  # such as ("obs", "nbvcp_total")
X: Key = ("X", "")


def check_target(adata: AnnData, key: str, *, copy: bool = False) -> None:
    """Refuse, before any work, a place that results cannot be written to."""
    if not isinstance(key, str) or not key or "/" in key:
        raise ValueError(f"`key_added` must be a name without a slash, not {key!r}.")
    if adata.isbacked and (copy or adata.is_view):
        raise ValueError("A backed object cannot be copied, nor a slice of it changed: call `.to_memory()` first.")


def writable(adata: AnnData, *, copy: bool) -> AnnData:
    """Return the object to write to: a copy, or `adata` itself, which stops being a view of another."""
    if adata.is_view and not copy:
        _set_table(adata, "obs", adata.obs.copy())
    return adata.copy() if copy else adata


def commit(adata: AnnData, changes: dict[Key, Any]) -> None:
    """Set the keys of a `writable` object, deleting those given as `None`. On any error, put everything back."""
    undo = []
    try:
        # Lazily read tables stay lazy, because that alone stops anndata from writing over the store that it reads.
        for axis in ("obs", "var"):
            undo.append(partial(_set_table, adata, axis, getattr(adata, axis)))
            _set_table(adata, axis, getattr(adata, axis).copy(deep=False))
        for (attribute, name), value in changes.items():
            if (attribute, name) == X:
                undo.append(partial(setattr, adata, "X", adata.X))
                adata.X = value
                continue
            entries = getattr(adata, attribute)
            if attribute not in ("obs", "var"):
                undo.append(partial(_put, entries, name, entries.get(name)))
            _put(entries, name, value)
    except BaseException:
        for step in reversed(undo):
            step()
        raise


def _set_table(adata: AnnData, axis: str, table: Any) -> None:
    names = None if isinstance(table, pd.DataFrame) else table.true_index_dim
    setattr(adata, axis, table)
    if names:  # anndata 0.12.0 forgets which column of a lazy table holds the names
        getattr(adata, axis).true_index_dim = names


def _put(entries: Any, name: str, value: Any) -> None:
    if value is not None:
        entries[name] = value
    elif name in list(entries):
        del (entries if isinstance(entries, pd.DataFrame) else getattr(entries, "ds", entries))[name]

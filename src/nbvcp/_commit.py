"""Writing to an AnnData object: all of a change, or none of it."""

from functools import partial
from typing import Any

import pandas as pd
from anndata import AnnData

from ._input import table

type Changes = dict[str, dict[Any, Any]]


def commit(adata: AnnData, changes: Changes) -> None:
    """Set keys of `obs`, `layers` and so on, deleting those given as `None`. On any error, put everything back."""
    undo = []
    try:
        # Assigning the tables comes first: it turns a view into a copy, and lazy tables into ones that can be saved.
        for axis in ("obs", "var"):
            old = getattr(adata, axis)
            new = table(old).copy(deep=False)
            for name, value in changes.get(axis, {}).items():
                _put(new, name, value)
            undo.append(partial(setattr, adata, axis, old))
            setattr(adata, axis, new)
        raw: Any = adata.raw
        if raw is not None and not isinstance(raw.var, pd.DataFrame):
            adata.raw = AnnData(raw.X, var=table(raw.var), varm=dict(raw.varm))
        # Key by key, because assigning all of `layers` would replace `X` too.
        for attribute in (name for name in changes if name not in ("obs", "var")):
            entries = getattr(adata, attribute)
            for name, value in changes[attribute].items():
                undo.append(partial(_put, entries, name, entries.get(name)))
                _put(entries, name, value)
    except BaseException:
        for step in reversed(undo):
            step()
        raise


def _put(entries: Any, name: str | None, value: Any) -> None:
    if value is not None:
        entries[name] = value
    elif name in entries:
        del entries[name]

"""Which keys are ours. They are the only ones that nbvcp removes or replaces."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from anndata import AnnData

from ._commit import Key, Values, commit
from ._migration import migrated
from ._private import array_key, find_array, mark, marks_in, pack, private_fields, unpack
from ._reading import all_keys, has
from ._schema import FORMAT, Entry, is_fit, is_private, load, plain, portable

_TOOL_SUFFIXES = ("_thin", "_split", "_markers")


def read_entry(adata: AnnData, owner: str) -> Entry:
    """Read all that is stored under `owner`, whichever release wrote it."""
    uns = adata.uns.get(owner)
    if is_fit(uns) and plain(uns["format"]) > FORMAT:
        raise ValueError(f"The fit under {owner!r} has format {plain(uns['format'])}, which needs a newer nbvcp.")

    arrays = {axis: find_array(adata, owner, axis) for axis in ("obs", "var")}
    if arrays["obs"] is None:
        entry = migrated(adata, owner)
    else:
        marks = marks_in(arrays["obs"])
        _refuse_shared_array(owner, marks)
        owned = {key for key in all_keys(adata) if mark(key) in marks}
        entry = Entry(owner, owned, load(adata, owned), unsaved={})

    layouts = plain(entry.uns.get("private", {}))
    for axis, array in arrays.items():
        if array is not None:
            entry.owned.add(array_key(owner, axis))
            entry.values.update(unpack(array, axis, layouts.get(axis, {})))
    return entry


def _refuse_shared_array(owner: str, marks: set[float]) -> None:
    """Keep apart the owners "half/thin" and "half_thin", whose arrays have one name. Only the second has totals."""
    _, name = array_key(owner, "obs")
    key = name.removeprefix("_")
    if not key.endswith(_TOOL_SUFFIXES) or not marks:
        return
    is_tool = "/" in owner
    written_by_tool = mark(("obs", f"{key}_total")) not in marks
    if is_tool != written_by_tool:
        raise ValueError(f"`obsm[{name!r}]` serves another result. Choose another `key_added`.")


def check_free(adata: AnnData, entry: Entry, keys: Iterable[Key]) -> None:
    """Refuse keys that hold something else."""
    wanted = {*keys, array_key(entry.owner, "obs")}
    taken = sorted(key for key in wanted - entry.owned if not is_private(key) and has(adata, key))
    if taken:
        listed = ", ".join(f"`{attribute}[{name!r}]`" for attribute, name in taken)
        prefix = entry.owner.split("/")[0]
        raise ValueError(
            f"{listed} would be overwritten, but nbvcp did not write that under {prefix!r}. Choose another "
            "`key_added`, or delete or rename it."
        )


def write_entry(target: AnnData, entry: Entry, values: Values, others: Values | None = None) -> str:
    """Rule 3. Commit the owner's `values`, of which `None` removes one, and list what was added for the log.

    `others` go into the same commit, but do not become the owner's. The caller answers for what they replace.
    """
    changes = {key: value for key, value in {**entry.unsaved, **values}.items() if not is_private(key)}
    written = {key: _storable(value) for key, value in changes.items() if value is not None}
    removed = {key: None for key, value in changes.items() if value is None and key in entry.owned}

    owned = (entry.owned - removed.keys()) | written.keys()
    entry_after = Entry(entry.owner, owned, {**entry.values, **values}, unsaved={})
    bookkeeping = _bookkeeping(target, entry_after)
    check_free(target, entry, [*written, *bookkeeping])
    commit(target, {**removed, **written, **bookkeeping, **(others or {})})
    return _listing(key for key in values if key in written)


def _bookkeeping(target: AnnData, entry: Entry) -> Values:
    """Return the private arrays from which `read_entry` will read this entry, and its `uns` with their layouts."""
    of_cells = array_key(entry.owner, "obs")
    of_genes = array_key(entry.owner, "var")
    marks = sorted(mark(key) for key in entry.owned - {of_cells, of_genes})
    written: Values = {}
    layouts = {}
    written[of_cells], layouts["obs"] = pack(entry.owner, "obs", target.n_obs, entry.values, marks)
    if private_fields(entry.values, "var"):
        written[of_genes], layouts["var"] = pack(entry.owner, "var", target.n_vars, entry.values, marks=[])
    if entry.uns:
        in_use = {axis: layout for axis, layout in layouts.items() if layout}
        written["uns", entry.owner] = entry.uns | {"private": in_use}
    return written


def _storable(value: Any) -> Any:
    return portable(value) if isinstance(value, np.ndarray) else value


def _listing(keys: Iterable[Key]) -> str:
    names: dict[str, list[str]] = {}
    for attribute, name in keys:
        names.setdefault(attribute, []).append(name)
    return "".join(f"\n        {attribute}: {', '.join(names[attribute])}" for attribute in sorted(names))

"""Which keys are ours. They are the only ones that nbvcp removes or replaces."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from ._commit import Key, commit
from ._migration import migrated
from ._private import array_key, find_array, mark, marks_in, pack, unpack
from ._reading import all_keys, has
from ._schema import FORMAT, PRIVATE, Entry, is_fit, load, plain, portable


def read_entry(adata: AnnData, owner: str) -> Entry:
    """Read all that is stored under `owner`, whichever release wrote it."""
    uns = adata.uns.get(owner)
    if is_fit(uns) and plain(uns["format"]) > FORMAT:
        raise ValueError(f"The fit under {owner!r} has format {plain(uns['format'])}, which needs a newer nbvcp.")
    arrays = {axis: array for axis in PRIVATE if (array := find_array(adata, owner, axis)) is not None}
    if "obs" in arrays:
        marks = marks_in(arrays["obs"])
        owned = {key for key in all_keys(adata) if mark(key) in marks}
        entry = Entry(owner, owned, load(adata, owned), {})
    else:
        entry = migrated(adata, owner)
    layouts = plain(entry.values.get(("uns", owner), {}).get("private", {}))
    for axis, array in arrays.items():
        entry.owned.add(array_key(owner, axis))
        entry.values.update(unpack(array, axis, layouts.get(axis, {})))
    return entry


def check_free(adata: AnnData, entry: Entry, keys: Iterable[Key]) -> None:
    """Refuse keys that hold something else."""
    wanted = {*keys, array_key(entry.owner, "obs")}
    if taken := sorted(key for key in wanted - entry.owned if has(adata, key)):
        prefix = entry.owner.split("/")[0]
        raise ValueError(
            f"{', '.join(f'`{attribute}[{name!r}]`' for attribute, name in taken)} would be overwritten, but nbvcp "
            f"did not write that under {prefix!r}. Choose another `key_added`, or delete or rename it."
        )


def write_entry(target: AnnData, entry: Entry, values: Mapping[Key, Any], others: Mapping[Key, Any] = {}) -> str:
    """Commit the owner's `values` (`None` removes) with `others` that are not its own, and list what was added."""
    owner = entry.owner
    public = {key: value for key, value in (entry.unsaved | dict(values)).items() if key[0] not in PRIVATE.values()}
    written = {key: _storable(value) for key, value in public.items() if value is not None}
    removed = (public.keys() - written.keys()) & entry.owned
    listed = (entry.owned - removed | written.keys()) - {array_key(owner, axis) for axis in PRIVATE}

    after = entry.values | dict(values)
    layouts = {}
    marks = sorted(map(mark, listed))
    written[array_key(owner, "obs")], layouts["obs"] = pack(owner, "obs", target.n_obs, after, marks)
    if any(place == PRIVATE["var"] and value is not None for (place, _), value in after.items()):
        written[array_key(owner, "var")], layouts["var"] = pack(owner, "var", target.n_vars, after, [])
    if uns := after.get(("uns", owner)):
        written["uns", owner] = uns | {"private": {axis: layout for axis, layout in layouts.items() if layout}}

    check_free(target, entry, written)
    commit(target, dict.fromkeys(removed) | written | dict(others))
    return _listing(key for key in values if key in written)


def _storable(value: Any) -> Any:
    return portable(value) if isinstance(value, np.ndarray) else value


def _listing(keys: Iterable[Key]) -> str:
    by_place: dict[str, list[str]] = {}
    for place, name in keys:
        by_place.setdefault(place, []).append(name)
    return "".join(f"\n        {place}: {', '.join(by_place[place])}" for place in sorted(by_place))

"""From a record to keys and values, and back. The records' own classes declare their fields."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import pandas as pd
from anndata import AnnData

from .._base._fields import Place, Record
from ._commit import Key, Uns, Values
from ._reading import column

FORMAT = 3
PRIVATE = {"obs": "private obs", "var": "private var"}  # the attribute in a private field's key, until it is packed
R_INTEGERS = 2**31  # R reads integers from here on as NA
_EXACT_FLOATS = 2**53  # above this, a float cannot hold every integer


class Entry(NamedTuple):
    """All that one owner has stored, in today's format. An owner is a key, with "/" and the tool if that is no fit."""

    owner: str
    owned: set[Key]
    values: Values  # of the owned keys other than layers, and of the private fields
    unsaved: Values  # where the object still differs from `values`, because it has an older format

    @property
    def uns(self) -> Uns:
        """The owner's dictionary in `uns`, or an empty one."""
        return self.values.get(("uns", self.owner), {})


def key_of(place: Place, key: str, name: str) -> Key:
    """Return where a field goes."""
    if place.private:
        return PRIVATE[place.attribute], name
    if place.attribute == "uns":
        return "uns", key
    return place.attribute, place.stored_name(key, name)


def keys_of(kind: type[Record], key: str, *, optional: bool = True) -> set[Key]:
    """Return the keys that a record of this kind writes, with or without those of its `optional` fields."""
    places = kind.places(with_reported=True)
    return {key_of(place, key, name) for name, place in places if optional or not place.optional}


def is_private(key: Key) -> bool:
    """Tell whether this is the key of a private field, which the object itself does not have."""
    attribute, _ = key
    return attribute in PRIVATE.values()


def layer_key(key: str, output: str) -> Key:
    """Return the key of an output."""
    return "layers", f"{key}_{output}"


def codes_key(name: str) -> Key:
    """Return where a field of labels keeps its codes, since users rename labels and CSV files change their type."""
    return PRIVATE["obs"], f"{name}_code"


def values_of(record: Record, key: str) -> Values:
    """Return what to write for a record, with `None` for the fields that it lacks."""
    values: Values = {}
    for name, place in record.places(with_reported=True):
        value = getattr(record, name)
        if place.attribute == "uns":
            uns = values.setdefault(("uns", key), {"format": FORMAT})
            uns |= plain({place.stored_name(key, name): value})
        else:
            values[key_of(place, key, name)] = value
        if place.among:
            values[codes_key(name)] = None if value is None else value.codes
    return values


def fields_of(entry: Entry, kind: type[Record]) -> tuple[dict[str, Any], list[str]]:
    """Return those of a record's fields that the entry has for every cell, and the names of those that it has lost."""
    found = {}
    lost = []
    for name, place in kind.places():
        value = _field(entry, name, place)
        needed = not place.optional or place.among in entry.uns
        if value is not None:
            found[name] = value
        elif needed:
            lost.append(place.stored_name(entry.owner, name))
    return found, lost


def _field(entry: Entry, name: str, place: Place) -> Any:
    """Return a field's value, or `None` if any cell lacks it."""
    if place.among:
        return _labels(entry.values.get(codes_key(name)), entry.uns.get(place.among))
    if place.attribute == "uns":
        return plain(entry.uns.get(place.stored_name(entry.owner, name)))
    value = entry.values.get(key_of(place, entry.owner, name))
    if value is None or (place.attribute == "obs" and np.any(pd.isna(value))):
        return None
    if place.repeated:
        return None if np.min(value) < np.max(value) else float(np.max(value))
    return value


def _labels(codes: np.ndarray | None, names: np.ndarray | None) -> pd.Categorical | None:
    if codes is None or names is None:
        return None
    known = (codes >= 0) & (codes < len(names))
    return pd.Categorical.from_codes(codes.astype(np.int64), list(plain(names))) if known.all() else None


def load(adata: AnnData, keys: Iterable[Key]) -> Values:
    """Bring the values of these keys into memory, but for layers."""
    values: Values = {}
    for attribute, name in keys:
        if attribute in ("obs", "var"):
            values[attribute, name] = np.asarray(column(adata, attribute, name, name))
        elif attribute in ("obsm", "varm"):
            values[attribute, name] = np.asarray(getattr(adata, attribute)[name])
        elif attribute == "uns" and isinstance(adata.uns[name], Mapping):
            values[attribute, name] = dict(adata.uns[name])
    return values


def is_fit(uns: object) -> TypeGuard[Uns]:
    """Tell whether an entry of `uns` is a fit's."""
    return isinstance(uns, Mapping) and "format" in uns and "capture_scale" in uns


def is_intact(uns: object) -> bool:
    """Tell whether this is all of a fit's `uns`. `concat(uns_merge="same")` drops whatever the parts differ in."""
    if not is_fit(uns):
        return False
    # Two fits, or two copies of one that went separate ways, differ in at least one of these.
    telling = ("elbo", "mean_capture", "reference_depth")
    return all(name in uns for name in telling) and "outputs" in uns.get("params", {})


def plain(value: Any) -> Any:
    """Copy an entry of `uns` into a form that is in memory, and that both file formats and R can hold."""
    if isinstance(value, Mapping):
        return {name: plain(entry) for name, entry in value.items() if entry is not None}
    if isinstance(value, int) and abs(value) > _EXACT_FLOATS:  # a seed
        return str(value)
    array = portable(np.array(value))
    if array.ndim == 0:
        return array.item()
    return array.astype(object) if array.dtype.kind == "U" else array


def portable(values: np.ndarray) -> np.ndarray:
    """Turn integers into floats if R could not read them."""
    too_large = values.dtype.kind in "iu" and values.max(initial=0) >= R_INTEGERS
    return values.astype(float) if too_large else values

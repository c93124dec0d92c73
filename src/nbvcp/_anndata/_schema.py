"""The names under which records are stored. The records' own classes declare their fields."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from .._base._fields import Place, Record, private, stored
from ._commit import Key
from ._reading import column

FORMAT = 3
X_UNITS = "_X_reference_depth"  # after the key: the reference to which `X` was normalised
PRIVATE = {"obs": "private obs", "var": "private var"}  # where private fields seem to be, until they are packed
_R_INTEGERS, _EXACT_FLOATS = 2**31, 2**53  # R reads integers from the first on as NA


class Entry(NamedTuple):
    """All that one owner has stored, in today's format. An owner is a key, with "/" and the tool if that is no fit."""

    owner: str
    owned: set[Key]
    values: dict[Key, Any]  # of the owned keys other than layers, and of the private fields
    unsaved: dict[Key, Any]  # what the migration changed, for the next write to make true of the object


@dataclass(frozen=True, kw_only=True)
class Normalised(Record):
    """What `X` was made from. It outlasts later fits under its key."""

    key: str
    layer: str | None  # that holds the counts; None if it is gone
    reference: np.ndarray = stored("obs", "{key}" + X_UNITS)
    x_total: np.ndarray = private("obs")


def key_of(place: Place, key: str, name: str) -> Key:
    """Return where a field goes."""
    if place.private:
        return PRIVATE[place.attribute], name
    return ("uns", key) if place.attribute == "uns" else (place.attribute, place.stored_name(key, name))


def keys_of(kind: type[Record], key: str, *, optional: bool = True) -> set[Key]:
    """Return the public keys that a record of this kind writes."""
    places = kind.places(with_reported=True)
    return {
        key_of(place, key, name) for name, place in places if not place.private and (optional or not place.optional)
    }


def layer_key(key: str, output: str) -> Key:
    """Return the key of an output."""
    return "layers", f"{key}_{output}"


def values_of(record: Record, key: str) -> dict[Key, Any]:
    """Return what to write for a record, with `None` for the fields that it lacks."""
    values: dict[Key, Any] = {}
    for name, place in record.places(with_reported=True):
        value = getattr(record, name)
        if place.attribute == "uns":
            values.setdefault(("uns", key), {"format": FORMAT}).update(plain({place.stored_name(key, name): value}))
        else:
            values[key_of(place, key, name)] = value
        if place.among:
            values[codes_key(name)] = None if value is None else value.codes
    return values


def codes_key(name: str) -> Key:
    """Return where a field of labels keeps its codes, since users rename labels and CSV files change their type."""
    return PRIVATE["obs"], f"{name}_code"


def fields_of(entry: Entry, kind: type[Record]) -> tuple[dict[str, Any], list[str]]:
    """Return those of a record's fields that the entry has for every cell, and the names of those that it has lost."""
    key = entry.owner
    uns = plain(entry.values.get(("uns", key), {}))
    found, lost = {}, []
    for name, place in kind.places():
        if place.attribute == "uns":
            value = uns.get(place.stored_name(key, name))
        elif place.among:
            value = _labels(entry.values.get(codes_key(name)), uns.get(place.among))
        else:
            value = entry.values.get(key_of(place, key, name))
        has_gaps = place.attribute == "obs" and value is not None and np.any(pd.isna(value))
        if value is not None and not has_gaps:
            found[name] = value
        elif not place.optional or place.among in uns:
            lost.append(place.stored_name(key, name))
    return found, lost


def _labels(codes: np.ndarray | None, names: np.ndarray | None) -> pd.Categorical | None:
    if codes is None or names is None or not ((codes >= 0) & (codes < len(names))).all():
        return None
    return pd.Categorical.from_codes(codes.astype(np.int64), list(names))


def load(adata: AnnData, keys: Iterable[Key]) -> dict[Key, Any]:
    """Bring the values of these keys into memory, but for layers."""
    values: dict[Key, Any] = {}
    for attribute, name in keys:
        if attribute in ("obs", "var"):
            values[attribute, name] = np.asarray(column(adata, attribute, name, name))
        elif attribute in ("obsm", "varm"):
            values[attribute, name] = np.asarray(getattr(adata, attribute)[name])
        elif attribute == "uns" and isinstance(adata.uns[name], Mapping):
            values[attribute, name] = dict(adata.uns[name])
    return values


def is_fit(uns: object) -> bool:
    """Tell whether an entry of `uns` is a fit's."""
    return isinstance(uns, Mapping) and {"format", "capture_scale"} <= uns.keys()


def plain(value: Any) -> Any:
    """Copy an entry of `uns` into a form that is in memory, and that both file formats and R can hold."""
    if isinstance(value, Mapping):
        return {name: plain(entry) for name, entry in value.items() if entry is not None}
    if isinstance(value, int) and abs(value) > _EXACT_FLOATS:  # a seed
        return str(value)
    array = portable(np.array(value))
    if not array.ndim:
        return array.item()
    return array.astype(object) if array.dtype.kind == "U" else array


def portable(values: np.ndarray) -> np.ndarray:
    """Turn integers into floats if R could not read them."""
    too_large = values.dtype.kind in "iu" and values.max(initial=0) >= _R_INTEGERS
    return values.astype(float) if too_large else values

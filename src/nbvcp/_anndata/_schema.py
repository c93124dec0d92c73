"""The names under which records are stored. The records' own classes declare their fields."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from anndata import AnnData

from .._analysis._goodness import Goodness
from .._analysis._layers import OUTPUTS
from .._base._fields import Record
from .._models import MODELS, Plan, model_for
from .._normalise._depth import Depth
from ._commit import Key
from ._reading import column, has

FORMAT = 2
X_UNITS = "_X_reference_depth"  # after the key: the reference to which `X` was normalised


def keys_of(kind: type[Record], key: str, *, optional: bool = True) -> set[Key]:
    """Return the keys that a record of this kind writes."""
    return {
        ("uns", key) if place.attribute == "uns" else (place.attribute, place.stored_name(key, name))
        for name, place in kind.places(with_reported=True)
        if optional or not place.optional
    }


def layer_keys(key: str, outputs: Iterable[str]) -> list[Key]:
    """Return the keys of these outputs."""
    return [("layers", f"{key}_{name}") for name in outputs]


def values_of(record: Record, key: str) -> dict[Key, Any]:
    """Return what to write for a record, with `None` for the fields that it lacks."""
    values: dict[Key, Any] = {}
    for name, place in record.places(with_reported=True):
        stored_name, value = place.stored_name(key, name), getattr(record, name)
        if place.attribute == "uns":
            values.setdefault(("uns", key), {"format": FORMAT}).update(plain({stored_name: value}))
        else:
            values[place.attribute, stored_name] = value
    return values


def read_fields(adata: AnnData, kind: type[Record], key: str, uns: dict[str, Any]) -> dict[str, Any]:
    """Return those of a record's fields that the object has, without gaps in the cells' values."""
    found = {}
    for name, place in kind.places():
        attribute, stored_name = place.attribute, place.stored_name(key, name)
        if attribute == "uns" and stored_name in uns:
            found[name] = uns[stored_name]
        elif attribute in ("obsm", "varm") and has(adata, (attribute, stored_name)):
            found[name] = np.asarray(getattr(adata, attribute)[stored_name])
        elif attribute in ("obs", "var") and has(adata, (attribute, stored_name)):
            values = column(adata, attribute, stored_name, name)
            if attribute == "var" or not values.hasnans:
                found[name] = values.array if values.dtype == "category" else values.to_numpy()
    return found


def has_fit(adata: AnnData, key: str) -> bool:
    """Tell whether a fit is stored under `key`."""
    return isinstance(adata.uns.get(key), dict) and {"format", "capture_scale"} <= adata.uns[key].keys()


def unlisted_keys(adata: AnnData, key: str) -> set[Key]:
    """Recognise our keys by the company they keep, where no ledger lists them: in format 1, or under a new `obs`."""

    def marked(attribute: str, *names: str) -> bool:
        return all(has(adata, (attribute, f"{key}_{name}")) for name in names)

    depth = keys_of(Depth, key) | {("obs", key + X_UNITS)}
    if has_fit(adata, key):
        params = plain(adata.uns[key]["params"])
        of_fit = keys_of(model_for(Plan.from_params(params)), key) | set(layer_keys(key, params["outputs"]))
        return depth | of_fit | keys_of(Goodness, key)
    of_any_fit = set(layer_keys(key, OUTPUTS)).union(*(keys_of(kind, key) for kind in (*MODELS, Goodness)))
    keys = depth if marked("obs", "total", "reference_depth") else set()
    if marked("obs", "fit_id", "capture"):
        keys |= {entry for entry in of_any_fit if entry[0] in ("obs", "obsm", "layers")}
    if marked("var", "share", "seed"):
        keys |= {entry for entry in of_any_fit if entry[0] in ("var", "varm")}
    gene_id = "var", f"_{key}_gene_id"
    return keys | ({entry for entry in depth if entry[0] == "var"} if has(adata, gene_id) else set())


def plain(value: Any) -> Any:
    """Copy an entry of `uns` into a form that is in memory and can be saved."""
    if isinstance(value, dict):
        return {name: plain(entry) for name, entry in value.items() if entry is not None}
    if isinstance(value, int) and value.bit_length() >= 64:  # a seed that no file format holds as a number
        return str(value)
    array = np.array(value)
    return array if array.ndim else array.item()

"""Entries without a private array, as today's: those of formats 1 and 2, and tables that were copied without `obsm`.

The steps work on one dictionary of values, which they take from format 1 to 2, and from 2 to 3.
"""

import json
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analysis._goodness import Goodness
from .._analysis._layers import OUTPUTS
from .._base._options import Priors
from .._models import MODELS, Plan, layout_from_format_2, model_for
from .._normalise._depth import MIXED_GENES, Depth, gene_ids, gene_set
from ._commit import Key
from ._private import array_key, mark
from ._reading import all_keys, column, gene_expression, has, names
from ._schema import FORMAT, PRIVATE, X_UNITS, Entry, codes_key, is_fit, keys_of, layer_key, load, plain

Values: TypeAlias = dict[Key, Any]

_LEDGER: Key = "obs", "_nbvcp_ledger"  # format 2 listed each owner's keys and notes here, as JSON
# The columns that are private now, and their fields.
_NOW_PRIVATE = {
    ("obs", "{}_seed"): "seed",
    ("obs", "{}_fit_id"): "fit_id",
    ("obs", "{}_mass"): "mass",
    ("obs", "_{}_check"): "spot_check",
    ("var", "_{}_gene_id"): "gene_id",
    ("var", "{}_seed"): "gene_seed",
}


def migrated(adata: AnnData, owner: str) -> Entry:
    """Return the owner's entry, which is empty if it has written nothing."""
    ledgers = _ledgers(adata)
    versions = [ledger.get(owner, {}) for ledger in ledgers]
    listed = {key for version in versions for key in _listed_keys(owner, version)}
    owned = (listed or _recognised_keys(adata, owner)) & all_keys(adata)
    as_found = load(adata, owned)
    values = dict(as_found)
    uns = plain(values.get(("uns", owner), {}))

    if {("obs", f"{owner}_total"), ("obs", owner + X_UNITS)} & values.keys():
        notes = _agreed_notes(versions) if listed else _notes_from_fit(adata, owner, values, uns)
        _make_private(owner, values, notes, adata.n_obs)
        if is_fit(uns) and uns["format"] == 1:
            _fit_from_format_1(owner, values, uns)
        if is_fit(uns) and uns["format"] < FORMAT:
            _fit_from_format_2(adata, owner, values, uns)

    changed = {key for key in as_found.keys() | values.keys() if values.get(key) is not as_found.get(key)}
    unsaved = {key: values.get(key) for key in changed}
    others = {other for ledger in ledgers for other in ledger} - {owner}
    if ledgers and all(has(adata, array_key(other, "obs")) for other in others):  # nobody else needs the column
        owned.add(_LEDGER)
        unsaved[_LEDGER] = None
    return Entry(owner, owned, values, unsaved)


def _ledgers(adata: AnnData) -> list[dict[str, Any]]:
    """Return format 2's ledger; after `concat`, one for each part."""
    texts = column(adata, *_LEDGER, "ledger").unique() if has(adata, _LEDGER) else []
    return [json.loads(text) if isinstance(text, str) else {} for text in texts]


def _listed_keys(owner: str, version: dict[str, Any]) -> list[Key]:
    prefix = owner.split("/")[0]
    packed = version.get("keys", {})
    return [(place, name.replace("*", prefix)) for place, text in packed.items() for name in text.split()]


def _agreed_notes(versions: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: note for name, note in versions[0].items() if all(other.get(name) == note for other in versions)}


def _recognised_keys(adata: AnnData, key: str) -> set[Key]:
    """Know our keys by the company that they keep, where nothing lists them."""

    def all_there(attribute: str, *suffixes: str) -> bool:
        return all(has(adata, (attribute, f"{key}_{suffix}")) for suffix in suffixes)

    of_depth = keys_of(Depth, key) | {("obs", key + X_UNITS), ("var", f"_{key}_gene_id")}
    of_any_fit = keys_of(Goodness, key) | {(place, name.format(key)) for place, name in _NOW_PRIVATE}
    if is_fit(adata.uns.get(key)):
        params = plain(adata.uns[key]["params"])
        layers = {layer_key(key, output) for output in params["outputs"]}
        return of_depth | of_any_fit | layers | keys_of(model_for(Plan.from_params(_valid(params))), key)

    of_any_fit |= {layer_key(key, output) for output in OUTPUTS}
    of_any_fit |= {entry for model in MODELS for entry in keys_of(model, key)}
    if not all_there("obs", "fit_id"):  # since that column has gone, nothing shows that this one is not the user's
        of_any_fit.remove(("obs", f"{key}_group"))
    keys = of_depth if all_there("obs", "total", "reference_depth") else {("var", f"_{key}_gene_id")}
    if all_there("obs", "relative_capture", "capture_sd"):
        keys |= {entry for entry in of_any_fit if entry[0] in ("obs", "obsm", "layers")}
    if all_there("var", "share", "r_sd"):
        keys |= {entry for entry in of_any_fit if entry[0] in ("var", "varm")}
    return keys


def _notes_from_fit(adata: AnnData, key: str, values: Values, uns: dict[str, Any]) -> dict[str, Any]:
    """Tell what was summed, where no ledger does. The genes' shares of the molecules show whether any were dropped."""
    layer = "counts" if ("obs", key + X_UNITS) in values else None
    mask = gene_expression(adata)
    complete = True
    if is_fit(uns) and (share := values.get(("var", f"{key}_share"))) is not None:
        layer = uns["params"].get("layer")
        mask = ~np.isnan(share)
        complete = np.nansum(share) > 1 - 1e-13  # but for rounding
    values[PRIVATE["var"], "gene_id"] = gene_id = gene_ids(names(adata, "var"), mask)
    return {"layer": layer, "gene_set": gene_set(gene_id) if complete else 0}


def _make_private(key: str, values: Values, notes: dict[str, Any], n_cells: int) -> None:
    """Move columns and notes to private fields. Where R has turned an integer into NA, it is unknown."""
    for (axis, template), name in _NOW_PRIVATE.items():
        if (old := values.pop((axis, template.format(key)), None)) is not None:
            numbers = pd.Series(old).to_numpy(dtype=float, na_value=np.nan)
            values[PRIVATE[axis], name] = np.where(numbers < 0, np.nan, numbers)  # R's NA is the lowest integer
    private = {
        "spot_check": np.nan_to_num(values.get((PRIVATE["obs"], "spot_check"), 0)),
        "gene_set": notes.get("gene_set", MIXED_GENES),
        "estimated": bool(notes.get("estimated")),
        "source": mark(("layers", notes.get("layer"))),
    }
    if ("obs", key + X_UNITS) in values:
        private["x_total"] = values.get(("obs", f"{key}_total"), 0)
        private["x_source"] = mark(("layers", notes.get("x_from") or "counts"))
    values |= {(PRIVATE["obs"], name): np.full(n_cells, value, dtype=float) for name, value in private.items()}


def _fit_from_format_1(key: str, values: Values, uns: dict[str, Any]) -> None:
    """Add the fields that format 2 brought, so that every output keeps its values."""
    needed = ("obs", "total"), ("obs", "relative_capture"), ("var", "r"), ("var", "r_sd")
    if any((place, f"{key}_{name}") not in values for place, name in needed):
        return
    totals, capture, r, r_sd = (values[place, f"{key}_{name}"] for place, name in needed)
    # The mean relative capture is exactly 1 only over all the cells that were fitted.
    real = totals >= uns["depth_floor"]
    uns["n_cells"] = len(totals) if np.isclose(capture @ real, real.sum(), rtol=1e-12) else 0
    values["var", f"{key}_dispersion_sd"] = r_sd / r**2
    if ("varm", f"{key}_covariance") in values:
        for name in ("p", "p_sd"):  # a shared p was in `uns` alone
            values.setdefault(("var", f"{key}_{name}"), np.where(np.isnan(r), np.nan, uns[name]))
        return

    odds = uns["mean_capture"] * uns["p"] / (1 - uns["p"])
    r_total = uns["r_total"]
    if "groups" in uns:
        codes = _group_codes(key, values, uns)
        if codes is None or not {("varm", f"{key}_r"), ("varm", f"{key}_r_sd")} <= values.keys():
            return
        # Its dispersions and means were those that `r` implies, so `denoised` stays as it was.
        group_r = values["varm", f"{key}_r"]
        uns["group_capture"] = np.where(uns["group_capture"] > 0, uns["group_capture"], 1)
        values["varm", f"{key}_mean"] = group_r * uns["group_capture"] * odds
        values["varm", f"{key}_dispersion"] = 1 / group_r
        values["varm", f"{key}_dispersion_sd"] = values["varm", f"{key}_r_sd"] / group_r**2
        r_total = np.atleast_1d(r_total)[codes]
    theta = capture * odds
    values[PRIVATE["obs"], "mass"] = (r_total + totals) * theta / (1 + theta)


def _fit_from_format_2(adata: AnnData, key: str, values: Values, uns: dict[str, Any]) -> None:
    """Bring a fit's fields to format 3."""
    uns |= {"format": FORMAT, "params": _valid(uns["params"])}
    values["uns", key] = uns
    if (fit_id := (PRIVATE["obs"], "fit_id")) in values and "fit_id" in uns:
        uns["fit_id"] %= 2**31
        values[fit_id] %= 2**31
    if "groups" in uns:
        values[codes_key("group")] = _group_codes(key, values, uns)
    if uns["params"].get("n_factors"):
        if "batches" in uns:
            values[codes_key("batch")] = _batch_codes(adata, key, values, uns)
        _factors_from_format_2(key, values, uns)


def _factors_from_format_2(key: str, values: Values, uns: dict[str, Any]) -> None:
    """Convert what places new cells. Public fields that no model reads now stay until the next fit."""
    loadings_sd = values.get(("varm", f"{key}_loadings_sd"))
    loadings = values.get(("varm", f"{key}_loadings"))
    intercept = values.get(("var", f"{key}_intercept"))
    if loadings_sd is None or loadings is None or intercept is None or "embedding" not in uns:
        return
    values["var", f"{key}_in_embedding"] = chosen = loadings_sd[:, 0] > 0
    bias = values.get(("varm", f"{key}_batch_bias"), np.zeros((len(chosen), 1)))
    if bias.shape[1] < len(uns.get("batches", ())):  # the fit cannot be read without them
        return
    uns |= layout_from_format_2(uns["embedding"], intercept[chosen], loadings[chosen], bias[chosen])


def _batch_codes(adata: AnnData, key: str, values: Values, uns: dict[str, Any]) -> np.ndarray | None:
    """Go by the batches' names or, if they were renamed, by the order of the categories."""
    name = f"{key}_batch"
    codes = _codes(values.get(("obs", name)), uns["batches"])
    if codes is not None or ("obs", name) not in values:
        return codes
    labels = pd.Categorical(column(adata, "obs", name, name))
    return labels.codes if len(labels.categories) == len(uns["batches"]) else None


def _valid(params: dict[str, Any]) -> dict[str, Any]:
    """Drop the arguments that used to be accepted and ignored."""
    if params.get("n_factors"):
        return params | {"shared_p": True}
    if not params.get("zero_inflated"):
        return params | {"priors": params["priors"] | {"gate": np.array(Priors().gate)}}
    return params


def _group_codes(key: str, values: Values, uns: dict[str, Any]) -> np.ndarray | None:
    name = f"{key}_component" if uns["params"].get("n_components") else f"{key}_group"
    return _codes(values.get(("obs", name)), uns["groups"])


def _codes(labels: np.ndarray | None, known: np.ndarray) -> np.ndarray | None:
    """Return each cell's position among the known names, also where a CSV file has turned those into numbers."""
    if labels is None:
        return None
    codes, distinct = pd.factorize(labels)
    by_number = dict(zip(pd.to_numeric(known, errors="coerce"), range(len(known)), strict=True))
    by_text = {str(name): position for position, name in enumerate(known)}
    positions = np.array([by_text.get(str(label), by_number.get(label, -1)) for label in distinct] + [-1])[codes]
    return None if (positions < 0).any() else positions

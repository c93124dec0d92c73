"""Entries without a private array, as today's: those of formats 1 and 2, and tables that were copied without `obsm`.

The steps change one dictionary of `values`, and the fit's `uns`, from format 1 to 2, and from 2 to 3.
"""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._models import layout_from_format_2
from .._normalise._depth import MIXED_GENES, gene_ids, gene_set
from ._commit import Uns, Values
from ._depth_records import X_UNITS, Summed, layer_mark
from ._fits import FIT_IDS
from ._reading import all_keys, column, gene_expression, names
from ._schema import FORMAT, PRIVATE, R_INTEGERS, Entry, codes_key, is_intact, load, plain, values_of
from ._unlisted import LEDGER, NOW_PRIVATE, read_ledger, recognised_keys, valid_params


def migrated(adata: AnnData, owner: str) -> Entry:
    """Rule 5. Return the owner's entry in today's format. It is empty if the owner has written nothing."""
    ledger = read_ledger(adata, owner)
    owned = (ledger.keys or recognised_keys(adata, owner)) & all_keys(adata)
    as_found = load(adata, owned)
    values = dict(as_found)
    uns = plain(values.get(("uns", owner), {}))

    has_depth = ("obs", f"{owner}_total") in values or ("obs", owner + X_UNITS) in values
    if has_depth:
        notes = ledger.notes if ledger.keys else _infer_what_was_summed(adata, owner, values, uns)
        _make_private(owner, values, notes, adata.n_obs)
        if is_intact(uns) and uns["format"] == 1:
            _fit_from_format_1(owner, values, uns)
        if is_intact(uns) and uns["format"] < FORMAT:
            _fit_from_format_2(adata, owner, values, uns)

    all_seen = as_found.keys() | values.keys()
    unsaved = {key: values.get(key) for key in all_seen if values.get(key) is not as_found.get(key)}
    if ledger.can_go:
        owned.add(LEDGER)
        unsaved[LEDGER] = None
    return Entry(owner, owned, values, unsaved)


def _infer_what_was_summed(adata: AnnData, key: str, values: Values, uns: Uns) -> dict[str, Any]:
    """Add the genes' IDs, and return a ledger's notes. The genes' shares of the molecules show if any were dropped."""
    layer = "counts" if ("obs", key + X_UNITS) in values else None
    mask = gene_expression(adata)
    has_all_genes = True
    share = values.get(("var", f"{key}_share"))
    if is_intact(uns) and share is not None:
        layer = uns["params"].get("layer")
        mask = ~np.isnan(share)
        has_all_genes = float(np.nansum(share)) > 1 - 1e-13  # but for rounding
    gene_id = gene_ids(names(adata, "var"), mask)
    values[PRIVATE["var"], "gene_id"] = gene_id
    return {"layer": layer, "gene_set": gene_set(gene_id) if has_all_genes else 0}


def _make_private(key: str, values: Values, notes: dict[str, Any], n_cells: int) -> None:
    """Move columns and notes to private fields. Where R has turned an integer into NA, it is unknown."""
    for (axis, template), name in NOW_PRIVATE.items():
        old = values.pop((axis, template.format(key)), None)
        if old is not None:
            numbers = pd.Series(old).to_numpy(dtype=float, na_value=np.nan)
            values[PRIVATE[axis], name] = np.where(numbers < 0, np.nan, numbers)  # R's NA is the lowest integer

    cells = PRIVATE["obs"]
    values[cells, "spot_check"] = np.nan_to_num(values.get((cells, "spot_check"), np.zeros(n_cells)))
    summed = Summed(
        source=layer_mark(notes.get("layer")),
        gene_set=notes.get("gene_set", MIXED_GENES),
        estimated=bool(notes.get("estimated")),
    )
    values |= values_of(summed, key)
    if ("obs", key + X_UNITS) in values:
        values[cells, "x_total"] = values.get(("obs", f"{key}_total"), np.zeros(n_cells)).astype(float)
        values[cells, "x_source"] = layer_mark(notes.get("x_from") or "counts")


def _fit_from_format_1(key: str, values: Values, uns: Uns) -> None:
    """Add the fields that format 2 brought, so that every output keeps its values."""
    totals = values.get(("obs", f"{key}_total"))
    capture = values.get(("obs", f"{key}_relative_capture"))
    r = values.get(("var", f"{key}_r"))
    r_sd = values.get(("var", f"{key}_r_sd"))
    if totals is None or capture is None or r is None or r_sd is None:
        return
    # The mean relative capture is exactly 1 only over all the cells that were fitted.
    above_floor = totals >= uns["depth_floor"]
    has_all_cells = np.isclose(capture[above_floor].sum(), np.count_nonzero(above_floor), rtol=1e-12)
    uns["n_cells"] = len(totals) if has_all_cells else 0
    values["var", f"{key}_dispersion_sd"] = r_sd / r**2
    if ("varm", f"{key}_covariance") in values:
        for name in ("p", "p_sd"):  # a shared p was in `uns` alone
            values.setdefault(("var", f"{key}_{name}"), np.where(np.isnan(r), np.nan, uns[name]))
        return

    odds = uns["mean_capture"] * uns["p"] / (1 - uns["p"])
    r_total = uns["r_total"]
    if "groups" in uns:
        codes = _group_codes(key, values, uns)
        group_r = values.get(("varm", f"{key}_r"))
        group_r_sd = values.get(("varm", f"{key}_r_sd"))
        if codes is None or group_r is None or group_r_sd is None:
            return
        # Its dispersions and means were those that `r` implies, so `denoised` stays as it was.
        uns["group_capture"] = np.where(uns["group_capture"] > 0, uns["group_capture"], 1)
        values["varm", f"{key}_mean"] = group_r * uns["group_capture"] * odds
        values["varm", f"{key}_dispersion"] = 1 / group_r
        values["varm", f"{key}_dispersion_sd"] = group_r_sd / group_r**2
        r_total = np.atleast_1d(r_total)[codes]
    theta = capture * odds
    values[PRIVATE["obs"], "mass"] = (r_total + totals) * theta / (1 + theta)


def _fit_from_format_2(adata: AnnData, key: str, values: Values, uns: Uns) -> None:
    """Bring a fit's fields to format 3."""
    uns["format"] = FORMAT
    uns["params"] = valid_params(uns["params"])
    values["uns", key] = uns
    if FIT_IDS in values and "fit_id" in uns:
        uns["fit_id"] %= R_INTEGERS
        values[FIT_IDS] %= R_INTEGERS
    if "groups" in uns:
        values[codes_key("group")] = _group_codes(key, values, uns)
    if uns["params"].get("n_factors"):
        if "batches" in uns:
            values[codes_key("batch")] = _batch_codes(adata, key, values, uns)
        _factors_from_format_2(key, values, uns)


def _factors_from_format_2(key: str, values: Values, uns: Uns) -> None:
    """Convert what places new cells. Public fields that no model reads now stay until the next fit."""
    loadings_sd = values.get(("varm", f"{key}_loadings_sd"))
    loadings = values.get(("varm", f"{key}_loadings"))
    intercept = values.get(("var", f"{key}_intercept"))
    if loadings_sd is None or loadings is None or intercept is None or "embedding" not in uns:
        return
    chosen = loadings_sd[:, 0] > 0
    values["var", f"{key}_in_embedding"] = chosen
    bias = values.get(("varm", f"{key}_batch_bias"), np.zeros((len(chosen), 1)))
    if bias.shape[1] < len(uns.get("batches", ())):  # the fit cannot be read without them
        return
    uns |= layout_from_format_2(uns["embedding"], intercept[chosen], loadings[chosen], bias[chosen])


def _batch_codes(adata: AnnData, key: str, values: Values, uns: Uns) -> np.ndarray | None:
    """Go by the batches' names or, if they were renamed, by the order of the categories."""
    name = f"{key}_batch"
    if ("obs", name) not in values:
        return None
    codes = _codes(values["obs", name], uns["batches"])
    if codes is not None:
        return codes
    labels = pd.Categorical(column(adata, "obs", name, name))
    return labels.codes if len(labels.categories) == len(uns["batches"]) else None


def _group_codes(key: str, values: Values, uns: Uns) -> np.ndarray | None:
    name = f"{key}_component" if uns["params"].get("n_components") else f"{key}_group"
    labels = values.get(("obs", name))
    return None if labels is None else _codes(labels, uns["groups"])


def _codes(labels: np.ndarray, known: np.ndarray) -> np.ndarray | None:
    """Return each cell's position among the known names, also where a CSV file has turned those into numbers."""
    by_text = {str(name): position for position, name in enumerate(known)}
    by_number = {number: position for position, number in enumerate(pd.to_numeric(known, errors="coerce"))}
    codes, distinct = pd.factorize(labels)
    positions = [by_text.get(str(label), by_number.get(label)) for label in distinct]
    if None in positions or (codes < 0).any():
        return None
    return np.array(positions, dtype=np.int64)[codes]

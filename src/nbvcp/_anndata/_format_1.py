"""What records of format 1 lack, derived from what they have."""

from typing import Any

import numpy as np
from anndata import AnnData

from .._normalise._depth import gene_ids, gene_set
from ._reading import column, gene_expression, has, names
from ._schema import X_UNITS, has_fit, plain


def depth_notes(adata: AnnData, key: str) -> tuple[dict[str, Any], np.ndarray]:
    """Return the ledger's notes on a depth record, and its genes' IDs."""
    normalised, mask, complete = has(adata, ("obs", key + X_UNITS)), gene_expression(adata), True
    layer = "counts" if normalised else None
    if has_fit(adata, key) and has(adata, ("var", f"{key}_share")):
        share = column(adata, "var", f"{key}_share", key).to_numpy()
        mask, complete = ~np.isnan(share), np.nansum(share) > 1 - 1e-13
        layer = plain(adata.uns[key]["params"]).get("layer")
    gene_id = gene_ids(names(adata, "var"), mask)
    return {"layer": layer, "gene_set": gene_set(gene_id) if complete else 0, "made_x": normalised}, gene_id


def fit_fields(adata: AnnData, key: str, fields: dict[str, Any], totals: np.ndarray) -> dict[str, Any]:
    """Return the fields that a fit lacks, or must have corrected."""
    uns, capture = plain(adata.uns[key]), fields["relative_capture"]
    # The mean relative capture is exactly 1 only over all the cells that were fitted.
    real = totals >= uns["depth_floor"]
    whole = bool(np.isclose(capture @ real, real.sum(), rtol=1e-12))
    added: dict[str, Any] = {"n_cells": len(totals) * whole, "dispersion_sd": fields["r_sd"] / fields["r"] ** 2}
    if "covariance" in fields:  # a shared p was in `uns` alone
        return added | {name: uns[name] + 0 * fields["r"] for name in {"p", "p_sd"} - set(fields)}
    theta, r_total = capture * uns["mean_capture"] * uns["p"] / (1 - uns["p"]), uns["r_total"]
    if "group" in fields:
        # Its dispersions and means were those that `r` implies, so `denoised` stays as it was.
        r, group_capture = fields["group_r"], np.where(uns["group_capture"] > 0, uns["group_capture"], 1)
        mean = r * group_capture * uns["mean_capture"] * uns["p"] / (1 - uns["p"])
        added |= {"group_dispersion": 1 / r, "group_dispersion_sd": fields["group_r_sd"] / r**2}
        added |= {"group_capture": group_capture, "group_mean": mean}
        r_total = np.asarray(fields["group"].astype(object)).astype(str)[:, None] == uns["groups"].astype(str)
        r_total = r_total @ np.atleast_1d(uns["r_total"])
    return added | {"mass": (r_total + totals) * theta / (1 + theta)}

"""The last step of a fit or a projection."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

import numpy as np
from anndata import AnnData

from .._analysis._layers import build_layer
from .._anndata._commit import Key, writable
from .._anndata._ledger import write_entry
from .._anndata._replacing import new_x, wrote_x
from .._anndata._schema import values_of
from .._anndata._store import Stored, fit_values, layer_values
from .._base import _messages as messages
from .._base._fields import Record
from .._counts import Counts
from .._models import Fit, Plan
from .._normalise._depth import Depth
from .._normalise._layers import sparse_output
from .._normalise._reference import review_reference


def finish(
    stored: Stored,
    fit: Fit,
    counts: Counts,
    depth: Depth,
    *,
    copy: bool,
    start: datetime,
    records: Iterable[Record] = (),
    renew_x: bool = False,
) -> AnnData | None:
    """Build the layers, then write everything at once. Further `records` belong to the fit, and go when it does."""
    adata, key = stored.adata, stored.key
    if capped := _n_capped(fit):
        messages.warn(
            f"At a mean capture of {fit.mean_capture:.3g}, {capped:,} of {adata.n_obs:,} cells would have a capture "
            "above 1, and are capped at 1. Of the layers, this affects only `denoised`."
        )
    units = review_reference(depth.total, depth.reference[0])
    layers = {name: build_layer(name, counts, depth, fit) for name in fit.params["outputs"]}
    values = fit_values(stored, fit, depth, _inputs(fit)) | layer_values(key, layers)
    for record in records:
        values |= values_of(record, key)
    of_x, others = _renewed_x(stored, counts, depth) if renew_x else ({}, {})
    if (embedding := ("obsm", f"X_{key}")) in stored.entry.owned and embedding not in values:
        messages.info(f"    obsm[{embedding[1]!r}] stays, from an earlier fit")

    target = writable(adata, copy=copy)
    added = write_entry(target, stored.entry, values | of_x, others)
    scale = f"mean capture {fit.mean_capture:.3g} ({fit.capture_scale})"
    messages.finished(start, f"{units}, {scale}; added{added}")
    return target if copy else None


def _n_capped(fit: Fit) -> int:
    if fit.spike_capture is not None:
        return int(np.count_nonzero(fit.spike_capture == 1))
    return int(np.count_nonzero(fit.relative_capture * fit.mean_capture > 1))


def _inputs(fit: Fit) -> list[Key]:
    """Return the columns that the fit has read, any of which an earlier one may have written."""
    of_cells = [("obs", name) for name in Plan.from_params(fit.params).label_columns]
    of_genes = (fit.params.get(argument) for argument in ("mask_var", "mask_embedding", "spike_ins"))
    return of_cells + [("var", name) for name in of_genes if name]


def _renewed_x(stored: Stored, counts: Counts, depth: Depth) -> tuple[dict[Key, Any], dict[Key, Any]]:
    """Return what `new_x` does, if `X` is our log counts at other depths."""
    x = stored.x
    if x is None or depth.layer is None:
        return {}, {}
    if np.array_equal(x.reference, depth.reference) and np.array_equal(x.x_total, depth.total):
        return {}, {}
    if x.layer != depth.layer or stored.adata.isbacked or not wrote_x(stored):
        messages.warn(
            "`X` stays as it is, because it is on disk or no longer the log of these counts, and so is not in the "
            f"reference's units. `nv.pp.normalize(query, layer={depth.layer!r}, key_added={stored.key!r})` gives those."
        )
        return {}, {}
    messages.info("    bringing X to the reference's units")
    return new_x(stored, sparse_output("log1p", counts, depth), depth)

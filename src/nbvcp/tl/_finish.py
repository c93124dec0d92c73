"""The last step of a fit or a projection."""

from collections.abc import Iterable
from datetime import datetime

import numpy as np
from anndata import AnnData

from .._analysis._layers import build_layer
from .._anndata._commit import writable
from .._anndata._depth_records import x_values
from .._anndata._fits import embedding_key, fit_values
from .._anndata._ledger import write_entry
from .._anndata._replacing import x_changes
from .._anndata._schema import layer_key, values_of
from .._anndata._store import Stored
from .._base import _messages as messages
from .._base._fields import Record
from .._counts import Counts
from .._models import Fit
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
    key = stored.key
    _warn_if_capped(fit)
    units = review_reference(depth.total, depth.reference[0])

    values = fit_values(stored.entry, fit, depth)
    for output in fit.params["outputs"]:
        values[layer_key(key, output)] = build_layer(output, counts, depth, fit)
    for record in records:
        values |= values_of(record, key)
    others = {}
    if renew_x:
        messages.info("    bringing X to the reference's units")
        values |= x_values(depth, key)
        others = x_changes(stored, sparse_output("log1p", counts, depth))
    embedding = embedding_key(key)
    if embedding in stored.entry.owned and embedding not in values:
        messages.info(f"    obsm['X_{key}'] stays, from an earlier fit")

    target = writable(stored.adata, copy=copy)
    added = write_entry(target, stored.entry, values, others)
    scale = f"mean capture {fit.mean_capture:.3g} ({fit.capture_scale})"
    messages.finished(start, f"{units}, {scale}; added{added}")
    return target if copy else None


def _warn_if_capped(fit: Fit) -> None:
    capped = fit.relative_capture * fit.mean_capture > 1
    if fit.spike_capture is not None:
        capped = fit.spike_capture == 1
    if capped.any():
        messages.warn(
            f"At a mean capture of {fit.mean_capture:.3g}, {np.count_nonzero(capped):,} of {len(capped):,} cells would "
            "have a capture above 1, and are capped at 1. Of the layers, this affects only `denoised`."
        )

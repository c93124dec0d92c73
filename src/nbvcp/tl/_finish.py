"""The last step of a fit or a projection."""

from collections.abc import Iterable
from datetime import datetime

import numpy as np
from anndata import AnnData

from .._analysis._layers import build_layer
from .._anndata._commit import Key, writable
from .._anndata._depths import Measured
from .._anndata._store import write_fit
from .._base import _messages as messages
from .._models import Fit
from .._normalise._reference import review_reference


def finish(
    adata: AnnData, key: str, fit: Fit, measured: Measured, *, copy: bool, start: datetime, inputs: Iterable[Key]
) -> AnnData | None:
    """Build the layers, then write everything at once."""
    statistics, depth, made_x = measured
    if capped := np.count_nonzero(fit.relative_capture * fit.mean_capture > 1):
        messages.warn(
            f"At a mean capture of {fit.mean_capture:.3g}, {capped:,} of {adata.n_obs:,} cells would have a capture "
            "above 1, and are capped at 1. Of the layers, this affects only `denoised`."
        )
    units = review_reference(depth.total, depth.reference[0])
    layers = {name: build_layer(name, statistics.counts, depth, fit) for name in fit.params["outputs"]}
    target = writable(adata, copy=copy)
    added = write_fit(target, key, fit, depth, layers, made_x=made_x, inputs=inputs)
    scale = f"mean capture {fit.mean_capture:.3g} ({fit.capture_scale})"
    messages.finished(start, f"{units}, {scale}; added{added}")
    return target if copy else None

"""The last step of a fit or a projection."""

from datetime import datetime

import numpy as np
from anndata import AnnData

from .. import _messages as messages
from .._counts import Counts
from .._fit import Fit
from .._layers import build_layer
from .._store import write_fit


def finish(
    adata: AnnData, counts: Counts, fit: Fit, outputs: list[str], *, key_added: str, copy: bool, start: datetime
) -> AnnData | None:
    """Build the layers, then write everything at once."""
    if capped := np.count_nonzero(fit.cells.relative_capture * fit.mean_capture > 1):
        messages.warn(
            f"At a mean capture of {fit.mean_capture:.3g}, {capped:,} of {adata.n_obs:,} cells would have a capture "
            "above 1, and are capped at 1. Of the layers, this affects only `denoised`."
        )
    layers = {name: build_layer(name, counts, fit) for name in outputs}
    target = adata.copy() if copy else adata
    added = write_fit(target, key_added, fit, layers)
    scale = f"mean capture {fit.mean_capture:.3g} ({fit.capture_scale})"
    messages.finished(start, f"log counts at {fit.reference_depth:,.0f} UMIs, {scale}; added{added}")
    return target if copy else None

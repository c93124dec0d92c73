"""Replacing `X` by log counts, without losing anything that we did not write."""

from itertools import count
from typing import Any

import numpy as np

from .._counts import NotCountsError, fingerprint
from .._normalise._depth import Depth
from .._normalise._layers import log1p_fingerprint
from ._commit import Key, X
from ._locating import holds_counts, x_depth
from ._reading import layer_names
from ._schema import X_UNITS, Normalised
from ._store import Stored, x_values

_KEPT = "previous_X"


def wrote_x(stored: Stored) -> bool:
    """Tell whether `X` is still, in every value, what we made of the counts."""
    adata, x = stored.adata, stored.x
    if x is None or x.layer is None or adata.X is None or adata.X.dtype.kind != "f":
        return False
    try:
        return np.array_equal(fingerprint(adata.X), log1p_fingerprint(adata.layers[x.layer], x_depth(x)))
    except NotCountsError:
        return False


def home_for_x(stored: Stored, layer: str | None, fractional: np.ndarray) -> str | None:
    """Return the layer that has the values in `X`, or a free one for them, or `None` if they are ours to discard."""
    adata = stored.adata
    if adata.X is None or (layer is not None and wrote_x(stored)):
        return None
    copies = [name for name in layer_names(adata) if layer is not None or name == "counts"]
    copies = [name for name in copies if ("layers", name) not in stored.entry.owned]  # ours may be renewed
    of_x = fingerprint(adata.X) if copies else np.empty(0)
    for name in sorted(copies, key=lambda name: name != layer):
        if np.array_equal(of_x, fingerprint(adata.layers[name])):
            return name
    if "counts" not in adata.layers and (layer is None or holds_counts(adata.X, fractional)):
        return "counts"
    if layer is None:
        raise ValueError(
            '`layers["counts"]` differs from `X`, and either could be the counts. Pass `layer="counts"` to use that '
            "layer. To use `X`, rename the layer, so that the counts in `X` can take its place."
        )
    candidates = (f"{_KEPT}_{number}" if number > 1 else _KEPT for number in count(1))
    return next(name for name in candidates if name not in adata.layers)


def new_x(stored: Stored, log_counts: Any, depth: Depth) -> tuple[dict[Key, Any], dict[Key, Any]]:
    """Return what to write under our key, and what outside it, for `X` to hold the log counts at these depths."""
    x = Normalised(key=stored.key, layer=depth.layer, reference=depth.reference, x_total=depth.total)
    of_other_keys = stored.x_units - {("obs", stored.key + X_UNITS)}
    return x_values(x), dict.fromkeys(of_other_keys) | {X: log_counts, ("uns", "log1p"): {"base": None}}

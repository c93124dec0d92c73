"""Replacing `X` by log counts, without losing anything that we did not write."""

import numpy as np

from .._base._types import Matrix
from .._counts import NotCountsError, fingerprint
from .._normalise._layers import log1p_fingerprint
from ._commit import Values, X
from ._depth_records import X_UNITS
from ._matrices import holds_counts
from ._reading import layer_names
from ._store import Stored


def layer_to_keep_x(stored: Stored, layer: str | None, fractional: np.ndarray) -> str | None:
    """Rule 10. Return the layer that has the values of `X`, or a free one for them, or `None` if they may go.

    `layer` holds the counts, and `fractional` marks the features that need not be counts.
    """
    adata = stored.adata
    if layer is None:
        if "counts" in adata.layers and _copy_of_x(stored, ["counts"]) is None:
            raise ValueError(
                '`layers["counts"]` differs from `X`, and either could be the counts. Pass `layer="counts"` to use '
                "that layer. To use `X`, rename the layer, so that the counts in `X` can take its place."
            )
        return "counts"
    if adata.X is None or wrote_x(stored):
        return None

    # Our own layers may be renewed, so a copy in one of them is not safe.
    others = [name for name in layer_names(adata) if name != layer and ("layers", name) not in stored.entry.owned]
    copy = _copy_of_x(stored, [layer, *others])
    if copy is not None:
        return copy
    if "counts" not in adata.layers and holds_counts(adata.X, fractional):
        return "counts"
    return _free_name("previous_X", layer_names(adata))


def wrote_x(stored: Stored) -> bool:
    """Tell whether `X` is still, in every value, what we made of the counts."""
    x = stored.x
    matrix: Matrix | None = stored.adata.X
    if x is None or x.layer is None or matrix is None or matrix.dtype.kind != "f":
        return False
    try:
        return np.array_equal(fingerprint(matrix), log1p_fingerprint(stored.adata.layers[x.layer], x))
    except NotCountsError:
        return False


def x_changes(stored: Stored, log_counts: Matrix) -> Values:
    """Return what changes outside our key: `X`, Scanpy's mark of logs, and what other keys say of the units of `X`."""
    outdated = stored.x_units - {("obs", stored.key + X_UNITS)}
    return dict.fromkeys(outdated) | {X: log_counts, ("uns", "log1p"): {"base": None}}


def _copy_of_x(stored: Stored, layers: list[str]) -> str | None:
    """Return the first of these layers that has the same values as `X`."""
    of_x = fingerprint(stored.adata.X)
    for name in layers:
        if np.array_equal(of_x, fingerprint(stored.adata.layers[name])):
            return name
    return None


def _free_name(stem: str, taken: list[str]) -> str:
    name = stem
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    return name

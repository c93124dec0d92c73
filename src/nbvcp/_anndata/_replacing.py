"""Replacing `X` without losing the counts in it."""

import numpy as np
from anndata import AnnData

from .._counts import NotCountsError, Summary, open_counts
from ._locating import holds_counts
from ._reading import layer_names


def home_for_x(adata: AnnData, layer: str | None, fractional: np.ndarray) -> str | None:
    """Return the layer that has the counts in `X`, or "counts" if they must move there, or `None` if `X` has none."""
    if layer is not None and not holds_counts(adata.X, fractional):
        return None
    copies = [name for name in layer_names(adata) if layer is not None or name == "counts"]
    of_x = _fingerprint(adata.X, fractional) if copies else np.empty(0)
    for name in sorted(copies, key=lambda name: name != layer):
        if np.array_equal(of_x, _fingerprint(adata.layers[name], fractional)):
            return name
    if "counts" in adata.layers:
        raise ValueError(
            '`layers["counts"]` differs from `X`, and one of the two would be lost. Rename that layer, so that '
            "the counts in `X` can take its place."
        )
    return "counts"


def _fingerprint(matrix: object, fractional: np.ndarray) -> np.ndarray:
    """Project each row on a random direction, which works for any container and is exact in integers."""
    direction = np.random.default_rng(0).integers(2**62, size=len(fractional))
    try:
        return open_counts(matrix, fractional).reduce(lambda block: Summary({"x": block @ direction}, {})).cells["x"]
    except NotCountsError:
        return np.empty(0)

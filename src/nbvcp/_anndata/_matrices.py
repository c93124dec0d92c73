"""The object's matrices, and whether they hold counts. A layer of `None` is `X`."""

import numpy as np
from anndata import AnnData

from .._base._types import Matrix
from .._counts import NotCountsError, Summary, open_counts, values_in
from ._reading import layer_names

PROBED_ROWS = 200  # nearly always show what a matrix holds; if they do not, a whole pass is spent on it


def matrix_of(adata: AnnData, layer: str | None) -> Matrix:
    """Return `X` or a layer."""
    if layer is not None and layer not in adata.layers:
        raise KeyError(f"There is no layer {layer!r}; the layers are {layer_names(adata)}.")
    matrix = adata.X if layer is None else adata.layers[layer]
    if matrix is None:
        raise ValueError(f"`adata.X` is empty. {where_counts_are(adata, layer)}")
    if 0 in adata.shape:
        raise ValueError(f"There are no molecules: the matrix has {adata.n_obs} cells and {adata.n_vars} genes.")
    return matrix


def holds_counts(matrix: Matrix | None, fractional: np.ndarray | bool = False) -> bool:
    """Tell whether every value is a count, outside the columns that may be `fractional`."""
    if not starts_as_counts(matrix, fractional):
        return False
    try:
        open_counts(matrix, fractional).reduce(lambda _: Summary({}, {}))
    except NotCountsError:
        return False
    return True


def starts_as_counts(matrix: Matrix | None, fractional: np.ndarray | bool) -> bool:
    """Tell whether the first rows hold counts, which spares most other matrices a whole pass."""
    if matrix is None or np.dtype(matrix.dtype).kind not in "biuf":
        return False
    cells = values_in(matrix[:PROBED_ROWS])
    must_be_whole = ~np.broadcast_to(fractional, matrix.shape[1])
    values = cells.data[must_be_whole[cells.indices]]
    is_count = (values > 0) & (values == np.round(values))
    return bool(is_count.all())


def where_counts_are(adata: AnnData, tried: str | None) -> str:
    """Say which arguments would lead to counts, other than the layer that was `tried`."""
    layers = [name for name in layer_names(adata) if name != tried and not name.endswith("_resampled")]
    matrices = {f"`layer={name!r}`": adata.layers[name] for name in layers}
    if tried is not None:
        matrices["`layer=None`, for `adata.X`"] = adata.X
    if adata.raw is not None:
        matrices["`adata.raw.to_adata()`, for `.raw`"] = adata.raw.X
    arguments = [argument for argument, matrix in matrices.items() if holds_counts(matrix)]
    if not arguments:
        return "No layer or `.raw` holds counts."
    return f"Counts are in this object: pass {' or '.join(arguments)}."

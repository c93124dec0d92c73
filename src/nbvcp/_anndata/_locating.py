"""Which matrix holds the counts, and what to say when the one that was asked for does not."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from anndata import AnnData

from .._counts import Counts, NotCountsError, Summary, open_counts, row_kinds
from ._ledger import Ledger
from ._reading import column, gene_expression, layer_names
from ._schema import X_UNITS

_PROBED_ROWS = 200  # nearly always enough to show that a matrix is not counts


def matrix_of(adata: AnnData, layer: str | None) -> Any:
    """Return `X` or a layer."""
    if layer is not None and layer not in adata.layers:
        raise KeyError(f"There is no layer {layer!r}; the layers are {layer_names(adata)}.")
    matrix = adata.X if layer is None else adata.layers[layer]
    if matrix is None:
        raise ValueError(f"`adata.X` is empty. {_where_counts_are(adata, layer)}")
    if 0 in adata.shape:
        raise ValueError(f"There are no molecules: the matrix has {adata.n_obs} cells and {adata.n_vars} genes.")
    return matrix


def counts_layer(adata: AnnData, layer: str | None) -> str | None:
    """Return `layer`, or if none is given and `pp.normalize` has replaced `X`, the layer that it was made from."""
    if not isinstance(adata, AnnData):
        raise TypeError(f"Expected an AnnData object, not {type(adata).__name__}.")
    if layer is None and (keys := normalising_keys(adata)):
        source = Ledger(adata).notes.get(keys[0], {}).get("x_from") or "counts"
        if source in adata.layers and not holds_counts(adata.X, ~gene_expression(adata)):
            return source
    return layer


def normalising_keys(adata: AnnData) -> list[str]:
    """Return the key under which `X` was normalised. After `concat` there may be several."""
    return [name.removesuffix(X_UNITS) for name in map(str, adata.obs.columns) if name.endswith(X_UNITS)]


@contextmanager
def reading_counts(adata: AnnData, layer: str | None, fractional: Any = False) -> Iterator[Counts]:
    """Open the counts. If a pass finds that they are none, say where the counts may be."""
    counts = open_counts(matrix_of(adata, layer), fractional)
    try:
        yield counts
    except NotCountsError as error:
        for name in layer_names(adata):
            refuse_half_filled(adata, name)
        matrix = "`adata.X`" if layer is None else f"`adata.layers[{layer!r}]`"
        remedy = f"{_where_counts_are(adata, layer)} {mixed_references(adata)}".strip()
        raise ValueError(f"Raw UMI counts are needed, but {matrix} {error} {remedy}") from None


def refuse_half_filled(adata: AnnData, layer: str) -> None:
    """Refuse a layer that an outer join has left blank for the samples whose counts are still in `X`."""
    if adata.X is None:
        return
    genes = gene_expression(adata)
    (in_x, not_in_x), (in_layer, _) = row_kinds(adata.X, genes), row_kinds(adata.layers[layer], genes)
    blank = in_x & ~in_layer
    if blank.any() and (in_layer[not_in_x].all() if not_in_x.any() else layer == "counts"):
        raise ValueError(
            f"{blank.sum():,} cells have counts in `X` but none in `layers[{layer!r}]`, as happens when a normalised "
            f"and a raw sample are concatenated. Give each raw sample `layers[{layer!r}] = X` and concatenate again."
        )


def holds_counts(matrix: Any, fractional: Any = False) -> bool:
    """Tell whether every value is a count."""
    try:
        if matrix is None or row_kinds(matrix[:_PROBED_ROWS], ~np.broadcast_to(fractional, matrix.shape[1]))[1].any():
            return False
        open_counts(matrix, fractional).reduce(lambda _: Summary({}, {}))
    except (NotCountsError, TypeError):
        return False
    return True


def mixed_references(adata: AnnData, *, of_x: bool = False) -> str:
    """Describe how to mend an object whose cells were normalised to different depths; empty if they were not."""
    for name in adata.obs.columns:
        if isinstance(name, str) and name.endswith(X_UNITS if of_x else "_reference_depth"):
            depths = column(adata, "obs", name, name).dropna().unique()
            if len(depths) > 1:
                return (
                    f"These cells were normalised apart, to reference depths from {min(depths):,.0f} to "
                    f"{max(depths):,.0f} UMIs (`obs[{name!r}]`), so their values are in different units. Run "
                    "`nv.pp.normalize` (to mend `X`) or `nv.tl.nbvcp` (the layers) once on the counts of all of them."
                )
    return ""


def _where_counts_are(adata: AnnData, tried: str | None) -> str:
    places = {f"`layer={name!r}`": adata.layers[name] for name in layer_names(adata) if name != tried}
    if tried is not None:
        places["`layer=None`, for `adata.X`"] = adata.X
    if adata.raw is not None:
        places["`adata.raw.to_adata()`, for `.raw`"] = adata.raw.X
    found = [advice for advice, matrix in places.items() if "_resampled'" not in advice and holds_counts(matrix)]
    return f"Counts are in this object: pass {' or '.join(found)}." if found else "No layer or `.raw` holds counts."

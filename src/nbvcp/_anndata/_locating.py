"""Which matrix holds the counts, and what to say when the one that was asked for does not."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from anndata import AnnData

from .._counts import Counts, NotCountsError, Summary, open_counts, row_kinds, values_in
from .._normalise._depth import Depth
from .._normalise._layers import sparse_output
from .._normalise._recognition import is_scaled, looks_normalised
from ._reading import gene_expression, layer_names
from ._schema import Normalised
from ._store import Stored, mixed_references

_PROBED_ROWS = 200  # nearly always enough to show what a matrix holds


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


def counts_layer(stored: Stored, layer: str | None) -> str | None:
    """Return `layer`, or if none is given and `pp.normalize` has replaced `X`, the layer that it was made from."""
    adata, x = stored.adata, stored.x
    if layer is not None or x is None or x.layer is None or holds_counts(adata.X, ~gene_expression(adata)):
        return layer
    if adata.X is not None and not is_transformed(stored, None, x.x_total):
        raise ValueError(
            f"`X` is no longer what `nv.pp.normalize` made of `layers[{x.layer!r}]`, so either could be the counts. "
            f"Pass `layer={x.layer!r}` to use that layer. If `X` holds corrected counts, call `nv.pp.round_counts`."
        )
    return x.layer


def homes_of(stored: Stored, record: Depth) -> Iterator[str | None]:
    """Yield the places where a record's counts may be by now, the likeliest first. `None` is `X`."""
    adata = stored.adata
    for layer in dict.fromkeys([record.layer, None, stored.x.layer if stored.x else None, "counts"]):
        if _starts_as_counts(adata.X if layer is None else adata.layers.get(layer), ~record.genes):
            yield layer


def is_transformed(stored: Stored, layer: str | None, totals: np.ndarray) -> bool:
    """Tell whether a matrix is normalised, logged or scaled, and so cannot hold even estimated counts."""
    adata, x = stored.adata, stored.x
    matrix = matrix_of(adata, layer)
    first = max(int(totals.argmax()) - _PROBED_ROWS // 2, 0)  # the first rows may all be empty barcodes
    rows = slice(first, first + _PROBED_ROWS)
    genes = gene_expression(adata)
    cells = values_in(matrix[rows])[:, genes]
    if not (cells.data > 0).all() or looks_normalised(cells):
        return True
    if x is None or x.layer is None:
        return False
    counts = values_in(adata.layers[x.layer][rows])[:, genes]
    if not (counts.data > 0).all():
        return False
    return is_scaled(cells, sparse_output("log1p", open_counts(counts, fractional=True), x_depth(x.subset(rows))))


def x_depth(x: Normalised) -> Depth:
    """Return as much of a record of depth as is needed to make `X` again."""
    return Depth(layer=x.layer, gene_set=0, total=x.x_total, reference=x.reference)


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
    if not _starts_as_counts(matrix, fractional):
        return False
    try:
        open_counts(matrix, fractional).reduce(lambda _: Summary({}, {}))
    except NotCountsError:
        return False
    return True


def _starts_as_counts(matrix: Any, fractional: Any) -> bool:
    """Spare most matrices that are not counts a whole pass."""
    if matrix is None or np.dtype(matrix.dtype).kind not in "biuf":
        return False
    cells = values_in(matrix[:_PROBED_ROWS])
    counted = cells.data[~np.broadcast_to(fractional, matrix.shape[1])[cells.indices]]
    return bool(((counted > 0) & (counted == np.round(counted))).all())


def _where_counts_are(adata: AnnData, tried: str | None) -> str:
    places = {f"`layer={name!r}`": adata.layers[name] for name in layer_names(adata) if name != tried}
    if tried is not None:
        places["`layer=None`, for `adata.X`"] = adata.X
    if adata.raw is not None:
        places["`adata.raw.to_adata()`, for `.raw`"] = adata.raw.X
    found = [advice for advice, matrix in places.items() if "_resampled'" not in advice and holds_counts(matrix)]
    return f"Counts are in this object: pass {' or '.join(found)}." if found else "No layer or `.raw` holds counts."

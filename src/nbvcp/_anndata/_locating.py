"""Which matrix holds the counts, and what to say when the one that was asked for does not."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from anndata import AnnData

from .._counts import Counts, NotCountsError, open_counts, row_kinds, values_in
from .._normalise._depth import Depth
from .._normalise._layers import sparse_output
from .._normalise._recognition import is_scaled, looks_normalised
from ._matrices import PROBED_ROWS, holds_counts, matrix_of, starts_as_counts, where_counts_are
from ._reading import gene_expression, layer_names
from ._store import Stored, mixed_references


def counts_layer(stored: Stored, layer: str | None) -> str | None:
    """Rule 9. Return `layer`, or if none is given and `pp.normalize` has replaced `X`, the one it was made from."""
    x = stored.x
    if layer is not None or x is None or x.layer is None:
        return layer
    matrix = stored.adata.X
    if holds_counts(matrix, fractional=~gene_expression(stored.adata)):
        return None
    if matrix is None or is_transformed(stored, None, x.total):
        return x.layer
    raise ValueError(
        f"`X` is no longer what `nv.pp.normalize` made of `layers[{x.layer!r}]`, so either could be the counts. "
        f"Pass `layer={x.layer!r}` to use that layer. If `X` holds corrected counts, call `nv.pp.round_counts`."
    )


def candidate_layers(stored: Stored, record: Depth) -> Iterator[str | None]:
    """Yield the layers where a record's counts may be by now, the likeliest first. `None` is `X`."""
    adata = stored.adata
    behind_x = None if stored.x is None else stored.x.layer
    for layer in dict.fromkeys([record.layer, None, behind_x, "counts"]):
        matrix = adata.X if layer is None else adata.layers.get(layer)
        if starts_as_counts(matrix, fractional=~record.genes):
            yield layer


def is_transformed(stored: Stored, layer: str | None, totals: np.ndarray) -> bool:
    """Tell whether a matrix is normalised, logged or scaled, and so cannot hold even estimated counts."""
    adata = stored.adata
    first = max(int(totals.argmax()) - PROBED_ROWS // 2, 0)  # the first rows may all be empty barcodes
    rows = slice(first, first + PROBED_ROWS)
    genes = gene_expression(adata)
    values = values_in(matrix_of(adata, layer)[rows])[:, genes]
    if not (values.data > 0).all() or looks_normalised(values):
        return True

    # Scaled without centring, our log counts look like estimated ones. Only the counts behind them can tell.
    if stored.x is None or stored.x.layer is None:
        return False
    counts = values_in(matrix_of(adata, stored.x.layer)[rows])[:, genes]
    if not (counts.data > 0).all():
        return False
    log_counts = sparse_output("log1p", open_counts(counts, fractional=True), stored.x.subset(rows))
    return is_scaled(values, log_counts)


@contextmanager
def reading_counts(adata: AnnData, layer: str | None, fractional: np.ndarray | bool = False) -> Iterator[Counts]:
    """Open the counts. If a pass finds that they are none, say where the counts may be."""
    counts = open_counts(matrix_of(adata, layer), fractional)
    try:
        yield counts
    except NotCountsError as error:
        for name in layer_names(adata):
            refuse_half_filled(adata, name)
        matrix = "`adata.X`" if layer is None else f"`adata.layers[{layer!r}]`"
        remedy = f"{where_counts_are(adata, layer)} {mixed_references(adata)}".strip()
        raise ValueError(f"Raw UMI counts are needed, but {matrix} {error} {remedy}") from None


def refuse_half_filled(adata: AnnData, layer: str) -> None:
    """Refuse a layer that an outer join has left blank for the samples whose counts are still in `X`."""
    if adata.X is None:
        return
    genes = gene_expression(adata)
    raw_in_x, normalised_in_x = row_kinds(adata.X, genes)
    in_layer, _ = row_kinds(adata.layers[layer], genes)
    blank = raw_in_x & ~in_layer
    # Other layers, such as unspliced counts, may well be blank for some cells.
    is_for_counts = in_layer[normalised_in_x].all() if normalised_in_x.any() else layer == "counts"
    if blank.any() and is_for_counts:
        raise ValueError(
            f"{blank.sum():,} cells have counts in `X` but none in `layers[{layer!r}]`, as happens when a normalised "
            f"and a raw sample are concatenated. Give each raw sample `layers[{layer!r}] = X` and concatenate again."
        )

"""Reading and writing the two records of depth under a key: that of its last call, and that of a normalised `X`."""

from dataclasses import dataclass

import numpy as np
from anndata import AnnData

from .._base._fields import Record, private, repeated, stored
from .._normalise._depth import MIXED_GENES, Depth, gene_ids
from ._commit import Values
from ._private import mark
from ._reading import gene_expression, layer_names, names
from ._schema import Entry, fields_of, values_of

X_UNITS = "_X_reference_depth"  # after the key: the column with the reference depth of `X`


@dataclass(frozen=True, kw_only=True)
class Summed(Record):
    """What the totals of a `Depth` were summed from."""

    source: float | None = repeated()  # the mark of the layer
    gene_set: float | None = repeated()
    masked: float | None = repeated()  # whether some features were left out
    estimated: float | None = repeated()


@dataclass(frozen=True, kw_only=True)
class Normalised(Record):
    """What `X` was made from. It outlasts later fits under its key."""

    reference: np.ndarray = stored("obs", "{key}" + X_UNITS)
    x_total: np.ndarray = private("obs")
    x_source: float | None = repeated()  # the mark of the layer that holds the counts


def layer_mark(layer: str | None) -> int:
    """Return the number that stands for a layer, or for `X`."""
    return mark(("layers", layer))


def depth_values(depth: Depth, key: str) -> Values:
    """Return what to write for a record of depth."""
    summed = Summed(
        source=layer_mark(depth.layer),
        gene_set=depth.gene_set,
        masked=not depth.genes.all(),
        estimated=depth.estimated,
    )
    return values_of(depth, key) | values_of(summed, key)


def depth_of(adata: AnnData, entry: Entry) -> Depth | None:
    """Return the entry's record of depth, if every cell has one."""
    fields, lost = fields_of(entry, Depth)
    if lost:
        return None
    of_all_cells, _ = fields_of(entry, Summed)
    summed = Summed(**of_all_cells)
    depth = Depth(
        layer=_marked_layer(adata, summed.source),
        gene_set=MIXED_GENES if summed.gene_set is None else int(summed.gene_set),
        estimated=bool(summed.estimated),
        reference=fields.pop("reference").astype(float),
        # The other fields are whole numbers. Those of the genes have gaps where an outer join has added genes.
        **{name: values.astype(np.int64) for name, values in fields.items() if not np.isnan(values).any()},
    )
    if depth.gene_id is None:
        return _with_genes_by_name(adata, depth, was_masked=bool(summed.masked))
    return depth


def _with_genes_by_name(adata: AnnData, depth: Depth, *, was_masked: bool) -> Depth | None:
    """Take the genes' IDs from their names, since `concat` has dropped `varm` or added genes."""
    genes = gene_expression(adata)
    depth = depth.changed(gene_id=gene_ids(names(adata, "var"), genes), mask_lost=was_masked and bool(genes.all()))
    if depth.has_all_genes or not depth.spot_check.any():
        return depth
    # Unless some cell's spot check names one of its genes, this is another matrix that was given the same `obs`.
    return depth if (depth.checked_columns() >= 0).any() else None


def x_values(depth: Depth, key: str) -> Values:
    """Return what to write when `X` is normalised with this record."""
    return values_of(Normalised(reference=depth.reference, x_total=depth.total, x_source=layer_mark(depth.layer)), key)


def x_depth_of(adata: AnnData, entry: Entry) -> Depth | None:
    """Return as much of a record as is needed to make `X` again. Its layer is `None` if the counts are gone."""
    fields, lost = fields_of(entry, Normalised)
    if lost:
        return None
    x = Normalised(**fields)
    layer = _marked_layer(adata, x.x_source)
    if layer is None and "counts" in adata.layers:
        layer = "counts"
    return Depth(layer=layer, gene_set=0, total=x.x_total, reference=x.reference)


def _marked_layer(adata: AnnData, number: float | None) -> str | None:
    return next((name for name in layer_names(adata) if layer_mark(name) == number), None)

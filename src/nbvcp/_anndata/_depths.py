"""Every function's way to the counts and their depths: from the stored record if it still holds, or else afresh."""

from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData

from .._base import _messages as messages
from .._counts import NotCountsError, Statistics, open_counts, scan
from .._normalise._depth import MIXED_GENES, Depth, gene_ids
from .._normalise._plausibility import refuse_transposed, warn_if_implausible
from . import _format_1 as format_1
from ._commit import Key
from ._ledger import Ledger
from ._locating import counts_layer, normalising_keys, reading_counts, refuse_half_filled
from ._reading import column, gene_expression, layer_names, names
from ._schema import X_UNITS, read_fields, values_of

LEAST_SHARE = 0.5  # of the molecules; totals over genes that hold less say more of cell type than of depth


class Measured(NamedTuple):
    """The result of the first pass."""

    statistics: Statistics
    depth: Depth
    inherited: bool  # whether the record that was offered describes these counts


def read_depth(adata: AnnData, key: str) -> Depth | None:
    """Return the stored record, unless it is incomplete."""
    ledger, fields = Ledger(adata), read_fields(adata, Depth, key, {})
    if not {"total", "reference"} <= fields.keys() or ("obs", f"{key}_total") not in ledger.owned(key):
        return None
    notes = ledger.notes.get(key, {})
    if "gene_set" not in notes:
        notes, fields["gene_id"] = format_1.depth_notes(adata, key)
        fields["spot_check"] = np.zeros(adata.n_obs, dtype=np.int64)
    if "spot_check" not in fields:
        return None
    by_name = np.isnan(fields.get("gene_id", np.nan)).any()  # `concat` has dropped the column, or added genes
    fields["gene_id"] = gene_ids(names(adata, "var"), gene_expression(adata)) if by_name else fields["gene_id"]
    whole = {name: fields[name].astype(np.int64) for name in ("total", "spot_check", "gene_id")}
    gene_set = MIXED_GENES if notes["gene_set"] is None else notes["gene_set"]
    depth = Depth(**fields | whole, layer=notes["layer"], gene_set=gene_set, estimated=bool(notes.get("estimated")))
    # Unless some gene is known by name, this may be another matrix that was only given the same `obs`.
    return None if by_name and not depth.has_all_genes and (depth.checked_columns() < 0).all() else depth


def depth_of_x(adata: AnnData) -> Depth | None:
    """Return the record with which `X` was normalised, at the reference of `X`, if later calls should follow it."""
    for key in normalising_keys(adata):
        depth, made_x = read_depth(adata, key), Ledger(adata).notes.get(key, {}).get("made_x", True)
        if depth and made_x:
            return depth.changed(reference=column(adata, "obs", key + X_UNITS, key).to_numpy())
    return None


def depth_values(ledger: Ledger, key: str, depth: Depth, *, made_x: bool) -> dict[Key, Any]:
    """Return the record's columns, and note the rest of it in the ledger."""
    notes = {"layer": depth.layer, "gene_set": depth.gene_set, "estimated": depth.estimated, "made_x": made_x}
    ledger.notes.setdefault(key, {}).update(notes)
    return values_of(depth, key)


def measure(
    adata: AnnData, layer: str | None, mask: np.ndarray | None, inherit: Depth | None, *, histogram: bool = False
) -> Measured:
    """Make the first pass, over `mask`, or else the genes of the record to `inherit`, or else gene expression."""
    refuse_transposed(adata.obs_names, gene_names := names(adata, "var"))
    if mask is None:
        mask = inherit.genes if inherit else gene_expression(adata, log=True)
    # Any record of these counts will do, since all that it adds is the genes that were dropped.
    others = [read_depth(adata, key) for key in Ledger(adata).notes]
    records = [inherit, *(depth for depth in others if depth and not depth.estimated)]
    usable = [depth for depth in records if depth and (depth.genes == mask).all()]
    known = min(usable, key=lambda depth: depth is not inherit and depth.layer != layer, default=None)
    statistics, holds = _compared(adata, layer, mask, known, histogram=histogram)
    if not statistics.totals.any():
        raise ValueError("There are no molecules: every count of the chosen genes is zero.")
    if known and holds:
        if (dropped := 1 - statistics.totals.sum() / known.total.sum()) > 0:
            messages.info(f"    keeping the totals from before genes with {dropped:.0%} of the molecules were dropped")
        return Measured(statistics, known.changed(layer=layer), known is inherit)
    if layer is not None and not statistics.totals.all():
        refuse_half_filled(adata, layer)
    warn_if_implausible(statistics, gene_names)
    depth = Depth.of(statistics, layer, gene_ids(gene_names, mask))
    # A mask that leaves out some of the genes of a slice must not forget those that were dropped.
    for wider in (other for other in records if other and not other.has_all_genes and (other.genes > mask).any()):
        of_wider, holds = _compared(adata, layer, wider.genes, wider)
        if holds and not wider.estimated and (wider.genes >= mask).all():
            return Measured(statistics, wider.without(depth, of_wider.totals), False)
    return Measured(statistics, depth, False)


def recorded_layer(adata: AnnData, depth: Depth, layer: str | None) -> str | None:
    """Return `layer`, or else the record's own if that is still there."""
    return counts_layer(adata, depth.layer if layer is None and depth.layer in layer_names(adata) else layer)


def recorded_counts(adata: AnnData, depth: Depth, layer: str | None) -> Statistics:
    """Return the counts that a fit was made from, after a check of every cell."""
    statistics, holds = _compared(adata, recorded_layer(adata, depth, layer), depth.genes, depth)
    if not holds:
        raise ValueError(
            "These are not the counts that were fitted. Pass the `layer` that holds them, or run `nv.tl.nbvcp` again."
        )
    return statistics


def _compared(
    adata: AnnData, layer: str | None, mask: np.ndarray, known: Depth | None, *, histogram: bool = False
) -> tuple[Statistics, bool]:
    """Scan the counts, and tell whether they are those of the record."""
    columns = -1 if known is None else known.checked_columns()
    with reading_counts(adata, layer, ~mask) as counts:
        statistics = scan(counts, mask, histogram=histogram, look_up=columns)
    if known is None:
        return statistics, False
    holds = known.describes(statistics, columns)
    if known.layer == layer or known.has_all_genes or (original := _totals_in(adata, known)) is None:
        return statistics, holds
    # The recorded matrix is still there, which allows a stricter test than spot checks.
    holds = holds and np.array_equal(original, statistics.totals)
    if not holds and (share := original.sum() / known.total.sum()) < LEAST_SHARE:
        messages.warn(
            f"These counts are not those whose totals were stored, and the genes that are left hold only {share:.0%} "
            "of the molecules, so their depths are rough. Normalise or fit them before dropping genes."
        )
    return statistics, holds


def _totals_in(adata: AnnData, depth: Depth) -> np.ndarray | None:
    """Sum the record's own matrix over the genes that are left, if that matrix is still as it was."""
    matrix, columns = adata.X if depth.layer is None else adata.layers.get(depth.layer), depth.checked_columns()
    try:
        statistics = None if matrix is None else scan(open_counts(matrix, ~depth.genes), depth.genes, look_up=columns)
    except NotCountsError:
        return None
    return statistics.totals if statistics and depth.describes(statistics, columns) else None

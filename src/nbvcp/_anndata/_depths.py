"""Every function's way to the counts and their depths. A stored total is used only for the counts that gave it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from anndata import AnnData

from .._base import _messages as messages
from .._counts import NotCountsError, Statistics, open_counts, scan
from .._normalise._depth import Depth, gene_ids
from .._normalise._plausibility import refuse_transposed, warn_if_implausible
from ._locating import counts_layer, homes_of, matrix_of, reading_counts, refuse_half_filled
from ._reading import gene_expression, names
from ._store import Stored

LEAST_SHARE = 0.5  # of the molecules; totals over genes that hold less say more of cell type than of depth


class Measured(NamedTuple):
    """The result of the first pass."""

    statistics: Statistics
    depth: Depth
    unchanged: bool  # whether that is a stored record, with its reference and seeds


def measure(
    stored: Stored,
    layer: str | None,
    mask: np.ndarray | None = None,
    *,
    records: Sequence[Depth] | None = None,
    histogram: bool = False,
) -> Measured:
    """Sum each cell's molecules in `mask` (by default gene expression), and add those in genes that were dropped.

    They are known from the `records`, by default all that were read. The likeliest is tested in the same pass.
    """
    adata = stored.adata
    gene_names = names(adata, "var")
    refuse_transposed(adata.obs_names, gene_names)
    genes = gene_expression(adata, log=True) if mask is None else mask
    records = stored.known_depths if records is None else records
    gene_id = gene_ids(gene_names, genes)
    # Where a record has lost its mask, the best guess is that this call has the same one.
    records = [record.changed(gene_id=gene_id) if record.mask_lost else record for record in records]
    record = _likeliest(records, layer, genes)
    same_genes = record is not None and np.array_equal(record.genes, genes)

    look_up = record.checked_columns() if record and same_genes else -1
    with reading_counts(adata, layer, ~genes) as counts:
        statistics = scan(counts, genes, histogram=histogram, look_up=look_up)
    if not statistics.totals.any():
        raise ValueError("There are no molecules: every count of the chosen genes is zero.")
    if record and same_genes and _is_of(stored, record, layer, statistics):
        _log_dropped(record.total, statistics.totals)
        return Measured(statistics, record.changed(layer=layer), unchanged=True)

    if layer is not None and not statistics.totals.all():
        refuse_half_filled(adata, layer)
    warn_if_implausible(statistics, gene_names)
    depth = Depth.of(statistics, layer, gene_id)
    untested = [other for other in records if other is not record or not same_genes]
    return Measured(statistics, _with_dropped(stored, depth, untested), unchanged=False)


def fitted_counts(stored: Stored, layer: str | None) -> tuple[Statistics, str | None]:
    """Return the counts that the fit was made from, after a check of every cell, and the layer that holds them."""
    adata = stored.adata
    _, depth = stored.fitted()
    if layer is None:
        for home in homes_of(stored, depth):
            statistics = _rescan(adata, home, depth)
            if statistics and depth.describes(statistics):
                return statistics, home
    # Either the user has chosen, or this pass finds what to say.
    layer = counts_layer(stored, layer)
    with reading_counts(adata, layer, ~depth.genes) as counts:
        statistics = scan(counts, depth.genes, look_up=depth.checked_columns())
    if not _is_of(stored, depth, layer, statistics):
        raise ValueError(
            "These are not the counts that were fitted. Pass the `layer` that holds them, or run `nv.tl.nbvcp` again."
        )
    return statistics, layer


def _likeliest(records: Sequence[Depth], layer: str | None, genes: np.ndarray) -> Depth | None:
    """Prefer a record of the same genes, and then one of the same matrix."""
    return max(records, key=lambda record: (np.array_equal(record.genes, genes), record.layer == layer), default=None)


def _with_dropped(stored: Stored, depth: Depth, records: Sequence[Depth]) -> Depth:
    """Add the dropped genes, from the first record that has lost some and is of these counts."""
    for record in (record for record in records if not record.has_all_genes):
        statistics = _rescan(stored.adata, depth.layer, record)
        if statistics and _is_of(stored, record, depth.layer, statistics):
            _log_dropped(record.total, statistics.totals)
            return depth.with_dropped(record, statistics.totals)
    return depth


def _is_of(stored: Stored, record: Depth, layer: str | None, statistics: Statistics) -> bool:
    """Tell whether the counts in `layer`, as scanned for the record, are those that it was made from."""
    described = record.describes(statistics)
    if record.has_all_genes or layer == record.layer:
        return described
    # Without the dropped genes the check is loose, so another matrix must also equal the record's own, if it is there.
    home = next(homes_of(stored, record), layer)
    original = None if home == layer else _rescan(stored.adata, home, record)
    if original is None or not record.describes(original):
        return described
    if described and np.array_equal(original.totals, statistics.totals):
        return True
    if (share := original.totals.sum() / record.total.sum()) < LEAST_SHARE:
        messages.warn(
            f"These counts are not those whose totals were stored, and the genes that are left hold only {share:.0%} "
            "of the molecules, so their depths are rough. Normalise or fit them before dropping genes."
        )
    return False


def _rescan(adata: AnnData, layer: str | None, record: Depth) -> Statistics | None:
    """Scan a matrix as the record's check needs it, unless it does not hold counts."""
    with suppress(NotCountsError):
        counts = open_counts(matrix_of(adata, layer), ~record.genes)
        return scan(counts, record.genes, look_up=record.checked_columns())
    return None


def _log_dropped(totals: np.ndarray, at_hand: np.ndarray) -> None:
    if (dropped := 1 - at_hand.sum() / totals.sum()) > 0:
        messages.info(f"    keeping the totals from before genes with {dropped:.0%} of the molecules were dropped")

"""Every function's way to the counts and their depths.

`measure` serves a call that makes its own totals. `fitted_counts` and `recall` serve one that goes on from stored ones.
"""

from typing import NamedTuple

import numpy as np

from .._base import _messages as messages
from .._counts import Statistics, scan
from .._normalise._depth import Depth, gene_ids
from .._normalise._plausibility import refuse_transposed, warn_if_implausible
from ._checking import passes_check, scan_for, totals_elsewhere
from ._locating import candidate_layers, counts_layer, reading_counts, refuse_half_filled
from ._reading import gene_expression, names
from ._store import Stored

LEAST_SHARE = 0.5  # of the molecules; totals over genes that hold less say more of cell type than of depth


class Measured(NamedTuple):
    """The result of the first pass."""

    statistics: Statistics
    depth: Depth


def measure(stored: Stored, layer: str | None, mask: np.ndarray | None = None, *, histogram: bool = False) -> Measured:
    """Rule 7. Sum each cell's molecules in `mask` (by default gene expression), and add those in dropped genes."""
    adata = stored.adata
    gene_names = names(adata, "var")
    refuse_transposed(adata.obs_names, gene_names)
    genes = gene_expression(adata, log=True) if mask is None else mask
    gene_id = gene_ids(gene_names, genes)
    records = _records_of_dropped_genes(stored, layer, gene_id)

    look_up = records[0].checked_columns() if records else -1  # which spares the likeliest record a pass of its own
    with reading_counts(adata, layer, fractional=~genes) as counts:
        statistics = scan(counts, genes, histogram=histogram, look_up=look_up)
    if not statistics.totals.any():
        raise ValueError("There are no molecules: every count of the chosen genes is zero.")

    depth = _add_dropped_genes(stored, Depth.of(statistics, layer, gene_id), statistics, records)
    is_known = any(np.array_equal(depth.total, known.total) for known in stored.known_depths)
    if not is_known:
        _review(stored, statistics, depth, records)
    return Measured(statistics, depth)


def recall(stored: Stored, record: Depth, layer: str | None) -> Measured | None:
    """Return the record itself, with its reference and seeds, if `layer` holds the counts that it was made from."""
    statistics = scan_for(stored, record, layer)
    if statistics is None or not passes_check(stored, record, layer, statistics):
        return None
    _log_dropped(record, statistics)
    return Measured(statistics, record.changed(layer=layer))


def fitted_counts(stored: Stored, layer: str | None) -> tuple[Statistics, str | None]:
    """Return the counts that the fit was made from, after a check of every cell, and the layer that holds them."""
    _, depth = stored.fitted()
    if layer is None:
        for candidate in candidate_layers(stored, depth):
            statistics = scan_for(stored, depth, candidate)
            if statistics is not None and depth.describes(statistics):
                return statistics, candidate

    # Either the user has chosen, or this pass finds what to say.
    layer = counts_layer(stored, layer)
    with reading_counts(stored.adata, layer, fractional=~depth.genes) as counts:
        statistics = scan(counts, depth.genes, look_up=depth.checked_columns())
    if not passes_check(stored, depth, layer, statistics):
        raise ValueError(
            "These are not the counts that were fitted. Pass the `layer` that holds them, or run `nv.tl.nbvcp` again."
        )
    return statistics, layer


def _records_of_dropped_genes(stored: Stored, layer: str | None, gene_id: np.ndarray) -> list[Depth]:
    """Return the records that were summed over genes that are gone: first those of the same genes, then of `layer`."""

    def likeness(record: Depth) -> tuple[bool, bool]:
        return np.array_equal(record.genes, gene_id > 0), record.layer == layer

    # Where `concat` has lost a record's mask, the best guess is that this call has the same one.
    records = [record.changed(gene_id=gene_id) if record.mask_lost else record for record in stored.known_depths]
    return sorted((record for record in records if not record.has_all_genes), key=likeness, reverse=True)


def _add_dropped_genes(stored: Stored, depth: Depth, first_pass: Statistics, records: list[Depth]) -> Depth:
    """Add what each cell had in the genes that are gone, from the first record that is of these counts."""
    for record in records:
        is_scanned = record is records[0] and np.array_equal(record.genes, depth.genes)
        at_hand = first_pass if is_scanned else scan_for(stored, record, depth.layer)
        if at_hand is not None and passes_check(stored, record, depth.layer, at_hand):
            _log_dropped(record, at_hand)
            return depth.with_dropped(record, at_hand.totals)
    return depth


def _review(stored: Stored, statistics: Statistics, depth: Depth, records: list[Depth]) -> None:
    """Say what is amiss with counts whose totals no earlier call has seen."""
    if depth.layer is not None and not statistics.totals.all():
        refuse_half_filled(stored.adata, depth.layer)
    warn_if_implausible(statistics, names(stored.adata, "var"))
    if records and depth.has_all_genes:  # genes were dropped, but what these counts had in them is not known
        _warn_if_few_are_left(stored, records[0], depth.layer)
    if stored.depth is not None and _has_lost_private_array(stored, stored.depth):
        _warn_if_totals_fell(stored.key, stored.depth, depth)


def _warn_if_few_are_left(stored: Stored, record: Depth, layer: str | None) -> None:
    totals = totals_elsewhere(stored, record, layer)
    if totals is None:
        return
    share = totals.sum() / record.total.sum()
    if share < LEAST_SHARE:
        messages.warn(
            f"These counts are not those whose totals were stored, and the genes that are left hold only {share:.0%} "
            "of the molecules, so their depths are rough. Normalise or fit them before dropping genes."
        )


def _has_lost_private_array(stored: Stored, record: Depth) -> bool:
    """Tell such an object from another matrix, say of antibodies, that was only given the same `obs`."""
    has_our_genes = any(attribute in ("var", "varm") for attribute, _ in stored.entry.owned)
    has_our_x = stored.x is not None and stored.x.layer is not None
    return not record.spot_check.any() and (has_our_genes or has_our_x)


def _warn_if_totals_fell(key: str, record: Depth, depth: Depth) -> None:
    share = depth.total.sum() / max(record.total.sum(), 1)
    if share < LEAST_SHARE:
        messages.warn(
            f"These counts hold only {share:.0%} of the molecules in `obs['{key}_total']`, and are summed afresh. "
            f"If genes were dropped, their depths are rough: start from all genes, or keep `obsm['_{key}']`."
        )


def _log_dropped(record: Depth, at_hand: Statistics) -> None:
    dropped = 1 - at_hand.totals.sum() / record.total.sum()
    if dropped > 0:
        messages.info(f"    keeping the totals from before genes with {dropped:.0%} of the molecules were dropped")

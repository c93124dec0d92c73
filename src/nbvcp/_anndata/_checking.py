"""Whether a matrix holds the counts that a record of depth was made from."""

import numpy as np

from .._counts import NotCountsError, Statistics, open_counts, scan
from .._normalise._depth import Depth
from ._locating import candidate_layers
from ._matrices import matrix_of
from ._store import Stored


def passes_check(stored: Stored, record: Depth, layer: str | None, statistics: Statistics) -> bool:
    """Rule 8. Tell whether the counts in `layer`, as `scan_for` finds them, are those that gave the record."""
    if not record.describes(statistics):
        return False
    if record.has_all_genes or layer == record.layer:
        return True
    # Without the dropped genes the check is loose, so another matrix must also equal the record's own, if it is there.
    elsewhere = totals_elsewhere(stored, record, layer)
    return elsewhere is None or np.array_equal(elsewhere, statistics.totals)


def totals_elsewhere(stored: Stored, record: Depth, layer: str | None) -> np.ndarray | None:
    """Return the totals over the record's genes that are left, if its own counts are in another matrix than `layer`."""
    likeliest = next(candidate_layers(stored, record), layer)
    if likeliest == layer:
        return None
    statistics = scan_for(stored, record, likeliest)
    return statistics.totals if statistics is not None and record.describes(statistics) else None


def scan_for(stored: Stored, record: Depth, layer: str | None) -> Statistics | None:
    """Sum the record's genes and look up its spot checks, in one pass, unless the matrix does not hold counts."""
    counts = open_counts(matrix_of(stored.adata, layer), fractional=~record.genes)
    try:
        return scan(counts, record.genes, look_up=record.checked_columns())
    except NotCountsError:
        return None

"""The rules that choose a depth floor and a reference depth from the cells' totals."""

import numpy as np

from .._base import _messages as messages

# The floor is the UMIs that an empty droplet may hold. That is more in deep data and fewer in shallow data, so it is
# kept between two fractions of a typical cell's total.
_DROPLET = 100
_TYPICAL_OVER_LOWEST_FLOOR = 50
_TYPICAL_OVER_HIGHEST_FLOOR = 10
_NEARLY_EMPTY = 30  # UMIs, fewer than anyone keeps as a cell beside much deeper ones
UNBIASED_RATIO = 2  # `log1p` is unbiased for cells with at least the reference over this
NOTABLE_SHARE = 0.05  # of cells; twice what the default reference can leave short
FAR_BELOW = 4  # a reference under the median over this blurs close cell types
_DEEPEST_CELLS = 50  # are capped at their median, so that one huge count cannot pass for the typical cell


def depth_floor(totals: np.ndarray) -> float:
    """Return the total below which a barcode is taken to be near-empty and has no say in scales or references."""
    ordered = np.sort(totals[totals > 0]).astype(float)
    ordered = np.minimum(ordered, np.median(ordered[-_DEEPEST_CELLS:]))
    typical = _total_at_median_molecule(ordered)
    floor = np.clip(_DROPLET, typical / _TYPICAL_OVER_LOWEST_FLOOR, typical / _TYPICAL_OVER_HIGHEST_FLOOR)
    floor = max(1, np.floor(floor))
    below = ordered[ordered < floor]
    if len(below) and _are_shallow_cells(below, len(ordered)):
        return 1.0
    return float(floor)


def _total_at_median_molecule(ordered: np.ndarray) -> float:
    """Return a total that half of all molecules are in deeper cells than, which barcodes hardly affect."""
    molecules = np.cumsum(ordered)
    return ordered[np.searchsorted(molecules, molecules[-1] / 2)]


def _are_shallow_cells(below: np.ndarray, n_rows: int) -> bool:
    """Tell whether the rows under the floor are cells. Barcodes are a crowd, or a tenth of them are nearly empty."""
    crowded = len(below) > n_rows / 2 and np.median(below) < _DROPLET
    some_nearly_empty = np.percentile(below, 10) < _NEARLY_EMPTY
    return not crowded and not some_nearly_empty


def default_reference_depth(totals: np.ndarray) -> float:
    """Return a depth that 90% of cells reach, and of which 98% have the two thirds that keep them unbiased."""
    second, tenth = np.percentile(totals[totals >= depth_floor(totals)], [2, 10])
    return float(np.round(min(tenth, 1.5 * second)))


def review_reference(totals: np.ndarray, reference: float) -> str:
    """Warn of a reference that many cells fall far short of, and return what the log should say of it."""
    above_floor = totals[totals >= depth_floor(totals)]
    short = np.mean(above_floor * UNBIASED_RATIO < reference)
    if short > NOTABLE_SHARE:
        _warn_of_high_reference(short, reference, default_reference_depth(totals))
    text = f"log counts at {reference:,.0f} UMIs"
    median = np.median(above_floor)
    if reference * FAR_BELOW >= median:
        return text
    return (
        f"{text} (far below the median of {median:,.0f}, which blurs close cell types: cluster on the "
        "embedding from `nv.tl.nbvcp(adata, n_factors=30)`)"
    )


def _warn_of_high_reference(short: float, reference: float, default: float) -> None:
    if default < reference:  # among a few cells, even the default can leave one short
        messages.warn(
            f"{short:.0%} of the cells have under half the reference depth of {reference:,.0f} UMIs, so their log "
            f"counts come out too low and make false markers. `reference_depth={default:.0f}` would serve these "
            "cells; for a projection, give it to the reference's fit."
        )

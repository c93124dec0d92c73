"""The rules that choose a depth floor and a reference depth from the cells' totals."""

import numpy as np

from .._base import _messages as messages

_DROPLET = 100  # UMIs that an empty droplet may hold; more in deep data, and fewer in shallow data
_NEARLY_EMPTY = 30  # UMIs, fewer than anyone keeps as a cell beside much deeper ones
UNBIASED_RATIO = 2  # `log1p` is unbiased for cells with at least the reference over this
NOTABLE_SHARE = 0.05  # of cells; twice what the default reference can leave short
FAR_BELOW = 4  # a reference under the median over this blurs close cell types
_DEEPEST_CELLS = 50  # are capped at their median, so that one huge count cannot pass for the typical cell


def depth_floor(totals: np.ndarray) -> float:
    """Return the total below which a barcode is taken to be near-empty and has no say in scales or references."""
    ordered = np.sort(totals[totals > 0]).astype(float)
    ordered = np.minimum(ordered, np.median(ordered[-_DEEPEST_CELLS:]))
    # The cell that holds the median molecule is a real one, however many barcodes there are.
    molecules = np.cumsum(ordered)
    typical = ordered[np.searchsorted(molecules, molecules[-1] / 2)]
    floor = max(1, np.floor(np.clip(_DROPLET, typical / 50, typical / 10)))
    # Filtering leaves no rows that are nearly empty, and then even the shallowest are cells.
    below = ordered[ordered < floor]
    crowded = 2 * len(below) > len(ordered) and np.median(below) < _DROPLET
    return float(floor) if not len(below) or crowded or np.percentile(below, 10) < _NEARLY_EMPTY else 1.0


def default_reference_depth(totals: np.ndarray) -> float:
    """Return a depth that 90% of cells reach, and of which 98% have the two thirds that keep them unbiased."""
    lowest, low = np.percentile(totals[totals >= depth_floor(totals)], [2, 10])
    return float(np.round(min(low, 1.5 * lowest)))


def review_reference(totals: np.ndarray, reference: float) -> str:
    """Warn of a reference that many cells fall far short of, and return what the log should say of it."""
    real = totals[totals >= depth_floor(totals)]
    if (short := np.mean(real * UNBIASED_RATIO < reference)) > NOTABLE_SHARE:
        messages.warn(
            f"{short:.0%} of the cells have under half the reference depth of {reference:,.0f} UMIs, so their log "
            f"counts come out too low and make false markers. `reference_depth={default_reference_depth(totals):.0f}` "
            "would serve these cells; for a projection, give it to the reference's fit."
        )
    text = f"log counts at {reference:,.0f} UMIs"
    if reference * FAR_BELOW >= np.median(real):
        return text
    return (
        f"{text} (far below the median of {np.median(real):,.0f}, which blurs close cell types: cluster on the "
        "embedding from `nv.tl.nbvcp(adata, n_factors=30)`)"
    )

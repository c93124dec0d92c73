"""The rules that choose a depth floor and a reference depth from the cells' totals."""

import numpy as np

_DEEPEST_CELLS = 50  # are capped at their median, so that one huge count cannot pass for the typical cell


def depth_floor(totals: np.ndarray) -> float:
    """Return the total below which a barcode is taken to be near-empty and has no say in scales or references."""
    ordered = np.sort(totals[totals > 0]).astype(float)
    ordered = np.minimum(ordered, np.median(ordered[-_DEEPEST_CELLS:]))
    # The cell that holds the median molecule is a real one, however many barcodes there are.
    molecules = np.cumsum(ordered)
    typical = ordered[np.searchsorted(molecules, molecules[-1] / 2)]
    # Empty droplets hold up to about 100 UMIs; more in deep data, and fewer in shallow data.
    return float(max(1, np.floor(np.clip(100, typical / 50, typical / 10))))


def default_reference_depth(totals: np.ndarray) -> float:
    """Return a depth that 90% of cells reach, and of which 98% have the two thirds that keep them unbiased."""
    lowest, low = np.percentile(totals[totals >= depth_floor(totals)], [2, 10])
    return float(np.round(min(low, 1.5 * lowest)))

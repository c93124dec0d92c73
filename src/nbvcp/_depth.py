"""The rules that choose a depth floor and a reference depth from the cells' totals."""

import numpy as np


def depth_floor(totals: np.ndarray) -> float:
    """Return the total below which a barcode is taken to be near-empty and has no say in scales or references."""
    ordered = np.sort(totals[totals > 0]).astype(float)
    # The cell that holds the median molecule is a real one, however many barcodes there are.
    # Capping the deepest few keeps one huge count from holding it.
    ordered = np.minimum(ordered, np.median(ordered[-50:]))
    molecules = np.cumsum(ordered)
    typical = ordered[np.searchsorted(molecules, molecules[-1] / 2)]
    return float(max(1, np.floor(min(typical / 10, max(100, typical / 50)))))


def default_reference_depth(totals: np.ndarray) -> float:
    """Return a depth that most cells reach, and that hardly any cell falls far short of."""
    lowest, low = np.percentile(totals[totals >= depth_floor(totals)], [2, 10])
    return float(np.round(min(low, 1.5 * lowest)))

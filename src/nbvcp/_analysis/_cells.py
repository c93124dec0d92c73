"""Which rows are cells, in what is reported of each sample."""

import numpy as np

from .._normalise._reference import depth_floor

_FAR_UNDER_THE_FLOOR = 5  # times; empty droplets typically are, and a failed sample's cells are not


def cells_of_samples(totals: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Mark the cells. Leaving out shallow ones would flatter a sample, so only clear barcodes are left out.

    Each sample is judged alone, since beside deep ones a failed sample would look like barcodes.
    """
    is_cell = totals > 0
    ends = np.bincount(sample).cumsum()
    for rows in np.split(np.argsort(sample), ends[:-1]):
        if not is_cell[rows].any():
            continue
        floor = depth_floor(totals[rows])
        under_floor = rows[is_cell[rows] & (totals[rows] < floor)]
        if len(under_floor) and np.median(totals[under_floor]) * _FAR_UNDER_THE_FLOOR < floor:
            is_cell[under_floor] = False
    return is_cell

"""Groups of batches that share most of their bias, as the samples of one kit or site do.

They are found from the translations, which all cell types have in common. Batches that merely share a type or a state
therefore form no group.
"""

import numpy as np
from scipy.cluster import hierarchy

# The distance between groups, over that within them. Unrelated donors reach 1.3, and kits and conditions 4 or more.
_LEAST_CONTRAST = 1.5


def groups_of_batches(shifts: np.ndarray) -> np.ndarray | None:
    """Return each batch's group, given their weighted translations, or `None` if they do not fall into groups."""
    n_batches = len(shifts)
    if n_batches < 3:
        return None
    tree = hierarchy.linkage(shifts, method="average")
    heights = hierarchy.maxdists(tree)
    # One pair of replicates does not make groups of all the rest, so half of the merges must lie below the cut.
    heights = heights[n_batches // 2 - 1 :]
    contrast = heights[1:] / (heights[:-1] + 1e-12)
    if contrast.max() < _LEAST_CONTRAST:
        return None
    return hierarchy.fcluster(tree, heights[contrast.argmax()], criterion="distance")

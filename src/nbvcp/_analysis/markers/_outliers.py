"""Keeping one stray count from hiding a difference that the other cells show."""

import numpy as np

from ._sums import LARGEST_ORDINARY, OUTLIER_SHARE, Sums


def leading_strays(strays: np.ndarray) -> np.ndarray:
    """Keep each gene's largest count in the two groups that have the largest, which serve for any group's rest.

    Rows are of group, gene, count and total. They come back ordered by gene, with the larger count first.
    """
    strays = strays[np.lexsort((-strays[:, 3], -strays[:, 2], strays[:, 1]))]
    first = _first_of_each_gene(strays)
    others = strays[strays[:, 0] != strays[first, 0][np.cumsum(first) - 1]]
    both = np.concatenate([strays[first], others[_first_of_each_gene(others)]])
    return both[np.argsort(both[:, 1], kind="stable")]


def tamed(side: Sums, strays: np.ndarray) -> Sums:
    """Lower each gene's largest count, if it dwarfs the others of its side. `strays` are ordered as above.

    The limit grows with the number of cells, so what is taken away never outgrows the mean's standard error.
    """
    _, gene, count, total = strays[_first_of_each_gene(strays)].T
    count = count.astype(float)
    others = side.u[gene] - count
    their_squares = side.uu[gene] - count**2
    # Σu² / Σu is the count in which a typical molecule comes. A deep cell may have more.
    typical = (their_squares + 1) / (others + 1) * np.maximum(total * side.x / side.xx, 1)
    limit = np.maximum(LARGEST_ORDINARY * typical, np.sqrt(their_squares * OUTLIER_SHARE / (1 - OUTLIER_SHARE)))
    kept = np.minimum(count, limit)
    u = side.u.copy()
    uu = side.uu.copy()
    ux = side.ux.copy()
    u[gene] = others + kept
    uu[gene] = their_squares + kept**2
    ux[gene] = ux[gene] - (count - kept) * total
    return side._replace(u=u, uu=uu, ux=ux)


def _first_of_each_gene(strays: np.ndarray) -> np.ndarray:
    return np.diff(strays[:, 1], prepend=-1) > 0

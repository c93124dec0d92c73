"""Keeping one stray count from hiding a difference that the other cells show."""

import numpy as np

from ._sums import LARGEST_ORDINARY, OUTLIER_SHARE, Sums


def leading_spikes(spikes: np.ndarray) -> np.ndarray:
    """Keep each gene's largest count in the two groups that have the largest, which serve for any group's rest.

    Rows are of group, gene, count and total. They come back ordered by gene, with the larger count first.
    """
    spikes = spikes[np.lexsort((-spikes[:, 3], -spikes[:, 2], spikes[:, 1]))]
    first = _first_of_each_gene(spikes)
    others = spikes[spikes[:, 0] != spikes[first, 0][np.cumsum(first) - 1]]
    both = np.concatenate([spikes[first], others[_first_of_each_gene(others)]])
    return both[np.argsort(both[:, 1], kind="stable")]


def tamed(side: Sums, spikes: np.ndarray) -> Sums:
    """Lower each gene's largest count, if it dwarfs the others of its side. `spikes` are ordered as above.

    The limit grows with the number of cells, so what is taken away never outgrows the mean's standard error.
    """
    _, gene, count, total = spikes[_first_of_each_gene(spikes)].T
    count = count.astype(float)
    others, their_squares = side.u[gene] - count, side.uu[gene] - count**2
    # Σu² / Σu is the count in which a typical molecule comes. A deep cell may have more.
    typical = (their_squares + 1) / (others + 1) * np.maximum(total * side.x / side.xx, 1)
    limit = np.maximum(LARGEST_ORDINARY * typical, np.sqrt(their_squares * OUTLIER_SHARE / (1 - OUTLIER_SHARE)))
    kept, u, uu, ux = np.minimum(count, limit), side.u.copy(), side.uu.copy(), side.ux.copy()
    u[gene], uu[gene], ux[gene] = others + kept, their_squares + kept**2, ux[gene] - (count - kept) * total
    return side._replace(u=u, uu=uu, ux=ux)


def _first_of_each_gene(spikes: np.ndarray) -> np.ndarray:
    return np.diff(spikes[:, 1], prepend=-1) > 0

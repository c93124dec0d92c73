"""Keeping one outlying count from hiding a difference that the other cells show, by Winsorising it.

Without this, about a tenth fewer markers are found in real cells.
"""

from typing import NamedTuple

import numpy as np

from ._sums import Sums

# An outlier is over this many times a typical count, which is at least 1. Lower counts are ordinary in rare genes.
LARGEST_ORDINARY = 3
# It also has over this share of the gene's sum of squares. With less, it widens the standard error by under an eighth.
OUTLIER_SHARE = 0.2


class Suspects(NamedTuple):
    """A table of the counts that may be outliers."""

    unit: np.ndarray
    gene: np.ndarray
    u: np.ndarray  # the count
    x: np.ndarray  # the total of its cell

    def of_rows(self, rows: np.ndarray | slice) -> Suspects:
        return Suspects(*(column[rows] for column in self))

    def by_unit(self) -> Suspects:
        """Order the rows by unit, and within each as `by_gene` does."""
        return self.of_rows(np.lexsort((-self.x, -self.u, self.gene, self.unit)))

    def by_gene(self) -> Suspects:
        """Order the rows by gene, with the largest count first."""
        return self.of_rows(np.lexsort((-self.x, -self.u, self.gene)))

    def starts_gene(self) -> np.ndarray:
        """Mark each gene's first row, in a table that is ordered by gene."""
        return np.diff(self.gene, prepend=-1) > 0

    def leading(self) -> Suspects:
        """Keep each gene's largest count, and its largest in another unit, which serve for any group's rest."""
        ordered = self.by_gene()
        is_largest = ordered.starts_gene()
        number_of_gene = np.cumsum(is_largest) - 1
        unit_of_largest = ordered.unit[is_largest][number_of_gene]
        elsewhere = np.flatnonzero(ordered.unit != unit_of_largest)
        runners_up = elsewhere[ordered.of_rows(elsewhere).starts_gene()]
        return ordered.of_rows(np.union1d(np.flatnonzero(is_largest), runners_up))


def winsorised(side: Sums, suspects: Suspects) -> Sums:
    """Lower each gene's largest count, if it dwarfs the others of its side. `suspects` are ordered `by_gene`.

    The limit grows with the number of cells, so what is taken away never outgrows the mean's standard error.
    """
    _, gene, count, total = suspects.of_rows(suspects.starts_gene())
    others = side.u[gene] - count
    their_squares = side.uu[gene] - count**2
    # Σu² / Σu is the count in which a typical molecule comes. A deep cell may have more.
    relative_depth = np.maximum(total * side.x / side.xx, 1)
    typical = (their_squares + 1) / (others + 1) * relative_depth
    at_outlier_share = np.sqrt(their_squares * OUTLIER_SHARE / (1 - OUTLIER_SHARE))
    limit = np.maximum(LARGEST_ORDINARY * typical, at_outlier_share)
    kept = np.minimum(count, limit)

    u = side.u.copy()
    uu = side.uu.copy()
    ux = side.ux.copy()
    u[gene] = others + kept
    uu[gene] = their_squares + kept**2
    ux[gene] -= (count - kept) * total
    return side._replace(u=u, uu=uu, ux=ux)

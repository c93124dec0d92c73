"""Noticing genes that a sample was never counted for, which an outer join fills with zeros."""

import numpy as np

from ._sums import Sums

_WELL_EXPRESSED = 30  # the molecules that the other rows lead one to expect; chance alone then leaves no zero
_LOW_SHARE = 0.1  # of what was expected; a gene with less is turned down
_LOW_COUNT = 10  # and so is one with fewer molecules than this
_EXCESS = 1.5  # absent genes for each low one. Sorted cell types reach 1, and a join of 5% of the genes starts at 2.
# More than the genes of the Y chromosome and the deletions that tell real donors apart.
_LEAST_NUMBER = 10
_LEAST_SHARE = 0.01


def absent_genes(sums: Sums, genes: np.ndarray) -> np.ndarray:
    """Count the well-expressed `genes` that are exactly zero in each row of `sums`; 0 if biology can explain them.

    Where cells turn genes off, ambient RNA and doublets leave most of those genes a few molecules. A join leaves none.
    """
    counts = sums.u[:, genes]
    counts_of_others = counts.sum(0) - counts
    totals_of_others = sums.x.sum() - sums.x
    expected = counts_of_others * sums.x / totals_of_others / sums.reads_per_molecule()
    well_expressed = expected >= _WELL_EXPRESSED
    n_absent = (well_expressed & (counts == 0)).sum(1)
    is_low = (counts > 0) & (counts < np.maximum(_LOW_SHARE * expected, _LOW_COUNT))
    n_low = (well_expressed & is_low).sum(1)
    many = n_absent >= np.maximum(_LEAST_NUMBER, _LEAST_SHARE * well_expressed.sum(1))
    more_than_biology = n_absent > _EXCESS * n_low
    return np.where(many & more_than_biology, n_absent, 0)

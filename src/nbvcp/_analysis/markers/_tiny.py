"""Finding the samples whose few cells could all be mislabelled.

A regression gives each pseudobulk nearly the same say on a variable gene, whatever its size. So three monocytes that
pass for a donor's T cells would decide the fold change of every monocyte gene.
"""

import numpy as np
from scipy import special

from ._sums import Sums

LEAST_CELLS = 4  # fewer say too little of their own variance
_SMALL = 0.5  # of its side's median cells; in a rare type a few are ordinary, and leaving them out costs hits
_ORDINARY_MISFIT = 1.4  # times the median pseudobulk's; small ones of the right cell type reach about this
_MOST_GENES = 2000  # rarer ones tell little of a few cells
# Rough dispersions, which keep the most abundant genes from deciding. They cancel out of the ratio of misfits.
_BETWEEN_SAMPLES = 0.05
_BETWEEN_CELLS = 1.0


def tiny_pseudobulks(sums: Sums, in_group: np.ndarray, genes: np.ndarray) -> np.ndarray:
    """Mark those with too few cells for their misfit: under 4 if it is ordinary, under 16 if it is twice that.

    The misfit is taken over thousands of `genes`, so that no gene's own test depends on it. A pseudobulk with as many
    cells as the median on its side is a replicate like the others, however odd.
    """
    cells = sums.cells[:, 0]
    median = np.where(in_group, np.median(cells[in_group]), np.median(cells[~in_group]))
    trusted_cells = cells / _relative_misfit(sums, in_group, genes) ** 2
    return (cells < median) & (trusted_cells < LEAST_CELLS) & (trusted_cells <= _SMALL * median)


def _relative_misfit(sums: Sums, in_group: np.ndarray, genes: np.ndarray) -> np.ndarray:
    """Return each row's negative binomial deviance from its side's profile, over an ordinary one; at least 1."""
    molecules = np.where(genes, sums.u.sum(0), 0)
    n_genes = min(_MOST_GENES, genes.sum())
    abundant = np.argsort(-molecules, kind="stable")[:n_genes]
    deviance = np.empty(len(in_group))
    for side in (in_group, ~in_group):
        counts = sums.u[:, abundant][side]
        means = (counts.sum(0) + 0.5) * sums.x[side] / sums.x[side].sum()
        r = 1 / (_BETWEEN_SAMPLES + _BETWEEN_CELLS / sums.cells[side])
        deviance[side] = 2 * (special.kl_div(counts, means) - special.kl_div(counts + r, means + r)).sum(1)
    ordinary = max(_ORDINARY_MISFIT * np.median(deviance), 1)
    return np.maximum(deviance / ordinary, 1)

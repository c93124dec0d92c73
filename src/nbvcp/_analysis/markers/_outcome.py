"""What the marker test is asked about the genes, and what it finds in one comparison."""

from typing import NamedTuple

import numpy as np

from ._ambient import Ambient
from ._contrast import Contrast
from ._replicates import Replicates


class Genes(NamedTuple):
    """Masks."""

    reported: np.ndarray
    counted: np.ndarray  # in the cells' totals; what is shared across genes is learnt from these
    show_composition: bool  # whether those are enough to tell what most genes do


class Absence(NamedTuple):
    """Cells that lack many well-expressed genes altogether."""

    in_group: bool
    sample: int | None  # None for the whole side
    n_genes: int


class Expression(NamedTuple):
    """What one side shows of each gene, at the equal depth."""

    mean: np.ndarray
    detected: np.ndarray  # the share of its cells


class Outcome(NamedTuple):
    """One comparison's results. Arrays are of the reported genes."""

    contrast: Contrast
    pvals: np.ndarray
    pvals_adj: np.ndarray
    group: Expression
    reference: Expression
    equal_depth: float
    offset: float  # the natural log of the change in share that counted as none
    n_replicates: tuple[int, int]  # the group's and the reference's
    absences: list[Absence]
    ambient: Ambient | None = None
    replicates: Replicates | None = None  # those that were planned, less any tiny samples

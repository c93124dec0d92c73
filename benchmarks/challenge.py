"""Cells that differ in depth and in nothing else: a fifth of the molecules is held out, and some cells lose more."""

from typing import NamedTuple

import numpy as np
from data import random_cells, thin
from scipy import sparse


class Design(NamedTuple):
    share_of_cells: float  # that are thinned
    kept: float  # of their molecules


DESIGNS = {"half": Design(0.5, 0.25), "minority": Design(0.15, 0.2)}
HELD_OUT = 0.2


class Challenge(NamedTuple):
    counts: sparse.csr_matrix  # what the methods see
    before: sparse.csr_matrix  # the same, before some cells were thinned
    held_out: sparse.csr_matrix
    thinned: np.ndarray


def make_challenge(counts, design, seed):
    rng = np.random.default_rng(seed)
    n_cells = counts.shape[0]
    before = thin(counts, 1 - HELD_OUT, rng)
    thinned = random_cells(n_cells, design.share_of_cells * n_cells, rng)
    seen = thin(before, np.where(thinned, design.kept, 1), rng)
    return Challenge(seen, before, counts - before, thinned)

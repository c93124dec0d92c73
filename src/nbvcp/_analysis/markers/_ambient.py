"""How much of a cell type's counts could be ambient RNA from the other cell types of the same samples.

A type's own RNA in the soup is left aside: it has the type's own profile, and so makes no false difference.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from ._sums import Sums

_CONFIDENCE = 0.95  # of the limit that one gene sets
_DOUBTED_GENES = 4  # the lowest limits are passed over, since by chance or by nature some genes are rarer in the soup
# A looser bound means that the other types have no genes of their own, as with subtypes. It then says nothing.
_MOST_CONTAMINATION = 0.25
# Ambient RNA explains a change if it could be this much of it. Without that part, a typical hit would be none.
_EXPLAINING_SHARE = 1 / 3


class Ambient(NamedTuple):
    """For each gene."""

    share: np.ndarray  # the most that could be ambient, on the side where that is more; NaN if there is no bound
    explains: np.ndarray  # whether it could explain the change


def ambient_shares(own: Sums, others: Sums, genes: np.ndarray) -> np.ndarray:
    """Bound the ambient share of each gene on one side, from the type's sums and the `others` of the same samples.

    The soup cannot have brought more of any gene than the type shows, so the `genes` that it shows least of, for what
    the soup holds, limit the contamination.
    """
    no_bound = np.full(own.u.shape[1], np.nan)
    if not others.x.any():
        return no_bound
    soup = (own.x / (own.x + others.x) * others.u).sum(0)  # if all the type's molecules were ambient
    observed = own.u.sum(0)
    telling = genes & (soup > 0)
    if telling.sum() <= _DOUBTED_GENES:
        return no_bound
    highest_mean = special.gammaincinv(observed[telling] + 1, _CONFIDENCE)  # exact, for a Poisson count
    limits = highest_mean / soup[telling]
    contamination = np.partition(limits, _DOUBTED_GENES)[_DOUBTED_GENES]
    ambient = contamination * soup
    if ambient[genes].sum() > _MOST_CONTAMINATION * observed[genes].sum():
        return no_bound
    share = np.minimum(ambient / np.maximum(observed, 1), 1)
    return np.where(observed > 0, share, 0)


def ambient_in_change(change: np.ndarray, in_group: np.ndarray, in_reference: np.ndarray) -> Ambient:
    """Compare the difference between the sides' ambient parts with their whole difference."""
    on_higher = np.where(change > 0, in_group, in_reference)
    on_lower = np.where(change > 0, in_reference, in_group)
    lower_rate = np.exp(-np.abs(change))  # with the higher side's at 1
    whole_difference = 1 - lower_rate
    ambient_difference = on_higher - np.nan_to_num(on_lower) * lower_rate
    explains = ambient_difference > _EXPLAINING_SHARE * whole_difference
    return Ambient(np.fmax(in_group, in_reference), explains & (change != 0))

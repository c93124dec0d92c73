"""What users must be told of a correction."""

from collections.abc import Sequence

import numpy as np

from ._families import LEAST_CELLS
from ._map import BatchMap

_MOST_NAMED = 8  # in one warning, which should fit on a few lines


def remarks(batch_map: BatchMap, names: Sequence[str], first: int = 0) -> list[str]:
    """Describe what was not corrected, or on weak grounds, among the batches from number `first` on."""
    if len(names) < 2:
        return []
    family = batch_map.family
    concerned = np.arange(len(names)) >= first
    found = []
    tiny = concerned & (family < 0)
    if tiny.any():
        found.append(
            f"Batches of under {LEAST_CELLS} cells cannot be matched, and stay in place: {_list(names, tiny)}."
        )
    large_enough = family >= 0
    unmatched = concerned & large_enough & ~batch_map.matched
    if unmatched.any() and large_enough.sum() > 1:
        found.append(
            f"These batches match no other, and stay in place: {_list(names, unmatched)}. They seem to hold cell types "
            "or states of their own, as a sorted lane does."
        )
    groups = np.unique(family[batch_map.matched])
    if len(groups) > 1 and np.isin(groups[1:], family[concerned]).any():
        listed = "; ".join(_list(names, family == number) for number in groups[:_MOST_NAMED])
        found.append(f"The batches form {len(groups)} groups that match only within themselves: {listed}.")
    weak = concerned & batch_map.one_population
    if weak.any():
        found.append(
            f"These batches were merged with others on a single population: {_list(names, weak)}. There a batch cannot "
            "be told from a state, so any real difference between them is gone from the embedding too."
        )
    return found


def _list(names: Sequence[str], chosen: np.ndarray) -> str:
    listed = [repr(names[number]) for number in np.flatnonzero(chosen).tolist()]
    more = f" and {len(listed) - _MOST_NAMED:,} more" if len(listed) > _MOST_NAMED else ""
    return ", ".join(listed[:_MOST_NAMED]) + more

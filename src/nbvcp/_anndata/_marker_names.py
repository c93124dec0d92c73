"""The names of comparisons, which are the fields of Scanpy's record arrays and the labels that its plots look for."""

from collections.abc import Sequence
from itertools import count, product

import numpy as np
import pandas as pd

from .._analysis.markers import Design
from . import _reading as read

Label = str | int | float
Selection = Label | Sequence[Label]


def comparison_names(design: Design) -> np.ndarray:
    """Return a different name for each stratum × group. None has a colon, which Zarr 2 refuses in a field's name."""
    pairs = product(design.strata.names, design.groups.names)
    wanted = [f"{stratum} | {group}" if design.nested else group for stratum, group in pairs]
    reserved = set(wanted)
    names: dict[str, None] = {}  # an ordered set
    for wish in wanted:
        plain = name = wish.replace(":", "_")
        numbers = count(2)
        while name in names or (name != wish and name in reserved):
            name = f"{plain} ({next(numbers)})"
        names[name] = None
    return np.array(list(names), dtype=object).reshape(design.shape[:2])


def text_labels(design: Design) -> pd.Categorical:
    """Return each cell's group under the name that it has in the results."""
    codes = design.strata.codes * design.shape[1] + design.groups.codes
    for labels in (design.strata, design.groups):
        unlabelled = np.array([name == read.UNLABELLED for name in labels.names])
        codes[unlabelled[labels.codes]] = -1
    return pd.Categorical.from_codes(codes, comparison_names(design).ravel()).remove_unused_categories()


def as_text(selection: Selection, known: Sequence[str]) -> list[str]:
    """Spell labels as `known` does, where a whole number may be 1 or 1.0."""
    spellings = {f"{name}.0": name for name in known if name.lstrip("-").isdecimal()} | {name: name for name in known}
    return [spellings.get(str(label), str(label)) for label in np.atleast_1d(selection)]

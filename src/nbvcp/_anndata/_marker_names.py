"""The names of comparisons, which are the fields of Scanpy's record arrays and the labels that its plots look for."""

from collections.abc import Sequence
from itertools import count, product
from typing import Any

import numpy as np
import pandas as pd

from .._analysis.markers import Design
from .._models import Labels
from . import _reading as read

type Label = str | int | float
type Selection = Label | Sequence[Label]
type Entry = dict[str, Any]  # the results in `uns`: record arrays, tables and parameters


def comparison_names(design: Design) -> np.ndarray:
    """Return a different name for each stratum × group. None has a colon, which some file formats refuse."""
    pairs = product(design.strata.names, design.groups.names)
    wanted = [f"{stratum} | {group}" if design.nested else group for stratum, group in pairs]
    reserved = set(wanted)
    names: dict[str, None] = {}  # an ordered set
    for wish in wanted:
        plain = wish.replace(":", "_")
        numbers = count(2)
        name = plain
        # A name that had to change gives way to any label that has it by right.
        while name in names or (name != wish and name in reserved):
            name = f"{plain} ({next(numbers)})"
        names[name] = None
    return np.array(list(names), dtype=object).reshape(design.shape.strata, design.shape.groups)


def text_labels(design: Design) -> pd.Categorical:
    """Return each cell's group under the name that it has in the results."""
    codes = design.strata.codes * design.shape.groups + design.groups.codes
    codes[is_unlabelled(design.strata) | is_unlabelled(design.groups)] = -1
    names = comparison_names(design).ravel()
    if design.reference is not None and not design.nested:
        # It is no field, and Scanpy's violins look for it under the label in `params["reference"]`.
        names[design.reference] = design.groups.names[design.reference]
    return pd.Categorical.from_codes(codes, names).remove_unused_categories()


def is_unlabelled(labels: Labels) -> np.ndarray:
    """Mark the cells that have no value in the column."""
    if read.UNLABELLED not in labels.names:
        return np.zeros(len(labels.codes), dtype=bool)
    return labels.codes == labels.names.index(read.UNLABELLED)


def as_list(names: str | Sequence[str] | None) -> list[str]:
    """Accept one name, several or none."""
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(names)


def as_text(selection: Selection, known: Sequence[str]) -> list[str]:
    """Spell labels as `known` does, where a whole number may be 1 or 1.0."""
    whole_numbers = [name for name in known if name.lstrip("-").isdecimal()]
    spellings = {f"{name}.0": name for name in whole_numbers}
    labels = [str(label) for label in np.atleast_1d(selection)]
    return [label if label in known else spellings.get(label, label) for label in labels]

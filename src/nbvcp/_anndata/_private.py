"""An owner's private values, as the columns of one float64 array in `obsm` and one in `varm`.

    obsm:  the array's mark | FIXED["obs"] | the model's fields | the marks of the owner's keys
    varm:  the array's mark | FIXED["var"] | the model's fields

A mark is a 32-bit hash of a key. Floats hold it exactly, and R reads them.
"""

from typing import Any, TypedDict
from zlib import crc32

import numpy as np
import pandas as pd
from anndata import AnnData

from ._commit import Key, Values
from ._schema import PRIVATE

# These must be found without `uns`, which `concat` drops. Their order is part of the format.
FIXED = {
    "obs": (
        "marks_sum",  # tells apart the rows that list different keys
        "fit_id",
        "seed",
        "spot_check",
        "gene_set",
        "masked",
        "estimated",
        "source",
        "x_total",
        "x_source",
    ),
    "var": ("gene_id", "gene_seed"),
}
_FIRST_FIXED = 1  # after the array's mark


class Span(TypedDict):
    """The columns of one of the model's fields."""

    start: int
    width: int  # 0 for a vector
    dtype: str


type Layout = dict[str, Span]  # kept in `uns[key]["private"]`


def mark(key: tuple[str, str | None]) -> int:
    """Return a number that stands for a key, since the arrays cannot hold names."""
    attribute, name = key
    return crc32(f"{attribute}/{name}".encode())


def array_key(owner: str, axis: str) -> Key:
    """Return the key of the owner's array for "obs" or "var"."""
    return f"{axis}m", "_" + owner.replace("/", "_")


def find_array(adata: AnnData, owner: str, axis: str) -> np.ndarray | None:
    """Return the owner's array, unless it is absent or something else bears its name."""
    attribute, name = array_key(owner, axis)
    array = np.asarray(getattr(adata, attribute).get(name))
    if array.ndim != 2 or array.dtype != float or array.shape[1] < _end_of_fixed(axis):
        return None
    is_marked = array[:, 0] == mark((attribute, name))
    return array if is_marked.any() or len(array) == 0 else None


def marks_in(array: np.ndarray) -> set[float]:
    """Return the marks that any cell has. Concatenated objects bring one list each."""
    sums = array[:, _FIRST_FIXED + FIXED["obs"].index("marks_sum")]
    first_of_each = ~pd.Index(sums).duplicated()
    # Without `uns` the model's fields cannot be told from the marks, but their values are no key's hash.
    return set(array[first_of_each, _end_of_fixed("obs") :].ravel().tolist())


def pack(owner: str, axis: str, n_rows: int, values: Values, marks: list[int]) -> tuple[np.ndarray, Layout]:
    """Rule 4. Return the array of the `values` that are private to this axis, and the layout of the model's fields."""
    fields = private_fields(values, axis)
    layout: Layout = {}
    end = _end_of_fixed(axis)
    for name in sorted(fields.keys() - set(FIXED[axis])):
        width = fields[name].shape[1] if fields[name].ndim == 2 else 0
        layout[name] = Span(start=end, width=width, dtype=fields[name].dtype.name)
        end += max(width, 1)

    fields["marks_sum"] = sum(marks)
    array = np.empty((n_rows, end + len(marks)))
    array[:, 0] = mark(array_key(owner, axis))
    for position, name in enumerate(FIXED[axis], _FIRST_FIXED):
        array[:, position] = fields.get(name, np.nan)
    for name, span in layout.items():
        array[:, _columns(span)] = fields[name]
    array[:, end:] = marks
    return array, layout


def unpack(array: np.ndarray, axis: str, layout: Layout) -> dict[Key, np.ndarray]:
    """Return the fields that the array has. Rows that an outer join has added are NaN."""
    fields = {name: array[:, position].copy() for position, name in enumerate(FIXED[axis], _FIRST_FIXED)}
    for name, span in layout.items():
        if _is_readable(span, array):
            values = array[:, _columns(span)]
            fields[name] = values.astype(float if np.isnan(values).any() else span["dtype"])
    return {(PRIVATE[axis], name): values for name, values in fields.items() if not np.isnan(values).all()}


def private_fields(values: Values, axis: str) -> dict[str, Any]:
    """Return, by name, the `values` that go into the array of this axis."""
    of_axis = {name: value for (attribute, name), value in values.items() if attribute == PRIVATE[axis]}
    return {name: value for name, value in of_axis.items() if value is not None}


def _end_of_fixed(axis: str) -> int:
    return _FIRST_FIXED + len(FIXED[axis])


def _is_readable(span: Span, array: np.ndarray) -> bool:
    """Tell whether `concat` has spared a field. It may drop part of a span, and cuts arrays to the narrowest."""
    if span.keys() != Span.__required_keys__:
        return False
    return span["start"] + max(span["width"], 1) <= array.shape[1]


def _columns(span: Span) -> int | slice:
    start = int(span["start"])  # R may have made it a float
    width = int(span["width"])
    return slice(start, start + width) if width else start

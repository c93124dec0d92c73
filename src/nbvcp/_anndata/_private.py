"""An owner's private values, as the columns of one float64 array in `obsm` and one in `varm`.

Each array has the mark of its own name, then the fixed columns, then the model's, whose layout is in `uns`. The
cells' array ends in the marks of the owner's keys. Floats hold 32-bit hashes exactly, and R reads them.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias
from zlib import crc32

import numpy as np
import pandas as pd
from anndata import AnnData

from ._commit import Key
from ._schema import PRIVATE

Layout: TypeAlias = dict[str, dict[str, Any]]  # each field's first column, width (0 for a vector) and dtype

# These must be found without `uns`, which `concat` drops. Their order is part of the format.
FIXED = {
    "obs": (
        "marks_sum",  # tells apart the rows that list different keys
        "fit_id",
        "seed",
        "spot_check",
        "gene_set",
        "masked",  # whether some features were left out of the totals
        "estimated",
        "source",  # the mark of the layer that was summed
        "x_total",
        "x_source",
    ),
    "var": ("gene_id", "gene_seed"),
}


def mark(key: tuple[str, str | None]) -> int:
    """Return a number that stands for a key, since the arrays cannot hold names."""
    return crc32(f"{key[0]}/{key[1]}".encode())


def array_key(owner: str, axis: str) -> Key:
    """Return the key of the owner's array for "obs" or "var"."""
    return f"{axis}m", "_" + owner.replace("/", "_")


def find_array(adata: AnnData, owner: str, axis: str) -> np.ndarray | None:
    """Return the owner's array, unless it is absent or something else bears its name."""
    attribute, name = key = array_key(owner, axis)
    array = np.asarray(getattr(adata, attribute).get(name))
    shaped = array.ndim == 2 and array.dtype == float and array.shape[1] > len(FIXED[axis])
    return array if shaped and (not len(array) or (array[:, 0] == mark(key)).any()) else None


def marks_in(array: np.ndarray) -> set[float]:
    """Return the marks that any cell has. Concatenated objects bring one list each."""
    first_of_each = ~pd.Index(array[:, 1 + FIXED["obs"].index("marks_sum")]).duplicated()
    return set(array[first_of_each, 1 + len(FIXED["obs"]) :].ravel().tolist())


def unpack(array: np.ndarray, axis: str, layout: Layout) -> dict[Key, np.ndarray]:
    """Return the fields that the array has. Rows that an outer join has added are NaN."""
    fields = {name: array[:, 1 + i].copy() for i, name in enumerate(FIXED[axis])}
    for name, place in layout.items():
        start, width = int(place["start"]), int(place["width"])
        if start + max(width, 1) <= array.shape[1]:  # an inner join cuts arrays to the narrowest
            values = array[:, start : start + width] if width else array[:, start]
            fields[name] = values.astype(float if np.isnan(values).any() else place["dtype"])
    return {(PRIVATE[axis], name): values for name, values in fields.items() if not np.isnan(values).all()}


def pack(owner: str, axis: str, n_rows: int, values: Mapping[Key, Any], marks: list[int]) -> tuple[np.ndarray, Layout]:
    """Return the array of those `values` that are private to this axis, and its layout. A fixed one may be a scalar."""
    fields = {name: value for (place, name), value in values.items() if place == PRIVATE[axis] and value is not None}
    fields["marks_sum"] = sum(marks)
    fixed = [fields.get(name, np.nan) for name in FIXED[axis]]
    layout: Layout = {}
    end = 1 + len(fixed)
    for name in sorted(fields.keys() - {*FIXED[axis], "marks_sum"}):
        width = fields[name].shape[1] if fields[name].ndim == 2 else 0
        layout[name] = {"start": end, "width": width, "dtype": fields[name].dtype.name}
        end += max(width, 1)

    array = np.empty((n_rows, end + len(marks)))
    for i, value in enumerate([mark(array_key(owner, axis)), *fixed]):
        array[:, i] = value
    for name, place in layout.items():
        columns = np.column_stack([fields[name]])
        array[:, place["start"] : place["start"] + columns.shape[1]] = columns
    array[:, end:] = marks
    return array, layout

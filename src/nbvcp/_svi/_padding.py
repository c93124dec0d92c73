"""Lengthening a model's data to a few sizes, so that another data set reuses the compiled code."""

from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from ._program import Params

Data = TypeVar("Data", bound=Any)  # a model's named tuple, with the guide's first parameters in `start`

_LEAST_WORK = 4096  # items × cost; a step on fewer is no faster
_CHEAP_WORK = 2**16  # below this many items × cost, doubling the padding costs less than compiling again


class Axis(NamedTuple):
    """The fields of a model's data, or of its `start`, whose last axis is the same."""

    size: int  # after padding
    weights: tuple[str, ...]  # padded with zeros, so that the padding adds nothing to any sum
    others: tuple[str, ...]


def padded(data: Data, *axes: Axis) -> Data:
    """Lengthen each axis. A field may hold several arrays; numbers and `None` stay as they are."""
    fields = data._asdict()
    start = dict(data.start)
    for axis in axes:
        for name in (*axis.weights, *axis.others):
            lengthen = partial(pad, size=axis.size, zeros=name in axis.weights)
            if name in fields:
                fields[name] = jax.tree.map(lengthen, fields[name])
            elif name in start:
                start[name] = lengthen(start[name])
    return data._replace(**fields | {"start": start})


def unpadded(params: Params, start: Params) -> Params:
    """Cut fitted parameters back to the shapes that they had before padding."""
    return {name: params[name][tuple(map(slice, np.shape(first)))] for name, first in start.items()}


def padded_size(size: int, cost: int = 1) -> int:
    """Round up to a power of two, or to an eighth of one where items are many or each has a high relative `cost`."""
    power = 1 << (max(size, _LEAST_WORK // cost, 1) - 1).bit_length()
    step = power if power * cost <= _CHEAP_WORK else power // 8
    return -(-max(size, 1) // step) * step


def pad(values: np.ndarray, size: int, *, zeros: bool = False) -> np.ndarray:
    """Lengthen the last axis with zeros (for weights) or with copies of the last entry (which stay harmless)."""
    if not np.ndim(values):
        return values
    widths = [(0, 0)] * (values.ndim - 1) + [(0, size - values.shape[-1])]
    return np.pad(values, widths, mode="constant" if zeros or not values.size else "edge")

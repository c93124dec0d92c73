"""Lengthening a model's inputs to a few sizes, so that another data set reuses the compiled code."""

import math
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from ._program import Inputs, Params

_LEAST_WORK = 4096  # items × cost; a step on fewer is no faster
_CHEAP_WORK = 2**16  # below this many items × cost, doubling the padding costs less than compiling again
_SIZES_PER_POWER = 8  # above it, sizes are multiples of this fraction of the next power of two


class Axis(NamedTuple):
    """The fields of a model's inputs, or of its `start`, whose last axis is the same."""

    size: int  # after padding
    weights: tuple[str, ...]  # padded with zeros, so that the padding adds nothing to any sum
    others: tuple[str, ...]


def padded[InputsT: Inputs](inputs: InputsT, *axes: Axis) -> InputsT:
    """Lengthen each axis. A field may hold several arrays; numbers and `None` stay as they are."""
    start = dict(inputs.start)
    for axis in axes:
        for name in (*axis.weights, *axis.others):
            lengthen = partial(pad, size=axis.size, zeros=name in axis.weights)
            if hasattr(inputs, name):
                inputs = inputs._replace(**{name: jax.tree.map(lengthen, getattr(inputs, name))})
            elif name in start:
                start[name] = jax.tree.map(lengthen, start[name])
    return inputs._replace(start=start)


def unpadded(params: Params, start: Params) -> Params:
    """Cut fitted parameters back to the shapes that they had before padding."""
    cut = {}
    for name, unpadded_values in start.items():
        corner = tuple(slice(length) for length in np.shape(unpadded_values))
        cut[name] = params[name][corner]
    return cut


def padded_size(size: int, cost: int = 1) -> int:
    """Round up to a power of two, or to an eighth of one where items are many or each has a high relative `cost`."""
    size = max(size, 1)
    at_least = max(size, _LEAST_WORK // cost)
    power_of_two = 1 << (at_least - 1).bit_length()
    is_cheap = power_of_two * cost <= _CHEAP_WORK
    step = power_of_two if is_cheap else power_of_two // _SIZES_PER_POWER
    return math.ceil(size / step) * step


def pad(values: np.ndarray, size: int, *, zeros: bool = False) -> np.ndarray:
    """Lengthen the last axis with zeros (for weights) or with copies of the last entry (which stay harmless)."""
    if not np.ndim(values):
        return values
    widths = [(0, 0)] * values.ndim
    widths[-1] = (0, size - values.shape[-1])
    if zeros or not values.size:
        return np.pad(values, widths)
    return np.pad(values, widths, mode="edge")

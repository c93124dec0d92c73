"""Checks of plain arguments."""

import math
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

type Seed = int | np.random.Generator | np.random.SeedSequence | None


def positive(value: object, name: str, most: float = math.inf) -> float:
    """Check for a finite number in (0, `most`]."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and 0 < number <= most:
            return number
    limit = "" if math.isinf(most) else f" of at most {most:g}"
    raise ValueError(f"`{name}` must be a positive number{limit}, not {value!r}.")


def whole(value: object, name: str, most: float = math.inf) -> int:
    """Check for an integer in [1, `most`]."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if 1 <= number <= most:
            return number
    limit = "1 or more" if math.isinf(most) else f"from 1 to {most:,}"
    raise ValueError(f"`{name}` must be a whole number, {limit}, not {value!r}.")


def one_of(value: object, choices: tuple[str, ...], name: str) -> None:
    """Check for one of `choices`."""
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def probabilities(values: ArrayLike, size: int, name: str) -> np.ndarray:
    """Check for one probability or `size` of them, and return `size` of them."""
    array = np.asarray(values)
    numeric = array.dtype.kind in "iuf"
    right_shape = array.shape in ((), (size,))
    if numeric and right_shape and ((array >= 0) & (array <= 1)).all():
        return np.full(size, array, dtype=float)
    raise ValueError(f"`{name}` must be a probability from 0 to 1, or {size} of them.")

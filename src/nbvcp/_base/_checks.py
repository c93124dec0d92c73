"""Checks of plain arguments."""

import math
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

Seed: TypeAlias = int | np.random.Generator | np.random.SeedSequence | None


def positive(value: Any, name: str, most: float = math.inf) -> float:
    """Check for a finite number in (0, `most`]."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= most or math.isinf(value):
        limit = "" if math.isinf(most) else f" of at most {most:g}"
        raise ValueError(f"`{name}` must be a positive number{limit}, not {value!r}.")
    return float(value)


def whole(value: Any, name: str, most: float = math.inf) -> int:
    """Check for an integer in [1, `most`]."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        limit = "1 or more" if math.isinf(most) else f"from 1 to {most:,}"
        raise ValueError(f"`{name}` must be a whole number, {limit}, not {value!r}.")
    return int(value)


def one_of(value: Any, choices: tuple[str, ...], name: str) -> None:
    """Check for one of `choices`."""
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def probabilities(values: Any, size: int, name: str) -> np.ndarray:
    """Check for one probability or `size` of them, and return `size` of them."""
    values = np.asarray(values)
    if values.dtype.kind not in "iuf" or values.shape not in ((), (size,)) or not ((values >= 0) & (values <= 1)).all():
        raise ValueError(f"`{name}` must be a probability from 0 to 1, or {size} of them.")
    return np.full(size, values, dtype=float)

"""Sums over cells of a smooth function of log capture, as small products with weights on a few nodes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.polynomial import chebyshev

_SIZES = (8, 12, 16, 24, 32, 48, 64, 96, 128)  # few, since JAX compiles anew for each
# Interpolation converges at a rate that falls with the width of the range, so the nodes must grow in proportion to it.
_LEAST_NODES = 8
_NODES_PER_UNIT = 6  # of log capture
_LEAST_WIDTH = 1e-3  # keeps the range open where all cells have the same capture


@dataclass(frozen=True)
class Chebyshev:
    """Polynomial interpolation between `low` and `high`. Arguments outside are moved to the nearer end."""

    low: float | np.ndarray  # one number, or one for each cell
    high: float | np.ndarray
    size: int

    @classmethod
    def accurate(
        cls,
        low: float,
        high: float,
        terms: Callable[[np.ndarray], Iterable[tuple[np.ndarray, np.ndarray]]],
        error: float,
        at_least: int = 0,
    ) -> Chebyshev:
        """Take the fewest nodes at which the summed error stays below `error`.

        `terms(nodes)` yields functions (genes × nodes) with the weight that each gene's has in the sum.
        The two highest coefficients stand for all that were cut off, which decay geometrically.
        """
        sizes = [size for size in _SIZES if size >= at_least]
        for size in sizes:
            grid = cls(low, high, size)
            to_highest = grid._to_coefficients[-2:].T
            tails = [weight @ np.abs(values @ to_highest) for values, weight in terms(grid.nodes)]
            if sum(tail.sum() for tail in tails) <= error:
                break
        return grid

    @classmethod
    def spanning(cls, x: np.ndarray) -> Chebyshev:
        """Cover these values of log capture, with enough nodes for a count's moments to 1e-6."""
        size = _LEAST_NODES + int(_NODES_PER_UNIT * np.ptp(x))
        return cls(x.min(), x.max() + _LEAST_WIDTH, size)

    @property
    def nodes(self) -> np.ndarray:
        return self.low + (chebyshev.chebpts1(self.size) + 1) * (self.high - self.low) / 2

    def weights(self, x: np.ndarray) -> np.ndarray:
        """Return each node's weight in the interpolated value at `x`, along a new last axis."""
        return self._polynomials(x) @ self._to_coefficients

    def mean_weights(self, x: np.ndarray, probability: np.ndarray) -> np.ndarray:
        """Average the `weights` over the first axis of `x`."""
        mean_polynomials = np.einsum("nc,ncj->cj", probability, self._polynomials(x))
        return mean_polynomials @ self._to_coefficients

    def interpolant(self, values: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Turn values (cells × nodes) into a function of an array whose last axis is the cells."""
        coefficients = self._to_coefficients @ values.T
        return lambda x: chebyshev.chebval(self._unit(x), coefficients, tensor=False)

    @cached_property
    def _to_coefficients(self) -> np.ndarray:
        """The matrix that takes values at the nodes to coefficients."""
        return np.linalg.inv(chebyshev.chebvander(chebyshev.chebpts1(self.size), self.size - 1))

    def _polynomials(self, x: np.ndarray) -> np.ndarray:
        """Return each Chebyshev polynomial at `x`, along a new last axis."""
        return chebyshev.chebvander(self._unit(x), self.size - 1)

    def _unit(self, x: np.ndarray) -> np.ndarray:
        """Map the range to [-1, 1], on which the polynomials are defined."""
        return np.clip(2 * (x - self.low) / (self.high - self.low) - 1, -1, 1)

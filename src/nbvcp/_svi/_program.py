"""What a model hands to the optimiser, and the padding that lets compiled code be reused."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import ELBO

Params: TypeAlias = dict[str, Any]

_LEAST_WORK = 4096  # items × cost; a step on fewer is no faster
_CHEAP_WORK = 2**16  # below this many items × cost, doubling the padding costs less than compiling again


class Program(NamedTuple):
    """A model's mathematics. Each part takes a `data` tuple, whose `start` holds the guide's first parameters."""

    model: Callable[[Any], None]
    guide: Callable[[Any], None]
    elbo: Callable[[Callable[[Any], None], Callable[[Any], None], Any], jax.Array]  # (model, guide, data)
    natural_gradient: Callable[[Params, Params, Any], Params]  # (gradient, params, data)
    brief: bool = False  # whether all of a fit's steps take far less time than compiling one


class QuadratureELBO(ELBO):
    """A program's ELBO, taken by quadrature, so that the loss has no noise."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program

    def loss(self, rng_key: Any, param_map: Params, model: Any, guide: Any, data: Any) -> jax.Array:
        return -self.program.elbo(model, handlers.substitute(guide, param_map), data)


def at_means(function: Any = None) -> Any:
    """Run a NumPyro program with each latent site at its mean, since sampling is slow to compile."""
    return handlers.substitute(
        function,
        substitute_fn=lambda site: site["fn"].mean if site["type"] == "sample" and site["value"] is None else None,
    )


def padded_size(size: int, cost: int = 1) -> int:
    """Round up to a power of two, or to an eighth of one where items are many or each has a high relative `cost`."""
    power = 1 << (max(size, _LEAST_WORK // cost, 1) - 1).bit_length()
    step = power if power * cost <= _CHEAP_WORK else power // 8
    return -(-max(size, 1) // step) * step


def pad(values: np.ndarray, size: int, *, zeros: bool = False) -> np.ndarray:
    """Lengthen the last axis with zeros (for weights) or with copies of the last entry (which stay harmless)."""
    widths = [(0, 0)] * (values.ndim - 1) + [(0, size - values.shape[-1])]
    return np.pad(values, widths, mode="constant" if zeros or not values.size else "edge")

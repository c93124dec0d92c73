"""What a model hands to the optimiser."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
from numpyro import handlers
from numpyro.infer import ELBO

Params: TypeAlias = dict[str, Any]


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

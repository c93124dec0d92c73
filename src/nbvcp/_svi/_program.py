"""What a model hands to the optimiser."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import jax
from numpyro import handlers
from numpyro.infer import ELBO
from numpyro.primitives import Message

from .._base._types import Array

# The guide's parameters by name: NumPy arrays outside a compiled step, and JAX's inside.
type Params = dict[str, Array]


class Inputs(Protocol):
    """A model's named tuple of statistics and hyperparameters."""

    @property
    def start(self) -> Params:
        """The guide's first parameters."""

    @property
    def _replace(self) -> Callable[..., Self]: ...


type NumPyroFunction[InputsT: Inputs] = Callable[[InputsT], None]  # a model or a guide


class Program[InputsT: Inputs](NamedTuple):
    """A model's mathematics."""

    model: NumPyroFunction[InputsT]
    guide: NumPyroFunction[InputsT]
    elbo: Callable[[NumPyroFunction[InputsT], NumPyroFunction[InputsT], InputsT], jax.Array]  # (model, guide, inputs)
    natural_gradient: Callable[[Params, Params, InputsT], Params]  # (gradient, params, inputs)
    brief: bool = False  # whether all of a fit's steps take far less time than compiling one


class QuadratureELBO(ELBO):
    """A program's ELBO, taken by quadrature, so that the loss has no noise."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program

    def loss(
        self,
        rng_key: jax.Array | None,
        param_map: Params,
        model: NumPyroFunction,
        guide: NumPyroFunction,
        inputs: Inputs,
    ) -> jax.Array:
        return -self.program.elbo(model, handlers.substitute(guide, param_map), inputs)


def at_means(function: NumPyroFunction | None = None) -> handlers.substitute:
    """Run a NumPyro program with each latent site at its mean, since sampling is slow to compile."""
    return handlers.substitute(function, substitute_fn=_mean_if_latent)


def _mean_if_latent(site: Message) -> jax.Array | None:
    is_latent = site["type"] == "sample" and site["value"] is None
    return site["fn"].mean if is_latent else None

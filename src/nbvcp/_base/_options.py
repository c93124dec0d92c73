"""The option objects of a fit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from ._checks import one_of, positive, whole


class GradientOptimiser(Protocol):
    """What NumPyro's and Optax's optimisers have in common."""

    @property
    def update(self) -> Callable[..., object]: ...


@dataclass(frozen=True, kw_only=True)
class Priors:
    """Hyperparameters of the model, each as a pair of positive numbers.

    Parameters
    ----------
    r
        Shape and rate of the Gamma prior on each gene's `r`.
    p
        The Beta prior on the shared `p`.
    capture
        The Beta prior on each cell's capture. If given, the model is fitted as written and nothing is rescaled.
        By default a weak prior is used, and the scale of capture is set afterwards.
    gate
        The Beta prior on each gene's gate, for `zero_inflated=True`.

    Examples
    --------
    >>> import nbvcp as nv
    >>> nv.Priors(r=(0.1, 0.01), p=(1, 1), capture=(2, 18)).capture
    (2.0, 18.0)
    """

    r: tuple[float, float] = (0.05, 0.01)
    p: tuple[float, float] = (1.0, 1.0)
    capture: tuple[float, float] | None = None
    gate: tuple[float, float] = (1.0, 9.0)

    def __post_init__(self) -> None:
        for name, pair in vars(self).items():
            if name == "capture" and pair is None:
                continue
            if np.shape(pair) != (2,):
                raise ValueError(f"The prior `{name}` must be a pair of positive numbers, not {pair!r}.")
            checked = tuple(positive(value, f"Priors.{name}") for value in pair)
            object.__setattr__(self, name, checked)  # since the class is frozen


@dataclass(frozen=True, kw_only=True)
class SVIOptions:
    """How the variational fit is run.

    Giving `optimizer` or `batch_size` chooses the textbook route: NumPyro's sampled `Trace_ELBO` and plain gradients.

    Parameters
    ----------
    max_steps
        The most optimiser steps to take. A fit that needs more warns.
    tolerance
        The fit has converged when a few steps gain less than this many nats for each latent variable.
    optimizer
        A NumPyro or Optax optimiser, by default Adam. Its steps are shortened as the fit goes on.
    batch_size
        Estimate the cells' part of the likelihood from mini-batches of this many cells.
    start
        `"estimate"` starts the guide at a closed-form estimate, `"prior"` at the priors.

    Examples
    --------
    >>> import nbvcp as nv
    >>> textbook = nv.SVIOptions(start="prior", batch_size=64, max_steps=20_000)
    """

    max_steps: int = 2000
    tolerance: float = 1e-5
    optimizer: GradientOptimiser | None = None
    batch_size: int | None = None
    start: Literal["estimate", "prior"] = "estimate"

    def __post_init__(self) -> None:
        whole(self.max_steps, "max_steps")
        positive(self.tolerance, "tolerance")
        if self.batch_size is not None:
            whole(self.batch_size, "batch_size")
        one_of(self.start, ("estimate", "prior"), "start")
        if self.optimizer is not None and not hasattr(self.optimizer, "update"):
            raise TypeError(
                f"`optimizer` must be an optimiser such as numpyro.optim.Adam(0.1), not {self.optimizer!r}."
            )

    @property
    def textbook(self) -> bool:
        return self.optimizer is not None or self.batch_size is not None

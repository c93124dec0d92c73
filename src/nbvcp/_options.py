"""The option objects of a fit, and checks of plain arguments."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

MAX_GROUPS = 500
MAX_COMPONENTS = 100

type Seed = int | np.random.Generator | np.random.SeedSequence | None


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
            object.__setattr__(self, name, tuple(positive(value, f"Priors.{name}") for value in pair))


@dataclass(frozen=True, kw_only=True)
class SVIOptions:
    """How the variational fit is run.

    Parameters
    ----------
    max_steps
        The most optimiser steps to take. A fit that needs more warns.
    tolerance
        The fit has converged when a few steps gain less than this many nats for each latent variable.
    optimizer
        A NumPyro or Optax optimiser, in place of the tuned Adam. It is given natural gradients, and its steps
        are shortened whenever they raise the loss.
    batch_size
        Estimate the cells' part of the likelihood from mini-batches of this many cells. The size doubles whenever
        their noise stops the loss from falling.
    start
        `"estimate"` starts the guide at a closed-form estimate, `"prior"` at the priors.

    Examples
    --------
    >>> import nbvcp as nv
    >>> textbook = nv.SVIOptions(start="prior", batch_size=64, max_steps=20_000)
    """

    max_steps: int = 2000
    tolerance: float = 1e-5
    optimizer: Any = None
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


@dataclass(frozen=True, kw_only=True)
class Variant:
    """Which of the related models to fit."""

    variable_capture: bool = True
    shared_p: bool = True
    zero_inflated: bool = False
    groupby: str | None = None
    n_components: int | None = None

    def __post_init__(self) -> None:
        for name in ("variable_capture", "shared_p", "zero_inflated"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise TypeError(f"`{name}` must be True or False, not {getattr(self, name)!r}.")
        if self.n_components is not None:
            whole(self.n_components, "n_components", most=MAX_COMPONENTS)
        if self.groupby is not None and self.n_components is not None:
            raise ValueError("Groups are either known (`groupby`) or latent (`n_components`): pass one of the two.")
        if self.genewise and self.grouped:
            raise ValueError(
                "`groupby` and `n_components` cannot be combined with `shared_p=False` or `zero_inflated=True`. "
                "Fit each group on its own, with one `reference_depth`, to give it its own `p` or gates."
            )

    @property
    def genewise(self) -> bool:
        """Whether genes have parameters besides `r`, so that a cell's total is no longer sufficient."""
        return self.zero_inflated or not self.shared_p

    @property
    def grouped(self) -> bool:
        return self.groupby is not None or self.n_components is not None


def check_fit_options(variant: Variant, priors: Priors | None, svi: SVIOptions | None) -> tuple[Priors, SVIOptions]:
    """Fill in the defaults, and refuse options that the variant would ignore."""
    priors, svi = Priors() if priors is None else priors, SVIOptions() if svi is None else svi
    if not isinstance(priors, Priors) or not isinstance(svi, SVIOptions):
        raise TypeError("`priors` must be an `nv.Priors` object, and `svi` an `nv.SVIOptions` object.")
    if priors.capture and not variant.variable_capture:
        raise ValueError("A prior on capture needs `variable_capture=True`.")
    if priors.p != Priors().p and not variant.shared_p:
        raise ValueError("A prior on `p` needs `shared_p=True`; the genes' own `p` are pooled under a fitted prior.")
    if variant.genewise and (svi.batch_size or svi.start == "prior"):
        raise ValueError('Mini-batches and `start="prior"` need `shared_p=True` and `zero_inflated=False`.')
    return priors, svi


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

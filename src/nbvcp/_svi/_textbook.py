"""The textbook route: NumPyro's stock SVI and `Trace_ELBO`, plain gradients, and mini-batches."""

from collections.abc import Iterator
from functools import partial
from itertools import islice, repeat
from typing import NamedTuple

import jax
import numpy as np
from jax.example_libraries.optimizers import Optimizer
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.svi import SVIState
from numpyro.optim import Adam

from .._base._options import GradientOptimiser
from ._optimiser import Epoch, Optimiser, StepState, shortened
from ._program import Inputs, Params, Program, QuadratureELBO, at_means

_ADAM = Adam(0.2, b2=0.99)  # a short memory, since gradients shrink a thousandfold on the way from the priors
_STEPS_TO_HALVE = 1000  # steps shrink as 1 / t, as Robbins and Monro require
_FIRST_WINDOW = 100  # steps; the average of fewer is too noisy to judge
_WINDOWS_TO_CONVERGE = 2  # one small change may be luck
_NOISE_ALLOWANCE = 500  # on the tolerance; by default that leaves each variable within a tenth of its deviation


class _Window(NamedTuple):
    """How far SVI has come, and the mean of its parameters over the current window of steps."""

    state: SVIState
    average: Params


class TextbookOptimiser(Optimiser):
    """Sampled steps never come to rest, so the parameters are averaged over windows of the last fifth of them."""

    def _optimise(
        self, program: Program, inputs: Inputs, tolerance: float, most_steps: float, epoch: Epoch | None
    ) -> Params:
        optimizer = _ADAM if self.options.optimizer is None else self.options.optimizer
        mini_batches = _endless(epoch) if epoch and self.options.batch_size else repeat({})
        key = jax.random.key(self.rng.integers(2**32))
        window = _Window(_start(program, optimizer, key, inputs), inputs.start)
        exact_losses = [np.inf] * _WINDOWS_TO_CONVERGE
        while True:
            exact_losses.append(float(_exact_loss(program, window.average, inputs)))
            self.record(exact_losses[-1])
            recent_change = np.ptp(exact_losses[-_WINDOWS_TO_CONVERGE - 1 :])
            self.converged = bool(recent_change < _NOISE_ALLOWANCE * tolerance)
            if self.converged or self.exhausted:
                return window.average

            for n, mini_batch in enumerate(islice(mini_batches, self._window_length()), start=1):
                scale = 1 / (1 + len(self.losses) / _STEPS_TO_HALVE)
                window, sampled_loss = _step(program, optimizer, scale, window, n, inputs, mini_batch)
                self.record(float(sampled_loss))

    def _window_length(self) -> int:
        n_steps = len(self.losses)
        steps_left = self.options.max_steps - n_steps - 1  # the last is kept for the exact loss
        return min(max(_FIRST_WINDOW, n_steps // 4), steps_left)


def _endless(epoch: Epoch) -> Iterator[dict[str, np.ndarray]]:
    while True:
        yield from epoch()


def _svi(program: Program, optimizer: GradientOptimiser, step_scale: float) -> SVI:
    """Return NumPyro's SVI, with the optimiser's steps multiplied by `step_scale`."""
    inner = SVI(None, None, optimizer, None).optim  # SVI wraps Optax's kind

    def init(params: Params) -> tuple[Params, StepState]:
        return params, inner.init(params)

    def update(_count: int, gradient: Params, state: tuple[Params, StepState]) -> tuple[Params, StepState]:
        params, inner_state = state
        return shortened(inner, gradient, params, inner_state, step_scale)

    def get_params(state: tuple[Params, StepState]) -> Params:
        params, _ = state
        return params

    scaled = Optimizer(init, update, get_params)  # type: ignore[arg-type]
    return SVI(program.model, program.guide, scaled, Trace_ELBO())


@partial(jax.jit, static_argnames=("program", "optimizer"))
def _start(program: Program, optimizer: GradientOptimiser, key: jax.Array, inputs: Inputs) -> SVIState:
    with at_means():
        return _svi(program, optimizer, 1).init(key, inputs)


@partial(jax.jit, static_argnames=("program", "optimizer"))
def _step(
    program: Program,
    optimizer: GradientOptimiser,
    scale: float,
    window: _Window,
    n: int,
    inputs: Inputs,
    mini_batch: dict[str, np.ndarray],
) -> tuple[_Window, jax.Array]:
    """Take a window's `n`-th step, on `inputs` with the fields in `mini_batch`, and return the sampled loss too."""
    svi = _svi(program, optimizer, scale)
    with at_means():
        svi.init(window.state.rng_key, inputs)  # sets up the object; its result is compiled away
    state, loss = svi.update(window.state, inputs._replace(**mini_batch))
    average = jax.tree.map(lambda mean, new: mean + (new - mean) / n, window.average, svi.get_params(state))
    return _Window(state, average), loss


@partial(jax.jit, static_argnames="program")
def _exact_loss(program: Program, params: Params, inputs: Inputs) -> jax.Array:
    """Return the loss without noise. It only decides when to stop."""
    return QuadratureELBO(program).loss(None, params, program.model, program.guide, inputs)

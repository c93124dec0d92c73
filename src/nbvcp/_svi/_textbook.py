"""The textbook route: NumPyro's stock SVI and `Trace_ELBO`, plain gradients, and mini-batches."""

from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import jax
import numpy as np
from jax.example_libraries.optimizers import Optimizer
from numpyro.infer import SVI, Trace_ELBO
from numpyro.optim import Adam

from ._optimiser import Optimiser, shortened
from ._program import Params, Program, QuadratureELBO, at_means

_ADAM = Adam(0.2, b2=0.99)  # a short memory, since gradients shrink a thousandfold on the way from the priors
_STEPS_TO_HALVE = 1000  # steps shrink as 1 / t, as Robbins and Monro require
_FIRST_WINDOW = 100  # steps
_WINDOWS_TO_CONVERGE = 2
_NOISE_ALLOWANCE = 500  # on the tolerance; by default that leaves each variable within a tenth of its deviation


class TextbookOptimiser(Optimiser):
    """Sampled steps never come to rest, so the parameters are averaged over windows of the last fifth of them."""

    def _optimise(self, program: Program, data: Any, tolerance: float, most_steps: float, epoch: Any) -> Params:
        optimizer = _ADAM if self.options.optimizer is None else self.options.optimizer
        weights = chain.from_iterable(deal() for deal in repeat(epoch)) if self.options.batch_size else repeat({})
        state, average = _start(program, optimizer, jax.random.key(self.rng.integers(2**32)), data), data.start
        checked = [np.inf] * _WINDOWS_TO_CONVERGE
        while True:
            self.record(loss := float(_exact_loss(program, average, data)))
            checked.append(loss)
            self.converged = bool(np.ptp(checked[-_WINDOWS_TO_CONVERGE - 1 :]) < _NOISE_ALLOWANCE * tolerance)
            if self.converged or self.exhausted:
                return average
            window = min(max(_FIRST_WINDOW, len(self.losses) // 4), self.options.max_steps - len(self.losses) - 1)
            for n, batch in enumerate(islice(weights, window), start=1):
                scale = 1 / (1 + len(self.losses) / _STEPS_TO_HALVE)
                state, average, sampled = _step(program, optimizer, scale, state, average, n, data, batch)
                self.record(float(sampled))


def _svi(program: Program, optimizer: Any, step_scale: float) -> SVI:
    inner = SVI(None, None, optimizer, None).optim  # SVI wraps Optax's kind

    def update(_step: Any, gradient: Params, state: Any) -> Any:
        return shortened(inner, gradient, state[0], state[1], step_scale)

    scaled = Optimizer(lambda params: (params, inner.init(params)), update, lambda state: state[0])  # type: ignore
    return SVI(program.model, program.guide, scaled, Trace_ELBO())


@partial(jax.jit, static_argnums=(0, 1))
def _start(program: Program, optimizer: Any, key: jax.Array, data: Any) -> Any:
    with at_means():
        return _svi(program, optimizer, 1).init(key, data)


@partial(jax.jit, static_argnums=(0, 1))
def _step(
    program: Program, optimizer: Any, scale: float, state: Any, average: Any, n: int, data: Any, batch: Any
) -> Any:
    """Take one step on `data` with the fields in `batch`, and bring the average over `n` steps up to date."""
    svi = _svi(program, optimizer, scale)
    with at_means():
        svi.init(state.rng_key, data)  # sets up the object; its result is compiled away
    state, loss = svi.update(state, data._replace(**batch))
    return state, jax.tree.map(lambda mean, new: mean + (new - mean) / n, average, svi.get_params(state)), loss


@partial(jax.jit, static_argnums=0)
def _exact_loss(program: Program, params: Params, data: Any) -> jax.Array:
    """Return the loss without noise. It only decides when to stop."""
    return QuadratureELBO(program).loss(None, params, program.model, program.guide, data)

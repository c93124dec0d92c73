"""The default route: NumPyro's SVI on a noise-free ELBO, with Adam on natural gradients."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.example_libraries.optimizers import Optimizer, OptimizerState
from jax.flatten_util import ravel_pytree
from numpyro.infer import SVI
from numpyro.optim import Adam, _NumPyroOptim

from .._base._options import SVIOptions
from ._history import History
from ._loading import TRACING
from ._program import Inputs, Params, Program, QuadratureELBO, at_means

# Deals the cells into mini-batches once, and yields for each the fields of the inputs that it replaces.
type Epoch = Callable[[], Iterable[dict[str, np.ndarray]]]
type StepState = tuple[jax.Array, OptimizerState]  # a NumPyro optimiser's count of steps, and its memory

# With so large an epsilon, Adam takes 0.7 of a small natural gradient, much as Newton would, and clips a large one.
# Its memory is short, since there is no noise to average: the usual b1 and b2 double the number of steps.
_ADAM = Adam(step_size=1.4, b1=0.1, b2=0.5, eps=2.0)
_COMPILING = {"xla_backend_optimization_level": 1}  # runs as fast as the default level
_QUICK_COMPILING = {"xla_backend_optimization_level": 0}  # compiles sooner, and runs up to twice as long
_STEPS_TO_CONVERGE = 3  # one small gain may be luck
_ROUNDING = 1e-13  # the relative error of a loss in float64
# Steps are halved when one raises the loss, and grow back by these factors after each good step and each run.
_REGROWTH = 1.3
_REGROWTH_BETWEEN_RUNS = 1.5


class _Position(NamedTuple):
    """The guide's parameters, and what Adam remembers of the way there."""

    params: Params
    adam: StepState


class Optimiser(History):
    """Runs a NumPyro program's SVI."""

    def __init__(
        self, options: SVIOptions, on_step: Callable[[], object] = lambda: None, rng: np.random.Generator | None = None
    ) -> None:
        super().__init__(options, on_step)
        self.rng = np.random.default_rng(rng)  # only the textbook route draws from it
        self._step_scale = 1.0

    def run[InputsT: Inputs](
        self,
        program: Program[InputsT],
        inputs: InputsT,
        n_latent: int,
        *,
        most_steps: float = np.inf,
        epoch: Epoch | None = None,
    ) -> Params:
        """Improve on `inputs.start`. Only the textbook route uses `epoch`."""
        self.converged = False
        tolerance = self.options.tolerance * n_latent
        with TRACING, jax.enable_x64(True), numpyro.validation_enabled(False):
            fitted = self._optimise(program, jax.device_put(inputs), tolerance, most_steps, epoch)
            return jax.device_get(fitted)

    def _optimise(
        self, program: Program, inputs: Inputs, tolerance: float, most_steps: float, epoch: Epoch | None
    ) -> Params:
        """Take steps, going back to the best parameters whenever the loss rises."""
        last_step = len(self.losses) + most_steps
        best = inputs.start
        best_loss = np.inf
        position = _at_rest(best)
        changes: deque[float] = deque([np.inf], maxlen=_STEPS_TO_CONVERGE)
        while len(self.losses) < last_step and not self.exhausted and not self.converged:
            proposal, loss_on_device = _compiled_step(program)(position, inputs, self._step_scale)
            loss = float(loss_on_device)  # at `position`; that of the proposal is known only after the next step
            moved = position.params is not best
            if moved:
                changes.append(abs(loss - best_loss))
                self.converged = sum(changes) < tolerance * self._step_scale + _ROUNDING * abs(best_loss)
            if loss <= best_loss:
                best = position.params
                best_loss = loss
                position = proposal
                if moved:
                    self._lengthen_steps(_REGROWTH)
            else:
                position = _at_rest(best)
                self._step_scale /= 2
            self.record(best_loss)
        self._lengthen_steps(_REGROWTH_BETWEEN_RUNS)
        return best

    def _lengthen_steps(self, by: float) -> None:
        self._step_scale = min(1.0, self._step_scale * by)


def shortened[Tree: (Params, jax.Array)](
    optimizer: _NumPyroOptim, gradient: Tree, params: Tree, state: StepState, scale: float
) -> tuple[Tree, StepState]:
    """Move `params` by a share of the optimiser's step, and return them with its new state."""
    new_state = optimizer.update(gradient, state, value=0.0)
    before = optimizer.get_params(state)
    after = optimizer.get_params(new_state)
    moved = jax.tree.map(lambda x, new, old: x + scale * (new - old), params, after, before)
    return moved, new_state


def _at_rest(params: Params) -> _Position:
    return _Position(params, _new_adam(params))


@jax.jit
def _new_adam(params: Params) -> StepState:
    flat, _ = ravel_pytree(params)
    # Naming each dtype removes JAX's weak types, for which the step would be compiled a second time.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), _ADAM.init(flat))


@cache
def _compiled_step(program: Program) -> Callable[[_Position, Inputs, float], tuple[_Position, jax.Array]]:
    return jax.jit(partial(_step, program), compiler_options=_QUICK_COMPILING if program.brief else _COMPILING)


def _step(program: Program, position: _Position, inputs: Inputs, step_scale: float) -> tuple[_Position, jax.Array]:
    """Return the position after one step, and the loss before it."""

    def update(_count: int, gradient: Params, state: _Position) -> _Position:
        # One vector compiles faster than several.
        natural, _ = ravel_pytree(program.natural_gradient(gradient, state.params, inputs))
        flat, unravel = ravel_pytree(state.params)
        # Half of the shortening comes before Adam, so that its clipping does not bend a short step.
        flat, adam = shortened(_ADAM, natural * step_scale**0.5, flat, state.adam, step_scale**0.5)
        return _Position(unravel(flat), adam)

    def init(_params: Params) -> _Position:
        return position

    def get_params(state: _Position) -> Params:
        return state.params

    natural_adam = Optimizer(init, update, get_params)  # type: ignore[arg-type]
    svi = SVI(program.model, program.guide, natural_adam, QuadratureELBO(program))
    with at_means():
        before = svi.init(jax.random.key(0), inputs)
    after, loss = svi.update(before, inputs)
    _count, proposal = after.optim_state
    return proposal, loss

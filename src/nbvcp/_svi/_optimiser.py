"""The default route: NumPyro's SVI on a noise-free ELBO, with Adam on natural gradients."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.example_libraries.optimizers import Optimizer
from jax.flatten_util import ravel_pytree
from numpyro.infer import SVI
from numpyro.optim import Adam

from .._base._options import SVIOptions
from ._history import History
from ._loading import TRACING
from ._program import Params, Program, QuadratureELBO, at_means

# With so large an epsilon, Adam takes 0.7 of a small natural gradient, much as Newton would, and clips a large one.
_ADAM = Adam(step_size=1.4, b1=0.1, b2=0.5, eps=2.0)
_COMPILING = {"xla_backend_optimization_level": 1}  # runs as fast as the default level
# This compiles sooner, and runs up to twice as long. Up to JAX 0.10, the last for Python 3.11, XLA also has an older
# code generator that takes under half the time.
_QUICK_COMPILING: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    _QUICK_COMPILING["xla_cpu_use_fusion_emitters"] = False
_STEPS_TO_CONVERGE = 3  # one small gain may be luck
_ROUNDING = 1e-13  # the relative error of a loss in float64
# Steps are halved when one raises the loss, and grow back by these factors after each good step and each run.
_REGROWTH, _REGROWTH_BETWEEN_RUNS = 1.3, 1.5


class Optimiser(History):
    """Runs a NumPyro program's SVI."""

    def __init__(self, options: SVIOptions, on_step: Callable[[], object] = lambda: None, rng: Any = None) -> None:
        super().__init__(options, on_step)
        self.rng = rng
        self._step_scale = 1.0

    def run(
        self,
        program: Program,
        data: Any,
        n_latent: int,
        *,
        most_steps: float = np.inf,
        epoch: Callable[[], Iterable[Any]] | None = None,
    ) -> Params:
        """Improve on `data.start`. `epoch` yields each mini-batch's fields of `data`, for the textbook route."""
        self.converged, tolerance = False, self.options.tolerance * n_latent
        with TRACING, jax.enable_x64(True), numpyro.validation_enabled(False):
            return jax.device_get(self._optimise(program, jax.device_put(data), tolerance, most_steps, epoch))

    def _optimise(self, program: Program, data: Any, tolerance: float, most_steps: float, epoch: Any) -> Params:
        """Take steps, going back to the best parameters whenever the loss rises."""
        best, best_loss, last_step = data.start, np.inf, len(self.losses) + most_steps
        params, adam = best, _new_adam(best)
        changes: deque[float] = deque([np.inf], maxlen=_STEPS_TO_CONVERGE)
        while len(self.losses) < last_step and not self.exhausted and not self.converged:
            (proposal, adam), loss = _compiled_step(program)(params, adam, data, self._step_scale)
            loss, moved = float(loss), params is not best
            if moved:
                changes.append(abs(loss - best_loss))
                self.converged = sum(changes) < tolerance * self._step_scale + _ROUNDING * abs(best_loss)
            if loss <= best_loss:
                best, best_loss, params = params, loss, proposal
                self._step_scale = min(1.0, self._step_scale * _REGROWTH**moved)
            else:
                params, adam, self._step_scale = best, _new_adam(best), self._step_scale / 2
            self.record(best_loss)
        self._step_scale = min(1.0, self._step_scale * _REGROWTH_BETWEEN_RUNS)
        return best


def shortened(optimizer: Any, gradient: Any, params: Any, state: Any, scale: float) -> tuple[Any, Any]:
    """Move `params` by a share of the optimiser's step, and return them with its new state."""
    after = optimizer.update(gradient, state, value=0.0)
    old, new = optimizer.get_params(state), optimizer.get_params(after)
    return jax.tree.map(lambda x, new, old: x + scale * (new - old), params, new, old), after


@jax.jit
def _new_adam(params: Params) -> Any:
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf, leaf.dtype), _ADAM.init(ravel_pytree(params)[0])
    )  # weak types compile twice


@cache
def _compiled_step(program: Program) -> Callable[..., Any]:
    return jax.jit(partial(_step, program), compiler_options=_QUICK_COMPILING if program.brief else _COMPILING)


def _step(program: Program, params: Params, adam: Any, data: Any, step_scale: float) -> tuple[Any, jax.Array]:
    """Return the parameters and Adam's state after one step, and the loss before it."""

    def update(_step: Any, gradient: Params, _state: Any) -> Any:
        # Half of the shortening comes before Adam, so that its clipping does not bend a short step.
        natural = ravel_pytree(program.natural_gradient(gradient, params, data))[0]
        flat, unravel = ravel_pytree(params)  # one vector compiles faster than several
        flat, after = shortened(_ADAM, natural * step_scale**0.5, flat, adam, step_scale**0.5)
        return unravel(flat), after

    start: Any = params, adam
    natural_adam = Optimizer(lambda _: start, update, lambda state: state[0])
    svi = SVI(program.model, program.guide, natural_adam, QuadratureELBO(program))
    with at_means():
        before = svi.init(jax.random.key(0), data)
    after, loss = svi.update(before, data)
    return after.optim_state[1], loss

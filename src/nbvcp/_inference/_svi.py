"""The optimisation that every variant shares: NumPyro's SVI with Adam on natural gradients."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries.optimizers import Optimizer
from numpyro import handlers
from numpyro.infer import ELBO, SVI
from numpyro.optim import Adam
from tqdm import tqdm

from .._options import SVIOptions

type Params = dict[str, Any]

# With so large an epsilon, Adam takes 0.7 of a small natural gradient, much as Newton would, and clips a large one.
_ADAM = Adam(step_size=1.4, b1=0.1, b2=0.5, eps=2.0)
_STEPS_BETWEEN_CHECKS = 50
_CHECKS_TO_CONVERGE = 3
_NOISY_SLACK = 10  # on the tolerance, for mini-batches and optimisers that jitter


class Program(NamedTuple):
    """A variant's mathematics. Each part takes a `data` tuple, whose `start` holds the guide's first parameters."""

    model: Callable[[Any], None]
    guide: Callable[[Any], None]
    elbo: Callable[[Callable[[Any], None], Callable[[Any], None], Any], jax.Array]  # (model, guide, data)
    natural_gradient: Callable[[Params, Params, Any], Params]  # (gradient, params, data)


class _State(NamedTuple):
    params: Params
    optimizer: Any
    promise: Any  # what a Newton step would have gained before the last step


class QuadratureELBO(ELBO):
    """A program's ELBO, taken by quadrature, so that the loss has no noise."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program

    def loss(self, rng_key: Any, param_map: Params, model: Any, guide: Any, *args: Any, **kwargs: Any) -> jax.Array:
        return -self.program.elbo(model, handlers.substitute(guide, param_map), *args)


def at_means(function: Any = None) -> Any:
    """Run a NumPyro program with each latent site at its mean, since sampling is slow to compile."""
    return handlers.substitute(
        function,
        substitute_fn=lambda site: site["fn"].mean if site["type"] == "sample" and site["value"] is None else None,
    )


def padded_size(size: int, cost: int = 1) -> int:
    """Round up to one of few sizes, so that compiled code is reused; more finely where items cost more."""
    power = max(256 if cost > 1 else 1024, 1 << max(size - 1, 0).bit_length())
    step = power if power * cost <= 2**16 else power // 8
    return -(-max(size, 1) // step) * step


def pad(values: np.ndarray, size: int, *, zeros: bool = False) -> np.ndarray:
    """Lengthen the last axis with zeros (for weights) or with copies of the last entry (which stay harmless)."""
    widths = [(0, 0)] * (values.ndim - 1) + [(0, size - values.shape[-1])]
    return np.pad(values, widths, mode="constant" if zeros or not values.size else "edge")


class Optimisation:
    """One fit's budget of steps and record of losses, over however many rounds it takes."""

    def __init__(self, options: SVIOptions, progress: tqdm) -> None:
        self.options = options
        self.losses: list[float] = []
        self.converged = False
        self._progress = progress
        self._pace = 1.0  # the factor by which steps are shortened

    @property
    def exhausted(self) -> bool:
        return len(self.losses) >= self.options.max_steps

    def run(
        self,
        program: Program,
        data: Any,
        n_latent: int,
        *,
        batches: Callable[[int], Iterable[Any]] | None = None,
        most_steps: float = np.inf,
    ) -> Params:
        """Improve on `data.start`. `batches` gives one epoch of `data` in mini-batches of a size."""
        optimizer = _ADAM if self.options.optimizer is None else self.options.optimizer
        noisy = batches is not None or optimizer is not _ADAM
        step = partial(_step, program, optimizer)
        last_step = min(len(self.losses) + most_steps, self.options.max_steps)
        tolerance = self.options.tolerance * n_latent
        with jax.enable_x64(True):
            data = jax.device_put(data)
            state, best_loss, pace = _restart(optimizer, data.start), np.inf, self._pace
            changes: list[float] = []
            best, batch_size, self.converged = state.params, self.options.batch_size or 0, False
            while len(self.losses) < last_step and not self.converged:
                proposal, loss = step(state, data, pace)
                loss, moved = float(loss), state.params is not best
                if noisy:  # a small change may be luck, so ask the gradient how much is left to gain
                    self.converged = loss <= best_loss and float(proposal.promise) < _NOISY_SLACK * tolerance
                elif moved:
                    changes = [*changes, abs(loss - best_loss)][-_CHECKS_TO_CONVERGE:]
                    rounding = 1e-13 * abs(best_loss)
                    self.converged = len(changes) == _CHECKS_TO_CONVERGE and sum(changes) < tolerance * pace + rounding
                if loss <= best_loss:
                    pace = min(1.0, 1.3 * pace) if moved else pace
                    best, best_loss, state = state.params, loss, state if batches else proposal
                    self._record(loss)
                    if noisy and not self.converged:
                        epoch = partial(batches or (lambda _: [data]), batch_size)
                        state = self._wander(step, state, pace, epoch, last_step - 1)
                elif np.isfinite(best_loss):
                    pace, batch_size, state = pace / 2, 2 * batch_size, _restart(optimizer, best)
                    self._record(best_loss)
                else:
                    raise FloatingPointError("The loss is not finite at the start of the fit; check the priors.")
            self._pace = 1.0 if noisy else min(1.0, 1.5 * pace)
            return jax.device_get(best)

    def _wander(self, step: Any, state: Any, pace: float, epoch: Callable[[], Iterable[Any]], last_step: float) -> Any:
        """Take unchecked steps, in whole epochs, over which most of the mini-batches' noise cancels."""
        goal = len(self.losses) + _STEPS_BETWEEN_CHECKS
        while len(self.losses) < goal:
            for batch in epoch():
                if len(self.losses) >= last_step:
                    return state
                state, loss = step(state, batch, pace)
                self._record(float(loss))
        return state

    def _record(self, loss: float) -> None:
        self.losses.append(loss)
        self._progress.update()


def _numpyro_optimizer(optimizer: Any) -> Any:
    return SVI(None, None, optimizer, None).optim  # SVI wraps Optax's kind


def _restart(optimizer: Any, params: Params) -> _State:
    return _State(params, _blank_state(optimizer, params), np.zeros(()))


@partial(jax.jit, static_argnums=0)
def _blank_state(optimizer: Any, params: Params) -> Any:
    state = _numpyro_optimizer(optimizer).init(params)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), state)  # weak types would compile twice


@partial(jax.jit, static_argnums=(0, 1))
def _step(program: Program, optimizer: Any, state: Any, data: Any, pace: float) -> tuple[Any, jax.Array]:
    """Return the state after one step, and the loss before it."""
    inner = _numpyro_optimizer(optimizer)

    def update(_step: Any, gradient: Params, state: Any) -> Any:
        params, before, _ = state
        natural = program.natural_gradient(gradient, params, data)
        # Our Adam is slowed at its input too, so that clipping does not bend a short step.
        pace_in, pace_out = (pace**0.5, pace**0.5) if optimizer is _ADAM else (1, pace)
        after = inner.update(jax.tree.map(lambda g: g * pace_in, natural), before, value=0.0)
        moves = jax.tree.map(jnp.subtract, inner.get_params(after), inner.get_params(before))
        promise = sum((gradient[name] * natural[name]).sum() for name in gradient) / 2
        return _State(jax.tree.map(lambda x, move: x + move * pace_out, params, moves), after, promise)

    paced = Optimizer(lambda _: state, update, lambda state: state[0])
    svi = SVI(program.model, program.guide, paced, QuadratureELBO(program))
    with at_means():
        before = svi.init(jax.random.key(0), data)
    after, loss = svi.update(before, data)
    return after.optim_state[1], loss

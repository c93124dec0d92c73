"""The course of a fit."""

from collections.abc import Callable

import numpy as np

from .._base._options import SVIOptions


class History:
    """One fit's budget of steps and record of losses, over however many runs it takes."""

    def __init__(self, options: SVIOptions, on_step: Callable[[], object] = lambda: None) -> None:
        self.options = options
        self.on_step = on_step
        self.losses: list[float] = []
        self.converged = False

    @property
    def exhausted(self) -> bool:
        return len(self.losses) >= self.options.max_steps

    def record(self, loss: float) -> None:
        """Count one step."""
        if not np.isfinite(loss):
            raise FloatingPointError(f"The loss is not finite at step {len(self.losses) + 1}; check the priors.")
        self.losses.append(loss)
        self.on_step()

"""Variational inference for any NumPyro model. The modules in here import JAX, so they are loaded only to fit."""

from threading import RLock

import numpy as np

TRACING = RLock()  # NumPyro keeps one stack of handlers for all threads


def import_jax() -> None:
    """Import JAX, which draws from NumPy's global generator as it loads, and put that generator back."""
    state = np.random.get_state()  # noqa: NPY002
    import jax

    np.random.set_state(state)  # noqa: NPY002

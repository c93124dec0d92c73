"""Loading JAX and NumPyro, which keep state for the whole process, safely under threads, forks and Ctrl-C."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import RLock

import numpy as np

TRACING = RLock()  # NumPyro keeps one stack of handlers for all threads
_forked_from_jax = False


def _note_fork() -> None:
    """Run in each forked child."""
    global _forked_from_jax
    # Only a private module tells whether JAX has started its threads, without starting them.
    bridge = sys.modules.get("jax._src.xla_bridge")
    _forked_from_jax = bool(bridge and bridge._backends)


os.register_at_fork(after_in_child=_note_fork)


def refuse_forked() -> None:
    """Raise where JAX would hang: a fork copies its locks, but not the threads that would release them."""
    if _forked_from_jax:
        raise RuntimeError(
            "nbvcp cannot fit in a process that was forked after JAX had run, since JAX would hang. Start workers "
            'with `spawn`, as in `ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))`.'
        )


def import_jax() -> None:
    """Import JAX and NumPyro on another thread, where Ctrl-C cannot leave them half loaded and unusable."""
    refuse_forked()
    with ThreadPoolExecutor(1) as loader:
        loader.submit(_import).result()


@cache
def _import() -> None:
    with TRACING:
        state = np.random.get_state()  # noqa: NPY002  (JAX draws from NumPy's global generator as it loads)
        import numpyro  # noqa: F401

        np.random.set_state(state)  # noqa: NPY002

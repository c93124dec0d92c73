"""From statistics to a posterior. Nothing here knows of AnnData, and JAX is imported only to fit."""

import numpy as np


def import_jax() -> None:
    """Import JAX, which draws from NumPy's global generator as it loads, and put that generator back."""
    state = np.random.get_state()  # noqa: NPY002
    import jax  # noqa: F401

    np.random.set_state(state)  # noqa: NPY002

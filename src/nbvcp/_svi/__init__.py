"""Variational inference for any NumPyro model. The modules not named here import JAX, so only a fit loads them."""

from ._history import History
from ._loading import TRACING, import_jax, refuse_forked

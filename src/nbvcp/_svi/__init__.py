"""Variational inference for any NumPyro model. All modules but `_loading` import JAX, so only a fit loads them."""

from ._loading import TRACING, import_jax, refuse_forked

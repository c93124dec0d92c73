"""Variational inference for any NumPyro model. The modules in here import JAX, so they are loaded only to fit."""

from ._loading import TRACING, import_jax, refuse_forked

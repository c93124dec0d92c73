"""The calls that the verdict suggests, as code to paste. Arguments are passed around as their source text."""

from typing import Any

import numpy as np

from .._base._options import Priors, SVIOptions
from .._models import Fit, Plan
from ._reading import gene_expression
from ._store import DEFAULT_KEY
from ._subsample import Subsample

# Those that say what is fitted, and not by which model.
_KEPT_ARGUMENTS = (
    "layer",
    "mask_var",
    "mask_embedding",
    "reference_depth",
    "mean_capture",
    "molecules_per_cell",
    "spike_ins",
    "rng",
)
_MORE_STEPS = 5  # times as many as did not suffice


def normalize_call(subsample: Subsample) -> str:
    """Return the call that normalises the fitted counts."""
    arguments = {}
    layer = subsample.fit.params.get("layer")
    if layer:
        arguments["layer"] = repr(layer)
    if subsample.key != DEFAULT_KEY:
        arguments["key_added"] = repr(subsample.key)
    return _call("nv.pp.normalize", ["adata"], arguments)


def refit_call(subsample: Subsample, **changes: str) -> str:
    """Return the call that fits the same model again."""
    params = subsample.fit.params
    arguments = {}
    for name, value in vars(Plan.from_params(params)).items():
        if value != getattr(Plan(), name):
            arguments[name] = repr(value)
    for name, kind in (("priors", Priors), ("svi", SVIOptions)):
        options = _options(kind, params[name])
        if options:
            arguments[name] = options
    return fit_call(subsample, arguments | changes)


def fit_call(subsample: Subsample, arguments: dict[str, str]) -> str:
    """Return a call of the fit on the same counts and genes, at the same scale and depth."""
    params = subsample.fit.params
    kept = {name: repr(params[name]) for name in _KEPT_ARGUMENTS if params.get(name)}
    if "rng" in kept:
        kept["rng"] = str(int(params["rng"]))  # a long one is stored as a float or as text
    was_masked = (subsample.fit.fitted != gene_expression(subsample.adata)).any()
    if was_masked:
        kept.setdefault("mask_var", f'adata.var["{subsample.key}_r"].notna()')
    if subsample.key != DEFAULT_KEY:
        kept["key_added"] = repr(subsample.key)
    return _call("nv.tl.nbvcp", ["adata"], kept | arguments)


def allowing_more_steps(fit: Fit) -> str:
    """Return the argument `svi` for a fit that ran out of steps."""
    max_steps = max(_MORE_STEPS * len(fit.elbo), SVIOptions().max_steps)
    return _options(SVIOptions, fit.params["svi"] | {"max_steps": max_steps}) or "None"


def has_own_priors(fit: Fit) -> bool:
    """Tell whether the user changed any prior."""
    return bool(_options(Priors, fit.params["priors"]))


def _options(kind: type[Priors | SVIOptions], stored: dict[str, Any]) -> str:
    """Return the code that makes these options again; empty for the defaults."""
    arguments = {}
    for name, value in stored.items():
        given = tuple(value.tolist()) if np.ndim(value) else value
        if given != getattr(kind(), name):
            arguments[name] = repr(given)
    if "optimizer" in arguments:  # only its name is stored
        arguments["optimizer"] = "your_optimizer"
    return _call(f"nv.{kind.__name__}", [], arguments) if arguments else ""


def _call(function: str, positional: list[str], keywords: dict[str, str]) -> str:
    arguments = positional + [f"{name}={value}" for name, value in keywords.items()]
    return f"{function}({', '.join(arguments)})"

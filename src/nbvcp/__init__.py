"""Depth-free normalisation for Scanpy, from a negative binomial model with variable capture probability."""

from importlib.metadata import version

from . import datasets, get, io, pl, pp, thinning, tl
from ._base._options import Priors, SVIOptions

__version__ = version("nbvcp")
__all__ = ["Priors", "SVIOptions", "datasets", "get", "io", "pl", "pp", "thinning", "tl"]

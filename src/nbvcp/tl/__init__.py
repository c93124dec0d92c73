"""Tools that fit models or test on counts."""

from ._compare import compare
from ._goodness_of_fit import goodness_of_fit
from ._markers import markers
from ._nbvcp import nbvcp
from ._project import project
from ._saturation import saturation

__all__ = ["compare", "goodness_of_fit", "markers", "nbvcp", "project", "saturation"]

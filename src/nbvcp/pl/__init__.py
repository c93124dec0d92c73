"""Diagnostic plots. They read stored results and the counts, and never fit.

Each follows `sc.settings.autoshow` unless `show` is given, and returns its axes or figure when it is not shown.
"""

from ._batches import batches
from ._capture import capture
from ._depth import depth_effect, saturation
from ._diagnostics import diagnostics
from ._dilution import dilution
from ._factors import factors
from ._genes import dispersion, mean_variance, zeros
from ._inference import compare, elbo
from ._markers import markers
from ._posterior import posterior
from ._ppc import ppc

__all__ = [
    "batches",
    "capture",
    "compare",
    "depth_effect",
    "diagnostics",
    "dilution",
    "dispersion",
    "elbo",
    "factors",
    "markers",
    "mean_variance",
    "posterior",
    "ppc",
    "saturation",
    "zeros",
]

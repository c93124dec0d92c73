"""The models, behind one interface. Outside this folder, only the uses of an embedding ask which one they have."""

from ._fitting import MODELS, fit_model, model_for
from ._interface import Fit, Hints, Labels
from ._plan import Plan
from ._scale import Scale
from ._spike_ins import placed_with_spike_ins
from .factors import Factors, layout_from_format_2

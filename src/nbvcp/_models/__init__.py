"""The models, behind one interface. Nothing outside this folder asks which of them it has."""

from ._fitting import MODELS, fit_model, model_for
from ._interface import Fit, Labels
from ._plan import Plan
from ._scale import Scale

"""The model in which each cell's mean for each gene comes from a few latent factors."""

from ._format_2 import layout_from_format_2
from ._model import Factors

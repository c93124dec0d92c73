"""The model in which each cell's mean for each gene comes from a few latent factors."""

from ._model import Factors

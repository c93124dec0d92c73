"""The models with a `p` for each gene, a gate for each gene, or both."""

from ._model import Genewise

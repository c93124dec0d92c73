"""The models with one `p` and no gates, in which a cell's total is all that its capture depends on."""

from ._model import Groups, Mixture, SharedP

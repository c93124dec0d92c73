"""Results as data frames and ArviZ objects."""

from ._expression import composition, expression
from ._markers import markers
from ._posterior import posterior

__all__ = ["composition", "expression", "markers", "posterior"]

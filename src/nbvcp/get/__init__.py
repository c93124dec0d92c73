"""Results as data frames and ArviZ objects."""

from ._expression import composition, expression
from ._markers import markers
from ._posterior import posterior
from ._summary import summary
from ._verdict import verdict

__all__ = ["composition", "expression", "markers", "posterior", "summary", "verdict"]

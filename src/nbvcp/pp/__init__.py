"""Steps that need no fit."""

from ._normalize import normalize
from ._thin import split, thin

__all__ = ["normalize", "split", "thin"]

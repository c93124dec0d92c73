"""Steps that need no fit."""

from ._normalize import normalize
from ._round_counts import round_counts
from ._thin import split, thin

__all__ = ["normalize", "round_counts", "split", "thin"]

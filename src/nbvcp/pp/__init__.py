"""Steps that write `X` or layers, without fitting a model."""

from ._add_layers import add_layers
from ._normalize import normalize
from ._round_counts import round_counts
from ._thin import split, thin

__all__ = ["add_layers", "normalize", "round_counts", "split", "thin"]

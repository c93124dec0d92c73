"""The values of each layer, for one block of counts."""

from ._dense import DENSE, bounds, draws
from ._expected_log import expected_log
from ._resampling import deal, draw_seeds, resample
from ._sparse import SPARSE, rescaled, sparse_output

OUTPUTS = (*SPARSE, *DENSE)

__all__ = [
    "DENSE",
    "OUTPUTS",
    "SPARSE",
    "bounds",
    "deal",
    "draw_seeds",
    "draws",
    "expected_log",
    "resample",
    "rescaled",
    "sparse_output",
]

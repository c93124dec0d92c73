"""Any count matrix as a stream of checked row blocks: the only code that knows the container types.

Read `_interface.py` first. `_blocks.py`, `_backed.py` and `_dask.py` implement it, and `_scan.py` is the first pass.
"""

from ._blocks import even_slices
from ._checks import NotCountsError
from ._csr import per_entry, rounded_up, with_values
from ._groups import PairIndex, sums_by
from ._interface import COARSE, Counts, Summary, merge
from ._open import open_counts
from ._scan import scan
from ._statistics import Histogram, Statistics, depth_band
from ._threads import in_threads, serial_blas
from ._values import fingerprint, row_kinds, values_in

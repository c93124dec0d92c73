"""Any count matrix as a stream of checked row blocks: the only code that knows the container types."""

from ._blocks import COARSE, Counts, Summary, even_slices, merge
from ._checks import NotCountsError, per_entry, rounded_up, with_values
from ._groups import PairIndex, sums_by
from ._open import fingerprint, open_counts, row_kinds, values_in
from ._statistics import Histogram, Statistics, depth_band, scan
from ._threads import in_threads, serial_blas

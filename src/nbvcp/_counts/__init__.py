"""Any count matrix as a stream of checked row blocks: the only code that knows the container types."""

from ._blocks import Counts, Summary, open_counts
from ._checks import MAX_COUNT, NotCountsError, per_entry, with_values

__all__ = ["MAX_COUNT", "Counts", "NotCountsError", "Summary", "open_counts", "per_entry", "with_values"]

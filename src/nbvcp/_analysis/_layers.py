"""Whole layers: which were asked for, whether they fit in memory, and building them."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

from .._base._checks import one_of
from .._base._memory import require_memory
from .._counts import Counts
from .._models import Fit
from .._normalise._depth import Depth
from .._normalise._layers import SPARSE, sparse_output
from ._dense import DENSE

OUTPUTS = (*SPARSE, *DENSE)
_BYTES_PER_VALUE = 4  # dense layers are float32


def plan_layers(outputs: str | Iterable[str], counts: Counts) -> list[str]:
    """Check the names, and that the layers can be built, before any time goes into a fit."""
    if not isinstance(outputs, Iterable):
        raise TypeError(f"`outputs` must be a list of names, or () for none; got {outputs!r}.")
    names = list(dict.fromkeys([outputs] if isinstance(outputs, str) else outputs))
    for name in names:
        one_of(name, OUTPUTS, "outputs")
    if counts.lazy and names and not find_spec("dask"):
        raise ImportError("Layers of a matrix on disk are lazy, and need the `dask` extra. Or pass `outputs=()`.")
    dense = [name for name in names if name in DENSE]
    if dense and not counts.lazy:
        require_memory(
            _BYTES_PER_VALUE * len(dense) * counts.shape[0] * counts.shape[1],
            f"Dense output ({', '.join(dense)}) for {counts.shape[0]:,} cells × {counts.shape[1]:,} genes",
            "Fit without it and call `nv.get.expression` for chosen genes or cells, use a sparse output "
            f"({', '.join(SPARSE)}), or pass a Dask array, whose layers stay lazy.",
        )
    return names


def build_layer(name: str, counts: Counts, depth: Depth, fit: Fit) -> Any:
    """Return one output for all the counts. Its container depends on both the output and the counts' own."""
    if name in SPARSE:
        return sparse_output(name, counts, depth)
    return counts.dense_layer(*fit.by_block(DENSE[name]))

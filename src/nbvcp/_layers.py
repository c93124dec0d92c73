"""Whole layers: which were asked for, whether they fit in memory, and building them."""

from collections.abc import Iterable
from functools import partial
from importlib.util import find_spec
from typing import Any

import psutil

from ._counts import Counts
from ._fit import Fit
from ._options import one_of
from ._outputs import DENSE, OUTPUTS, SPARSE, sparse_output


def plan_layers(outputs: str | Iterable[str], counts: Counts) -> list[str]:
    """Check the names, and that the layers can be built, before any time goes into a fit."""
    if not isinstance(outputs, Iterable):
        raise TypeError(f"`outputs` must be a list of names, or () for none; got {outputs!r}.")
    names = list(dict.fromkeys([outputs] if isinstance(outputs, str) else outputs))
    for name in names:
        one_of(name, OUTPUTS, "outputs")
    if counts.lazy and names and not find_spec("dask"):
        raise ImportError("Layers of a matrix on disk are lazy, and need the `dask` extra. Or pass `outputs=()`.")
    if not counts.lazy and (dense := [name for name in names if name in DENSE]):
        require_memory(
            4 * len(dense) * counts.shape[0] * counts.shape[1],
            f"Dense output ({', '.join(dense)}) for {counts.shape[0]:,} cells × {counts.shape[1]:,} genes",
            "Fit without it and call `nv.get.expression` for chosen genes or cells, use a sparse output "
            f"({', '.join(SPARSE)}), or pass a Dask array, whose layers stay lazy.",
        )
    return names


def require_memory(n_bytes: float, what: str, advice: str) -> None:
    """Refuse an allocation that the machine cannot hold."""
    free = psutil.virtual_memory().available
    if n_bytes > 0.9 * free:
        raise MemoryError(f"{what} would take {n_bytes / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB are free. {advice}")


def build_layer(name: str, counts: Counts, fit: Fit) -> Any:
    """Return one output for all the counts."""
    if name in SPARSE:
        return sparse_output(name, counts, fit.depths, fit.gene_seed)
    # Each block brings its own cells, so the function carries only the genes.
    return counts.dense_layer(partial(DENSE[name], fit=fit.subset(cells=slice(0))), fit.cells, fit.depths)

"""Steps over any number of cells or genes, in slabs of a few fixed shapes so that compiled code is reused."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import numpyro

from ..._counts import even_slices
from ..._svi import TRACING
from ._program import Data, Step, step
from ._state import TINY, Cells, Gaussian, Genes

_CELLS = _GENES = 512  # in a slab: enough to repay the work on its other side, and few enough for the cache
_ABSENT = -30.0  # the log size or intercept of padding, which then adds nothing to any sum


def padded(values: np.ndarray, multiple: int, fill: float = 0, axis: int = 0) -> np.ndarray:
    """Lengthen an axis to a multiple of this."""
    widths = [(0, -length % multiple if i == axis else 0) for i, length in enumerate(values.shape)]
    return np.pad(values, widths, constant_values=fill) if widths[axis][1] else values


def padded_genes(genes: Genes) -> Genes:
    """Add genes that are never expressed, up to a whole number of slabs."""
    w, b = (None if q is None else _padded_gaussian(q, _GENES) for q in (genes.w, genes.b))
    assert w is not None
    w.mean[len(genes.r) :, 0] = _ABSENT
    return Genes(w, b, padded(genes.r, _GENES, 1), padded(genes.w_prior_sd, _GENES, 1), np.float32(genes.b_prior_sd))


def by_cells(kernel: Callable[..., Any], cells: Cells, z: Gaussian | None, genes: Genes, *shared: Any) -> Any:
    """Run `kernel(data, *shared)` on slabs of cells. Each part of its result has a row for each cell."""
    on_device, shared = jax.device_put((padded_genes(genes), shared))

    def slabs() -> Iterator[Data]:
        for rows in even_slices(len(cells.batch), _CELLS):
            yield Data(_padded_cells(cells.at(rows), _CELLS), z and _padded_gaussian(z.at(rows), _CELLS), on_device)  # type: ignore[arg-type]

    return _joined([_call(kernel, data, *shared) for data in slabs()], len(cells.batch))


def step_cells(cells: Cells, z: Gaussian, genes: Genes, *, score: bool = False) -> Step:
    """Update each cell's factors."""

    def kernel(data: Data) -> Step:
        result = step(data, "z", score=score)
        return result._replace(elbo=result.elbo and {site: result.elbo[site] for site in ("counts", "z")})

    return by_cells(kernel, cells, z, genes)


class GeneSlabs:
    """Some cells' counts, cut by genes and kept on the device."""

    def __init__(self, cells: Cells) -> None:
        self._n_cells = len(cells.batch)
        self._multiple = max(_CELLS, 2 ** (self._n_cells.bit_length() - 4))  # wastes at most an eighth
        whole = _padded_cells(cells, self._multiple)
        self._columns = even_slices(whole.counts.shape[1], _GENES // 2)  # narrower, since these are far taller
        self._slabs = [jax.device_put(whole._replace(counts=whole.counts[:, columns])) for columns in self._columns]

    def step(self, name: str, z: Gaussian, genes: Genes) -> tuple[Genes, float]:
        """Update the site "w" or "b". Also return the ELBO before that, which only the former computes."""
        z, whole, results = jax.device_put(_padded_gaussian(z, self._multiple)), padded_genes(genes), []
        for columns, cells in zip(self._columns, self._slabs, strict=True):
            some = jax.tree.map(lambda values, columns=columns: values[columns] if values.ndim else values, whole)
            results.append(_call(step, Data(cells, z, some), name, score=name == "w"))
        of_cells = [result.elbo.pop("z") for result in results if result.elbo]  # the same in every slab
        posterior, _, terms = _joined(results, len(genes.r))
        parts = [*terms.values(), np.asarray(of_cells[0])[: self._n_cells]] if terms else []
        return genes._replace(**{name: posterior}), sum(part.sum(dtype=float) for part in parts)


def _call(kernel: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with TRACING, numpyro.validation_enabled(False):  # the call returns before the work is done, and frees the lock
        return kernel(*arguments, **options)


def _joined(results: list[Any], n_rows: int) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate([np.asarray(part) for part in parts])[:n_rows], *results)


def _padded_gaussian(q: Gaussian, multiple: int) -> Gaussian:
    return Gaussian(padded(q.mean, multiple), padded(q.var, multiple, float(TINY)))


def _padded_cells(cells: Cells, multiple: int) -> Cells:
    counts = padded(padded(cells.counts, _GENES, axis=1), multiple)
    return Cells(counts, padded(cells.log_size, multiple, _ABSENT), padded(cells.batch, multiple))

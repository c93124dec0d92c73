"""Choosing among the models."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analysis._comparison import held_out_scores
from .._anndata import _reading as read
from .._anndata._batches import model_labels
from .._anndata._depths import measure
from .._anndata._locating import counts_layer
from .._anndata._store import read_stored
from .._base import _messages as messages
from .._base._checks import Seed, positive, whole
from .._models import Plan
from .._normalise._reference import depth_floor

_LEAST_FITTED = 10  # cells; on fewer, a score says more of the priors than of the model
_LEAST_HELD_OUT = 2  # cells, for a standard error


def compare(
    adata: AnnData,
    models: Mapping[str, Mapping[str, Any]],
    *,
    layer: str | None = None,
    mask_var: read.Mask = None,
    held_out: float = 0.2,
    max_cells: int = 20_000,
    rng: Seed = 0,
) -> pd.DataFrame:
    """Fit several models to some of the cells, and score how well each predicts the others.

    A held-out cell's capture and its component or group are integrated out, so no model sees anything of it first.
    Near-empty barcodes are left out, and `adata` is not changed.

    Parameters
    ----------
    adata
        Raw UMI counts.
    models
        For each name, the arguments of :func:`~nbvcp.tl.nbvcp` that choose a model: `variable_capture`, `shared_p`,
        `zero_inflated`, `groupby`, `n_components`, `n_factors`, `batch_key`, `priors` and `svi`.
    layer, mask_var
        As in :func:`~nbvcp.tl.nbvcp`, for all models.
    held_out
        The share of the cells to score on.
    max_cells
        A random subsample of this many cells stands for a larger data set.
    rng
        Seeds the choice of cells, and mixtures.

    Returns
    -------
    One row a model: the chosen one first, and the others from best to worst.

    `log_predictive`
        The mean log probability of a held-out cell, in nats.
    `difference`, `difference_se`
        The same, less that of the best-scoring model, and the standard error of that paired difference.
    `n_parameters`
        How many parameters all cells share.
    `chosen`
        True for the model with the fewest parameters within two standard errors of the best.
    `converged`
        Whether the fit converged.
    `lower_bound`
        True for factors, whose score is the cell's ELBO and so understates the model.

    Examples
    --------
    >>> import nbvcp as nv
    >>> table = nv.tl.compare(nv.datasets.pbmc(), {"default": {}, "own p": {"shared_p": False}})
    >>> table.index[0]
    'own p'
    """
    if not isinstance(models, Mapping) or not models:
        raise TypeError('`models` must map names to arguments, as in {"default": {}, "own p": {"shared_p": False}}.')
    plans = {name: _plan(name, arguments) for name, arguments in models.items()}
    if positive(held_out, "held_out") >= 1:
        raise ValueError("`held_out` must be a share below 1.")
    stored = read_stored(adata)
    layer = counts_layer(stored, layer)
    generator = np.random.default_rng(rng)
    labels = {name: model_labels(adata, plan) for name, plan in plans.items()}

    start = messages.info(f"comparing {len(plans)} models")
    statistics, depth = measure(stored, layer, read.gene_mask(adata, mask_var))
    usable = (depth.total >= depth_floor(depth.total)) & (statistics.totals > 0)
    rows, testing = _subsample(np.flatnonzero(usable), whole(max_cells, "max_cells"), held_out, generator)
    counts = statistics.counts.take(rows, depth.genes)
    labels = {name: of_all_cells.of(rows) for name, of_all_cells in labels.items()}
    seed = int(generator.integers(2**32))
    table = held_out_scores(counts, testing, plans, labels, seed)
    for name in table.index[~table["converged"]]:
        messages.warn(f"The fit of {name!r} did not converge: give it `svi=nv.SVIOptions(max_steps=...)`.")
    messages.finished(start, f"chose {table.index[0]!r}")
    return table


def _subsample(
    cells: np.ndarray, most: int, held_out: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to use, and a mask of those among them that are held out."""
    rows = np.sort(rng.permutation(cells)[:most])
    testing = rng.permutation(len(rows)) < held_out * len(rows)
    if np.count_nonzero(testing) < _LEAST_HELD_OUT or np.count_nonzero(~testing) < _LEAST_FITTED:
        raise ValueError(
            f"{len(rows)} cells are too few: {_LEAST_FITTED} are needed to fit, and {_LEAST_HELD_OUT} to hold out."
        )
    return rows, testing


def _plan(name: str, arguments: Mapping[str, Any]) -> Plan:
    allowed = list(Plan.__dataclass_fields__)
    if not isinstance(arguments, Mapping) or set(arguments) - set(allowed):
        raise TypeError(f"Model {name!r} must be a dictionary with keys from {allowed}, not {arguments!r}.")
    return Plan.of(**arguments)

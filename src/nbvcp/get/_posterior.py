"""Posterior draws for ArviZ."""

from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from .. import _input as read
from .._draws import draw_parameters
from .._layers import require_memory
from .._options import Seed, whole
from .._store import fitted_counts, read_fit

if TYPE_CHECKING:
    from xarray import DataTree

_CHAINS = 2  # the draws are independent, but ArviZ's summaries expect chains


def posterior(
    adata: AnnData,
    *,
    genes: read.Selection = None,
    cells: read.Selection = None,
    n_draws: int = 250,
    predictive: bool = False,
    layer: str | None = None,
    rng: Seed = 0,
    key: str = "nbvcp",
) -> "DataTree":
    """Draw from the variational posterior, into the container that ArviZ uses. It needs the `arviz` extra.

    Parameters
    ----------
    adata
        A fitted object.
    genes, cells
        Names, positions or a Boolean mask; by default all. Features outside the fit are left out.
    n_draws
        The number of draws in each of two chains. They are independent, so R-hat says nothing of the fit.
    predictive
        Add posterior predictive counts, and the observed ones.
    layer
        The layer that holds the counts, if they have moved since the fit.
    rng
        Seeds the draws.
    key
        The key of the fit.

    Returns
    -------
    A tree whose `posterior` has `p`, `r`, `capture` and, by model, `gate`, over the coordinates `gene`, `cell` and
    `group`. With `predictive`, `posterior_predictive` and `observed_data` each have `counts`.

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.datasets.pbmc()
    >>> nv.tl.nbvcp(adata, outputs=())
    >>> nv.get.posterior(adata, genes=["CD79A", "LYZ"]).posterior["r"].shape
    (2, 250, 2)
    """
    try:
        from arviz_base import from_dict
    except ImportError as error:
        raise ImportError("`nv.get.posterior` needs ArviZ: install nbvcp with its `arviz` extra.") from error

    whole_fit = read_fit(adata, key)
    rows, columns = read.positions(adata.obs_names, cells, "cells"), read.positions(adata.var_names, genes, "genes")
    columns = columns[whole_fit.genes.fitted[columns]]
    if not len(columns):
        raise ValueError("None of these genes is in the fit.")
    fit, total_draws = whole_fit.subset(rows, columns), _CHAINS * whole(n_draws, "n_draws")
    values = 3 * len(rows) + (8 + 2 * len(fit.groups)) * len(columns) + predictive * len(rows) * len(columns)
    require_memory(8 * total_draws * values, "These draws", "Choose fewer `genes` or `cells`, or lower `n_draws`.")

    generator = np.random.default_rng(rng)
    drawn, variant = draw_parameters(fit, total_draws, generator), fit.variant
    p = drawn.theta / (drawn.theta + fit.mean_capture)
    variables = {
        "p": (p[:, 0], []) if variant.shared_p else (p, ["gene"]),
        "r": (drawn.r, ["gene", "group"]) if variant.grouped else (drawn.r[..., 0], ["gene"]),
        "capture": (drawn.relative_capture * (fit.capture / fit.cells.relative_capture), ["cell"]),
    }
    if variant.zero_inflated:
        variables["gate"] = (drawn.gate, ["gene"])

    def in_chains(values: np.ndarray) -> np.ndarray:
        return values.reshape(_CHAINS, n_draws, *values.shape[1:])

    groups = {"posterior": {name: in_chains(values) for name, (values, _) in variables.items()}}
    if predictive:
        with fitted_counts(adata, whole_fit, layer) as counts:
            groups["observed_data"] = {"counts": counts.take(rows, columns).toarray()}
        groups["posterior_predictive"] = {"counts": in_chains(drawn.counts(fit.cells.group, generator))}
    return from_dict(
        groups,
        sample_dims=["chain", "draw"],
        dims={name: dims for name, (_, dims) in variables.items()} | {"counts": ["cell", "gene"]},
        coords={"gene": adata.var_names[columns].tolist(), "cell": adata.obs_names[rows].tolist(), "group": fit.groups},
        check_conventions=False,
    )

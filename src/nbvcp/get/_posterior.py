"""Posterior draws for ArviZ."""

from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from .._anndata import _reading as read
from .._anndata._depths import fitted_counts
from .._anndata._store import read_stored
from .._base._checks import Seed, whole
from .._base._docs import documented
from .._base._memory import require_memory

if TYPE_CHECKING:
    from xarray import DataTree

_CHAINS = 2  # the draws are independent, but ArviZ's summaries expect chains


@documented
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
    {layer, rng, key}

    Returns
    -------
    A tree whose `posterior` has `r`, `capture` and, by model, `p`, `gate`, `factors` and `loadings`, over the
    coordinates `gene`, `cell`, `group` and `factor`. With `predictive`, `posterior_predictive` and `observed_data`
    each have `counts`.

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

    stored = read_stored(adata, key)
    whole_fit, _ = stored.fitted()
    rows, columns = read.positions(adata, "obs", cells), read.positions(adata, "var", genes)
    if not len(columns := columns[whole_fit.fitted[columns]]):
        raise ValueError("None of these genes is in the fit.")
    fit, total_draws = whole_fit.subset(rows, columns), _CHAINS * whole(n_draws, "n_draws")
    variables = fit.variables()
    values = sum(np.size(value) for value, _ in variables.values()) + predictive * len(rows) * len(columns)
    require_memory(16 * total_draws * values, "These draws", "Choose fewer `genes` or `cells`, or lower `n_draws`.")

    generator, drawn = np.random.default_rng(rng), {name: [] for name in (*variables, "counts")}  # type: ignore[var-annotated]
    for draw in fit.draws(total_draws, generator):
        for name, (value, _) in draw.with_drawn_spike_capture(generator).variables().items():
            drawn[name].append(value)
        drawn["counts"].append(draw.of_all_counts().draw(generator) if predictive else 0)
    chains = {name: np.reshape(draws, (_CHAINS, n_draws, *np.shape(draws[0]))) for name, draws in drawn.items()}
    groups = {"posterior": {name: chains[name] for name in variables}}
    if predictive:
        statistics, _ = fitted_counts(stored, layer)
        groups["observed_data"] = {"counts": statistics.counts.take(rows, columns).toarray()}
        groups["posterior_predictive"] = {"counts": chains["counts"]}
    coords = {axis: labels for _, axes in variables.values() for axis, labels in axes.items()}
    return from_dict(
        groups,
        sample_dims=["chain", "draw"],
        dims={name: list(axes) for name, (_, axes) in variables.items()} | {"counts": ["cell", "gene"]},
        coords=coords | {"gene": list(read.names(adata, "var")[columns]), "cell": list(read.names(adata, "obs")[rows])},
        check_conventions=False,
    )

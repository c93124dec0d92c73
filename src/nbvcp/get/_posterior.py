"""Posterior draws for ArviZ."""

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from .._anndata import _reading as read
from .._anndata._depths import fitted_counts
from .._anndata._store import read_stored
from .._base._checks import Seed, whole
from .._base._docs import documented
from .._base._memory import require_memory
from .._models import Fit

if TYPE_CHECKING:
    from xarray import DataTree

_CHAINS = 2  # the draws are independent, but ArviZ's summaries expect chains
_BYTES_OF_A_DRAW = 16  # float64, in a list and then in an array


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
) -> "DataTree":  # noqa: UP037  (xarray is optional, and `inspect.signature` evaluates a bare name)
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
    rows = read.positions(adata, "obs", cells)
    columns = read.positions(adata, "var", genes)
    columns = columns[whole_fit.fitted[columns]]
    if len(columns) == 0:
        raise ValueError("None of these genes is in the fit.")
    fit = whole_fit.subset(rows, columns)

    posterior = _draw_chains(fit, whole(n_draws, "n_draws"), np.random.default_rng(rng), with_counts=predictive)
    groups = {"posterior": posterior}
    if predictive:
        statistics, _ = fitted_counts(stored, layer)
        groups["observed_data"] = {"counts": statistics.counts.take(rows, columns).toarray()}
        groups["posterior_predictive"] = {"counts": posterior.pop("counts")}

    dims = {"counts": ["cell", "gene"]}
    coords = {}
    for name, (_, axes) in fit.variables().items():
        dims[name] = list(axes)
        coords.update(axes)
    coords["gene"] = list(read.names(adata, "var")[columns])
    coords["cell"] = list(read.names(adata, "obs")[rows])
    return from_dict(groups, sample_dims=["chain", "draw"], dims=dims, coords=coords, check_conventions=False)


def _draw_chains(fit: Fit, n_draws: int, rng: np.random.Generator, *, with_counts: bool) -> dict[str, np.ndarray]:
    """Return chains × draws × its own axes for each variable, and for "counts" if they are asked for."""
    n_values = sum(np.size(value) for value, _ in fit.variables().values())
    if with_counts:
        n_values += len(fit.relative_capture) * len(fit.r)
    n_bytes = _BYTES_OF_A_DRAW * _CHAINS * n_draws * n_values
    require_memory(n_bytes, "These draws", "Choose fewer `genes` or `cells`, or lower `n_draws`.")

    drawn = defaultdict(list)
    for draw in fit.draws(_CHAINS * n_draws, rng):
        for name, (value, _) in draw.with_drawn_spike_capture(rng).variables().items():
            drawn[name].append(value)
        if with_counts:
            drawn["counts"].append(draw.of_all_counts().draw(rng))
    return {name: np.reshape(values, (_CHAINS, n_draws, *np.shape(values[0]))) for name, values in drawn.items()}

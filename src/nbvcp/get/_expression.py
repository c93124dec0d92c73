"""Outputs for chosen genes and cells."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from .._analysis._dense import bounds, draws
from .._analysis._layers import OUTPUTS, build_layer
from .._anndata import _reading as read
from .._anndata._depths import fitted_counts
from .._anndata._store import read_fit, read_stored
from .._base._checks import Seed, one_of, positive, whole
from .._base._docs import documented
from .._base._memory import require_memory
from .._counts import open_counts
from .._normalise._layers import SPARSE

_BYTES_OF_A_VALUE = 4  # float32
_BYTES_OF_A_DRAW = 32  # or of an interval's bound: four float64 arrays at once, as it is computed
_LEAST_SHAPE = 1e-12  # keeps the Beta distribution defined for a gene that holds all the molecules


@documented
def expression(
    adata: AnnData,
    kind: str,
    *,
    genes: read.Selection = None,
    cells: read.Selection = None,
    interval: float | None = None,
    n_draws: int | None = None,
    layer: str | None = None,
    rng: Seed = 0,
    key: str = "nbvcp",
) -> pd.DataFrame:
    """Compute any output for chosen genes and cells, without building its layer.

    The values are those that the layer would hold, also after slicing, saving and loading.

    Parameters
    ----------
    adata
        A fitted object that still holds its counts.
    kind
        `"norm"`, `"log1p"`, `"resampled"`, `"resampled_log1p"`, `"denoised"`, `"fractions"` or `"residuals"`.
    genes, cells
        Names, positions or a Boolean mask; by default all.
    interval
        For `denoised` and `fractions`: also return the central credible interval with this probability.
    n_draws
        For `denoised` and `fractions`: return this many posterior draws instead.
    {layer, rng, key}

    Returns
    -------
    Cells × genes. With `interval`, the columns have an outer level of `"mean"`, `"lower"` and `"upper"`. With
    `n_draws`, the rows have an outer level that numbers the draws. Both take the fitted parameters as known,
    but for a capture that spike-ins have measured.

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.datasets.pbmc()
    >>> nv.tl.nbvcp(adata, outputs=())
    >>> molecules = nv.get.expression(adata, "denoised", genes=["CD79A", "LYZ"], interval=0.95)
    >>> molecules["upper"].shape
    (700, 2)
    """
    one_of(kind, OUTPUTS, "kind")
    n_tables = _n_posterior_tables(kind, interval, n_draws)
    rows = read.positions(adata, "obs", cells)
    columns = read.positions(adata, "var", genes)
    stored = read_stored(adata, key)
    whole_fit, depth = stored.fitted()
    n_bytes = (_BYTES_OF_A_VALUE + _BYTES_OF_A_DRAW * n_tables) * len(rows) * len(columns)
    require_memory(n_bytes, "This table", "Choose fewer `genes` or `cells`.")

    statistics, _ = fitted_counts(stored, layer)
    block = statistics.counts.take(rows, columns)
    fit = whole_fit.subset(rows, columns)
    cell_names = read.names(adata, "obs")[rows]
    gene_names = read.names(adata, "var")[columns]

    def frame(values: np.ndarray, index: pd.Index = cell_names) -> pd.DataFrame:
        return pd.DataFrame(values.reshape(len(index), -1), index=index, columns=gene_names, copy=False)

    if n_draws is not None:
        index = pd.MultiIndex.from_product([range(n_draws), cell_names], names=["draw", "cell"])
        return frame(draws(kind, block, fit, n_draws, np.random.default_rng(rng)), index)
    values = build_layer(kind, open_counts(block, fractional=True), depth.subset(rows, columns), fit)
    mean = frame(values.toarray() if kind in SPARSE else values)
    if interval is None:
        return mean
    lower, upper = bounds(kind, block, fit, interval)
    return pd.concat({"mean": mean, "lower": frame(lower), "upper": frame(upper)}, axis=1)


def _n_posterior_tables(kind: str, interval: float | None, n_draws: int | None) -> int:
    """Check the arguments that ask for the posterior, and return how many cells × genes tables they need."""
    if interval is None and n_draws is None:
        return 0
    asks_for_both = interval is not None and n_draws is not None
    if asks_for_both or kind not in ("denoised", "fractions"):
        raise ValueError("Pass one of `interval` and `n_draws`, and only for `denoised` or `fractions`.")
    if interval is None:
        return whole(n_draws, "n_draws")
    positive(interval, "interval", most=1)
    return 3  # the mean and both bounds


@documented
def composition(
    adata: AnnData, *, genes: read.Selection = None, interval: float = 0.95, key: str = "nbvcp"
) -> pd.DataFrame:
    """Describe the population's composition: the Dirichlet(r) from which each cell's fractions are drawn.

    With a `p` for each gene or gates, compositions are not Dirichlet, and each gene gets the Beta distribution
    that has its mean fraction and its variance.

    Parameters
    ----------
    adata
        A fitted object.
    genes
        Names, positions or a Boolean mask; by default all.
    interval
        The share of cells whose fraction lies between `lower` and `upper`.
    {key}

    Returns
    -------
    One row a gene (for groups or components, a group and a gene), with its `concentration`, and the `mean`, `sd`,
    `lower` and `upper` of its fraction among cells.

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.datasets.pbmc()
    >>> nv.tl.nbvcp(adata, outputs=())
    >>> round(float(nv.get.composition(adata)["mean"].sum()), 6)
    1.0
    """
    positive(interval, "interval", most=1)
    columns = read.positions(adata, "var", genes)
    fit, _ = read_fit(adata, key)
    gene_names = read.names(adata, "var")[columns]
    tables = {}
    for group, (mean, concentration) in fit.subset(genes=columns).compositions().items():
        of_other_genes = concentration * (1 / mean - 1)
        beta = stats.beta(concentration, np.maximum(of_other_genes, _LEAST_SHAPE))
        lower, upper = beta.interval(interval)
        summary = {"concentration": concentration, "mean": mean, "sd": beta.std(), "lower": lower, "upper": upper}
        tables[group] = pd.DataFrame(summary, index=gene_names)
    if "" in tables:  # a single population
        return tables[""]
    return pd.concat(tables, names=["group", "gene"])

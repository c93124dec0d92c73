"""Plots with a point for each gene."""

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from .._anndata._subsample import MISFIT_FOLD, Subsample, format_ratio
from .._base._docs import documented
from .._models import Fit
from . import _style as style

_FAR_OFF = 4  # standard deviations; counts are skewed, so many pass 3 under the model too
_ROOM_FOR_LEGEND = 5  # times the highest point
_N_NAMED = 6  # of the worst-fitted genes; more labels crowd a panel


@documented
def dispersion(
    adata: AnnData,
    *,
    n_named: int = 6,
    layer: str | None = None,
    key: str = "nbvcp",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Plot each gene's dispersion against its mean, with 95% intervals, and name the worst-fitted genes.

    With a shared `p` the model's `1 / r` only mirrors the mean, and is drawn beside the genes' own dispersions.

    Parameters
    ----------
    {adata}
    n_named
        The most genes to name, of those that vary over twice or under half as much as the model expects.
    {layer, key, ax, show}

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.tl.nbvcp(nv.datasets.pbmc(), copy=True)
    >>> ax = nv.pl.dispersion(adata, show=False)
    """
    subsample = Subsample(adata, key, layer)
    ax = draw_dispersion(subsample, ax, n_named)
    ax.set_title(ax.get_title() + style.parent_note(adata, subsample.fit), wrap=True)
    return style.finish(ax, show)


@documented
def mean_variance(
    adata: AnnData, *, layer: str | None = None, key: str = "nbvcp", ax: Axes | None = None, show: bool | None = None
) -> Axes | None:
    """Plot each gene's observed variance beside the model's, and that of Poisson counts at the same captures.

    Parameters
    ----------
    {adata, layer, key, ax, show}

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.tl.nbvcp(nv.datasets.pbmc(), copy=True)
    >>> ax = nv.pl.mean_variance(adata, show=False)
    """
    return style.finish(draw_mean_variance(Subsample(adata, key, layer), ax), show)


@documented
def zeros(
    adata: AnnData, *, layer: str | None = None, key: str = "nbvcp", ax: Axes | None = None, show: bool | None = None
) -> Axes | None:
    """Plot each gene's observed share of zeros against what thinning alone predicts; with gates too, if fitted.

    Parameters
    ----------
    {adata, layer, key, ax, show}

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.tl.nbvcp(nv.datasets.pbmc(), copy=True)
    >>> ax = nv.pl.zeros(adata, show=False)
    """
    return style.finish(draw_zeros(Subsample(adata, key, layer), ax), show)


def draw_dispersion(subsample: Subsample, ax: Axes | None, n_named: int = _N_NAMED) -> Axes:
    """Draw :func:`dispersion`."""
    fit = subsample.fit
    worst = subsample.worst(n_named)
    shown = fit.subset(genes=fit.mean > 0)
    reach = np.exp(1.96 * shown.dispersion_sd / shown.dispersion)  # of a 95% interval on the log scale
    ax = style.axes(ax)
    style.intervals(ax, x=(shown.mean, shown.mean), y=(shown.dispersion / reach, shown.dispersion * reach))
    style.dots(ax, shown.mean, shown.dispersion, style.BLUE, "the gene's own")
    if not np.allclose(shown.dispersion * shown.r, 1):
        _draw_model_dispersion(shown, ax)
    ax.set(xscale="log", yscale="log", xlabel="mean count", ylabel="dispersion", title="Dispersion")
    below_legend = 0.72
    style.name_points(ax, subsample.names(worst), fit.mean[worst], fit.dispersion[worst], highest=below_legend)
    style.legend(ax, loc="upper right")
    return ax


def _draw_model_dispersion(fit: Fit, ax: Axes) -> None:
    """Draw the median of the model's 1 / r in bands of the mean, over the range in which own dispersions lie."""
    genes = pd.DataFrame({"mean": fit.mean, "model": 1 / fit.r})
    bands = genes.groupby(np.round(4 * np.log(fit.mean))).median()
    ax.plot(bands["mean"], bands["model"], color=style.ORANGE, label="the model's 1 / r")
    bottom = min(fit.dispersion.min() / 3, bands["model"].min())
    ax.set(yscale="log", ylim=(bottom, fit.dispersion.max() * 3))


def draw_misfit(subsample: Subsample, ax: Axes) -> None:
    """Draw how much more each well-measured gene varies than the model expects."""
    table = subsample.well_measured.query("mean_observed > 0")
    ax.axhspan(1 / MISFIT_FOLD, MISFIT_FOLD, color=style.PALE_BLUE, linewidth=0)
    ax.axhline(1, color=style.BLUE, linewidth=0.8)
    style.dots(ax, table["mean_observed"], table["residual_variance"], style.GREY)
    ax.set(
        xscale="log",
        yscale="log",
        xlabel="mean count",
        ylabel="variance / the model's",
        title=f"Misfit: {len(subsample.misfits):,} of {len(table):,} genes outside the band",
    )
    named = table.loc[subsample.worst(_N_NAMED)]
    x = named["mean_observed"].to_numpy()
    y = named["residual_variance"].to_numpy()
    style.name_points(ax, subsample.names(named.index), x, y)
    style.plain_log_ticks(ax.yaxis)


def draw_worst_gene(subsample: Subsample, ax: Axes) -> None:
    """Draw each cell's count against the model's mean for it, for the worst-fitted gene or else the top one.

    Misfit is measured cell by cell, so a histogram of all cells, as in `ppc`, can hide it.
    """
    any_misfit = not subsample.misfits.empty
    gene = subsample.worst(1) if any_misfit else subsample.typical(1)
    model = subsample.fit.subset(genes=gene).of_all_counts()
    counts = subsample.counts[:, gene].toarray().ravel()
    mean = model.mean.ravel()
    far = (counts - mean) ** 2 > _FAR_OFF**2 * model.variance.ravel()
    style.dots(ax, mean[~far], counts[~far], style.GREY, "cells")
    style.dots(ax, mean[far], counts[far], style.VERMILION, f"over {_FAR_OFF} deviations off")
    line = np.geomspace(mean.min(), mean.max(), 100)
    ax.plot(line, line, color=style.BLUE, label="the model's mean")
    ax.set_yscale("symlog", linthresh=1, linscale=0.4)
    ax.set(xscale="log", xlabel="expected count", ylabel="observed count")
    ax.set_ylim(-0.3, _ROOM_FOR_LEGEND * max(counts.max(), mean.max(), 1))
    style.plain_log_ticks(ax.xaxis)
    style.legend(ax, loc="upper left", fontsize="x-small")
    ratio = format_ratio(subsample.goodness["residual_variance"][gene[0]])
    kind = "Worst-fitted" if any_misfit else "Top"
    (name,) = subsample.names(gene)
    ax.set_title(f"{kind} gene: {name}\n{ratio} times the model's variance", **style.PLAIN)


def draw_mean_variance(subsample: Subsample, ax: Axes | None) -> Axes:
    """Draw :func:`mean_variance`."""
    table = subsample.goodness
    capture = subsample.fit.relative_capture
    shown = table[table["mean_observed"] > 0]
    mean = shown["mean_observed"].to_numpy()
    grid = np.geomspace(mean.min(), mean.max(), 100) if len(mean) else mean
    ax = style.axes(ax)
    # As a ratio to the mean, since on the usual axes every model hugs the diagonal.
    style.dots(ax, mean, shown["variance_observed"] / mean, style.GREY, "observed")
    style.dots(ax, mean, shown["variance_expected"] / shown["mean_expected"], style.BLUE, "model")
    poisson = 1 + grid * capture.var() / capture.mean() ** 2
    ax.plot(grid, poisson, "--", color=style.ORANGE, label="Poisson, given capture")
    ax.set(xscale="log", yscale="log", xlabel="observed mean count", ylabel="variance / mean", title="Variance")
    low, high = ax.get_ylim()
    ax.set_ylim(low, high * (high / low) ** 0.25)  # room for the legend
    worst = subsample.worst(_N_NAMED)
    named = table.loc[worst]
    x = named["mean_observed"].to_numpy()
    y = named["variance_observed"].to_numpy() / np.maximum(x, 1e-300)
    style.name_points(ax, subsample.names(worst), x, y)
    style.legend(ax, loc="upper left")
    return ax


def draw_zeros(subsample: Subsample, ax: Axes | None) -> Axes:
    """Draw :func:`zeros`."""
    table = subsample.goodness.dropna()
    ax = style.axes(ax)
    ax.plot([0, 1], [0, 1], color=style.GREY, linewidth=0.8, label="as predicted")
    style.dots(ax, table["zeros_ungated"], table["zeros_observed"], style.BLUE, "thinning alone")
    if not np.allclose(table["zeros_expected"], table["zeros_ungated"]):
        style.dots(ax, table["zeros_expected"], table["zeros_observed"], style.ORANGE, "with gates")
    ax.set(xlabel="predicted share of zeros", ylabel="observed share of zeros", title="Zeros")
    style.legend(ax, loc="lower right")
    return ax

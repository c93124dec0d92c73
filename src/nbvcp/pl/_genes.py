"""Plots with a point for each gene."""

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from .._anndata._sample import MISFIT_FOLD, CellSample, times
from .._base._docs import documented
from .._models import Fit
from . import _style as style

_FAR_OFF = 4  # standard deviations; counts are skewed, so many pass 3 under the model too
_ROOM_FOR_LEGEND = 5  # times the highest point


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
    ax = draw_dispersion(sample := CellSample(adata, key, layer), ax, n_named)
    ax.set_title(ax.get_title() + style.parent_note(adata, sample.fit), wrap=True)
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
    return style.finish(draw_mean_variance(CellSample(adata, key, layer), ax), show)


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
    return style.finish(draw_zeros(CellSample(adata, key, layer), ax), show)


def draw_dispersion(sample: CellSample, ax: Axes | None, n_named: int = 6) -> Axes:
    """Draw :func:`dispersion`."""
    fit, worst = sample.fit, sample.worst(n_named)
    shown = fit.subset(genes=fit.mean > 0)
    reach = np.exp(1.96 * shown.dispersion_sd / shown.dispersion)
    ax = style.axes(ax)
    style.intervals(ax, shown.mean, shown.dispersion / reach, shown.dispersion * reach)
    style.dots(ax, shown.mean, shown.dispersion, style.BLUE, "the gene's own")
    if not np.allclose(shown.dispersion * shown.r, 1):
        _draw_model_dispersion(shown, ax)
    ax.set(xscale="log", yscale="log", xlabel="mean count", ylabel="dispersion", title="Dispersion")
    style.name_points(ax, sample.names(worst), fit.mean[worst], fit.dispersion[worst], highest=0.72)  # below the legend
    style.legend(ax, loc="upper right")
    return ax


def _draw_model_dispersion(fit: Fit, ax: Axes) -> None:
    """Draw the median of the model's 1 / r in bands of the mean, over the range in which own dispersions lie."""
    band = pd.DataFrame({"mean": fit.mean, "model": 1 / fit.r}).groupby(np.round(4 * np.log(fit.mean))).median()
    limits = np.array([fit.dispersion.min() / 3, fit.dispersion.max() * 3])
    ax.plot(band["mean"], band["model"], color=style.ORANGE, label="the model's 1 / r")
    ax.set(yscale="log", ylim=(min(limits[0], band["model"].min()), limits[1]))


def draw_misfit(sample: CellSample, ax: Axes) -> None:
    """Draw how much more each well-measured gene varies than the model expects."""
    table = sample.well_measured.query("mean_observed > 0")
    ax.axhspan(1 / MISFIT_FOLD, MISFIT_FOLD, color=style.PALE_BLUE, linewidth=0)
    ax.axhline(1, color=style.BLUE, linewidth=0.8)
    style.dots(ax, table["mean_observed"], table["residual_variance"], style.GREY)
    ax.set(
        xscale="log",
        yscale="log",
        xlabel="mean count",
        ylabel="variance / the model's",
        title=f"Misfit: {len(sample.misfits):,} of {len(table):,} genes outside the band",
    )
    named = table.loc[sample.worst(6)]
    style.name_points(ax, sample.names(named.index), *named[["mean_observed", "residual_variance"]].to_numpy().T)
    style.plain_log_ticks(ax.yaxis)


def draw_worst_gene(sample: CellSample, ax: Axes) -> None:
    """Draw each cell's count against the model's mean for it, for the worst-fitted gene or else the top one.

    Misfit is measured cell by cell, so a histogram of all cells, as in `ppc`, can hide it.
    """
    misfits = not sample.misfits.empty
    gene = sample.worst(1) if misfits else sample.typical(1)
    model = sample.fit.subset(genes=gene).of_all_counts()
    counts = sample.counts[:, gene].toarray().ravel()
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
    ratio = times(sample.goodness["residual_variance"][gene[0]])
    title = f"{'Worst-fitted' if misfits else 'Top'} gene: {sample.names(gene)[0]}\n{ratio} times the model's variance"
    ax.set_title(title, **style.PLAIN)


def draw_mean_variance(sample: CellSample, ax: Axes | None) -> Axes:
    """Draw :func:`mean_variance`."""
    table, capture = sample.goodness, sample.fit.relative_capture
    shown, worst = table[table["mean_observed"] > 0], sample.worst(6)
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
    named = table.loc[worst]
    x = named["mean_observed"].to_numpy()
    style.name_points(ax, sample.names(worst), x, named["variance_observed"].to_numpy() / np.maximum(x, 1e-300))
    style.legend(ax, loc="upper left")
    return ax


def draw_zeros(sample: CellSample, ax: Axes | None) -> Axes:
    """Draw :func:`zeros`."""
    table = sample.goodness.dropna()
    ax = style.axes(ax)
    ax.plot([0, 1], [0, 1], color=style.GREY, linewidth=0.8, label="as predicted")
    style.dots(ax, table["zeros_ungated"], table["zeros_observed"], style.BLUE, "thinning alone")
    if not np.allclose(table["zeros_expected"], table["zeros_ungated"]):
        style.dots(ax, table["zeros_expected"], table["zeros_observed"], style.ORANGE, "with gates")
    ax.set(xlabel="predicted share of zeros", ylabel="observed share of zeros", title="Zeros")
    style.legend(ax, loc="lower right")
    return ax

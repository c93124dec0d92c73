"""The plot of the cells' capture."""

import numpy as np
from anndata import AnnData
from matplotlib import pyplot as plt
from matplotlib.axes import Axes

from .._anndata import _reading as read
from .._anndata._sample import some
from .._anndata._store import read_fit
from .._base._docs import documented
from .._models import Fit, Labels
from . import _style as style

_MOST_POINTS = 5000
_MOST_OVERLAID = 4  # groups; more get a row each


@documented
def capture(
    adata: AnnData, *, groupby: str | None = None, key: str = "nbvcp", ax: Axes | None = None, show: bool | None = None
) -> Axes | None:
    """Plot capture against total counts with 95% intervals, and its distribution beside the prior.

    Unless the scale was given or taken from spike-ins, capture is shown relative to the mean cell's. With spike-ins,
    the plot shows each cell's RNA content against its capture instead.

    Parameters
    ----------
    {adata}
    groupby
        A column of `obs`, such as the sample, whose groups are drawn apart. More than four get a box each
        (with spike-ins, more than seven).
    {key, ax, show}

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.tl.nbvcp(nv.datasets.pbmc(), copy=True)
    >>> ax = nv.pl.capture(adata, groupby="label", show=False)
    """
    (fit, depth), labels = read_fit(adata, key), read.group_labels(adata, groupby)
    if not (filled := depth.total > 0).any():
        raise ValueError("There is nothing to plot: all cells are empty.")
    real = depth.total >= min(fit.depth_floor, depth.total.max())
    if fit.spike_capture is not None and len(labels.names) <= len(style.PALETTE):
        ax = _draw_content(fit.subset(real), depth.total[real], labels.of(real), ax)
    elif len(labels.names) > _MOST_OVERLAID:
        ax = _draw_boxes(fit.subset(real), labels.of(real), ax)
        ax.set_ylabel(str(groupby), **style.PLAIN)
    else:
        ax = _draw_points(fit.subset(filled), depth.total[filled], labels.of(filled), ax)
    known = f" (scale: {fit.capture_scale}, mean {fit.mean_capture:.2g})" * (fit.capture_scale != "assumed")
    ax.set_title(f"Capture{known}")
    return style.finish(ax, show)


def _draw_content(fit: Fit, totals: np.ndarray, labels: Labels, ax: Axes | None) -> Axes:
    rows = some(np.arange(len(totals)), _MOST_POINTS)
    shown = fit.subset(rows)
    molecules = totals[rows] / shown.capture
    ax = style.axes(ax)
    # Content is the total over capture, so an error in capture moves a cell along a diagonal.
    ends = np.column_stack([*shown.capture_posterior().interval(0.95), np.full(len(rows), np.nan)])
    path = ends.ravel(), (totals[rows, None] / ends).ravel()
    ax.plot(*path, color=style.PALE_BLUE, linewidth=0.6, rasterized=True, label="95% interval")
    for k in range(len(labels.names)):
        own = labels.codes[rows] == k
        style.dots(ax, shown.capture[own], molecules[own], style.series_style(k)["color"], among=len(rows))
    ax.set(xscale="log", yscale="log", xlabel=style.capture_axis(fit)[1], ylabel="RNA content (molecules)")
    style.plain_log_ticks(ax.xaxis, ax.yaxis)
    captions = ["95% interval", *(name or "posterior mean" for name in labels.names)]
    style.legend(ax, ax.lines[-len(captions) :], captions, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _draw_points(fit: Fit, totals: np.ndarray, labels: Labels, ax: Axes | None) -> Axes:
    rows, (unit, axis_label) = some(np.arange(len(totals)), _MOST_POINTS), style.capture_axis(fit)
    values, (low, high) = fit.capture / unit, np.divide(fit.subset(rows).capture_posterior().interval(0.95), unit)
    ax = style.axes(ax)
    style.intervals(ax, totals[rows], low, high)
    extent = np.concatenate([low, high, values])
    edges = np.geomspace(extent.min() / 1.2, min(extent.max() * 1.2, 1.02 / unit), 50 if len(labels.names) < 4 else 20)
    margin = ax.inset_axes((1.02, 0, 0.2, 1), sharey=ax)
    handles, captions = ax.get_legend_handles_labels()
    for k, name in enumerate(labels.names):
        look, own = style.series_style(k), rows[labels.codes[rows] == k]
        dots = style.dots(ax, totals[own], values[own], look["color"], among=len(rows))
        cells = np.histogram(values[labels.codes == k], edges)[0]
        outline = margin.stairs(cells / np.maximum(cells.sum(), 1), edges, orientation="horizontal", **look)
        handles.append(outline if name else dots)
        captions.append(name or "posterior mean")
    if (prior := fit.prior_of_capture()) is not None:
        handles += margin.plot(
            np.diff(prior.cdf(edges * unit)), np.sqrt(edges[1:] * edges[:-1]), "--", color="black", linewidth=1
        )
        captions.append("prior")
    ax.set(xscale="log", yscale="log", xlabel="total UMIs", ylabel=axis_label, ylim=edges[[0, -1]])
    style.plain_log_ticks(ax.xaxis, ax.yaxis)
    margin.set(xticks=[], xlabel="cells")
    margin.tick_params(which="both", left=False, labelleft=False)
    margin.grid(False)
    style.legend(ax, handles, captions, loc="upper left")
    return ax


def _draw_boxes(fit: Fit, labels: Labels, ax: Axes | None) -> Axes:
    (unit, axis_label), rows = style.capture_axis(fit), np.arange(len(labels.names))
    by_group = np.split(fit.capture[np.argsort(labels.codes)] / unit, np.bincount(labels.codes).cumsum()[:-1])
    lowest, low, median, high, highest = np.transpose([np.percentile(x, [5, 25, 50, 75, 95]) for x in by_group])
    if ax is None:
        width, height = plt.rcParams["figure.figsize"]
        _, ax = plt.subplots(
            figsize=(width, max(height, 1.2 + len(rows) * plt.rcParams["font.size"] / 65)), layout="constrained"
        )
    ax.hlines(rows, lowest, highest, color=style.GREY, linewidth=0.8, label="90% of cells")
    ax.hlines(rows, low, high, color=style.SKY, linewidth=5, label="50%")
    ax.plot(median, rows, "o", markersize=4, color="black", label="median")
    ax.set_yticks(rows, labels.names, fontsize="small", **style.PLAIN)
    ax.set(xscale="log", xlabel=axis_label, ylim=(len(rows) - 0.4, -0.6))
    style.plain_log_ticks(ax.xaxis)
    style.legend(ax, loc="upper left", bbox_to_anchor=(1, 1), markerscale=1)
    return ax

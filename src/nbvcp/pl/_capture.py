"""The plot of the cells' capture."""

import numpy as np
from anndata import AnnData
from matplotlib import pyplot as plt
from matplotlib.axes import Axes

from .._anndata import _reading as read
from .._anndata._store import read_fit
from .._anndata._subsample import at_most
from .._base._docs import documented
from .._math._clusters import members_of
from .._models import Fit, Labels
from . import _style as style

_MOST_POINTS = 5000  # more only hide each other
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
    fit, depth = read_fit(adata, key)
    labels = read.group_labels(adata, groupby)
    totals = depth.total
    if not totals.any():
        raise ValueError("There is nothing to plot: all cells are empty.")
    above_floor = totals >= min(fit.depth_floor, totals.max())
    if fit.spike_capture is not None and len(labels.names) <= len(style.PALETTE):
        ax = _draw_content(fit.subset(above_floor), totals[above_floor], labels.of(above_floor), ax)
    elif len(labels.names) > _MOST_OVERLAID:
        ax = _draw_boxes(fit.subset(above_floor), labels.of(above_floor), ax)
        ax.set_ylabel(str(groupby), **style.PLAIN)
    else:
        not_empty = totals > 0
        ax = _draw_points(fit.subset(not_empty), totals[not_empty], labels.of(not_empty), ax)
    scale = "" if fit.capture_scale == "assumed" else f" (scale: {fit.capture_scale}, mean {fit.mean_capture:.2g})"
    ax.set_title(f"Capture{scale}")
    return style.finish(ax, show)


def _draw_content(fit: Fit, totals: np.ndarray, labels: Labels, ax: Axes | None) -> Axes:
    rows = at_most(np.arange(len(totals)), _MOST_POINTS)
    shown = fit.subset(rows)
    totals = totals[rows]
    content = totals / shown.capture
    ax = style.axes(ax)
    # An error in capture moves a cell along a diagonal.
    low, high = shown.capture_posterior().interval(0.95)
    style.intervals(ax, x=(low, high), y=(totals / low, totals / high))
    for k in range(len(labels.names)):
        in_group = labels.codes[rows] == k
        style.dots(ax, shown.capture[in_group], content[in_group], style.series_style(k)["color"], among=len(rows))
    _, axis_label = style.capture_axis(fit)
    ax.set(xscale="log", yscale="log", xlabel=axis_label, ylabel="RNA content (molecules)")
    style.plain_log_ticks(ax.xaxis, ax.yaxis)
    captions = ["95% interval", *(name or "posterior mean" for name in labels.names)]
    style.legend(ax, ax.lines[-len(captions) :], captions, **style.BESIDE)
    return ax


def _draw_points(fit: Fit, totals: np.ndarray, labels: Labels, ax: Axes | None) -> Axes:
    """Draw a subsample of the cells, and in the margin a histogram of all."""
    rows = at_most(np.arange(len(totals)), _MOST_POINTS)
    unit, axis_label = style.capture_axis(fit)
    values = fit.capture / unit
    low, high = np.divide(fit.subset(rows).capture_posterior().interval(0.95), unit)
    ax = style.axes(ax)
    style.intervals(ax, x=(totals[rows], totals[rows]), y=(low, high))
    edges = _bin_edges(np.concatenate([low, high, values]), unit, n_groups=len(labels.names))
    margin = ax.inset_axes((1.02, 0, 0.2, 1), sharey=ax)
    handles, captions = ax.get_legend_handles_labels()

    for k, name in enumerate(labels.names):
        look = style.series_style(k)
        shown = rows[labels.codes[rows] == k]
        dots = style.dots(ax, totals[shown], values[shown], look["color"], among=len(rows))
        cells, _ = np.histogram(values[labels.codes == k], edges)
        outline = margin.stairs(cells / np.maximum(cells.sum(), 1), edges, orientation="horizontal", **look)
        handles.append(outline if name else dots)
        captions.append(name or "posterior mean")
    prior = fit.prior_of_capture()
    if prior is not None:
        shares = np.diff(prior.cdf(edges * unit))
        centres = np.sqrt(edges[1:] * edges[:-1])
        handles += margin.plot(shares, centres, "--", color="black", linewidth=1)
        captions.append("prior")

    ax.set(xscale="log", yscale="log", xlabel="total UMIs", ylabel=axis_label, ylim=edges[[0, -1]])
    style.plain_log_ticks(ax.xaxis, ax.yaxis)
    margin.set(xticks=[], xlabel="cells")
    margin.tick_params(which="both", left=False, labelleft=False)
    margin.grid(False)
    style.legend(ax, handles, captions, loc="upper left")
    return ax


def _bin_edges(values: np.ndarray, unit: float, n_groups: int) -> np.ndarray:
    lowest = values.min() / 1.2
    highest = min(values.max() * 1.2, 1.02 / unit)  # just past a capture of 1
    n_edges = 50 if n_groups < _MOST_OVERLAID else 20  # many fine outlines would tangle
    return np.geomspace(lowest, highest, n_edges)


def _draw_boxes(fit: Fit, labels: Labels, ax: Axes | None) -> Axes:
    unit, axis_label = style.capture_axis(fit)
    rows = np.arange(len(labels.names))
    percentiles = [
        np.percentile(fit.capture[cells] / unit, [5, 25, 50, 75, 95]) for cells in members_of(labels.codes, len(rows))
    ]
    lowest, low, median, high, highest = np.transpose(percentiles)
    if ax is None:
        width, height = plt.rcParams["figure.figsize"]
        needed = 1.2 + len(rows) * plt.rcParams["font.size"] / 65  # inches: the margins, and a line of text a row
        _, ax = plt.subplots(figsize=(width, max(height, needed)), layout="constrained")
    ax.hlines(rows, lowest, highest, color=style.GREY, linewidth=0.8, label="90% of cells")
    ax.hlines(rows, low, high, color=style.SKY, linewidth=5, label="50%")
    ax.plot(median, rows, "o", markersize=4, color="black", label="median")
    ax.set_yticks(rows, labels.names, fontsize="small", **style.PLAIN)
    ax.set(xscale="log", xlabel=axis_label, ylim=(len(rows) - 0.4, -0.6))
    style.plain_log_ticks(ax.xaxis)
    style.legend(ax, markerscale=1, **style.BESIDE)
    return ax

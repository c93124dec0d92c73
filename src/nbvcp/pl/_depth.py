"""Plots of depth: what the cells have, what it does to components, and what more of it would show."""

from math import ceil

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .. import tl
from .._anndata._subsample import Subsample
from .._base._checks import whole
from .._base._docs import documented
from .._normalise._reference import UNBIASED_RATIO
from . import _style as style

_CURVE = (0.02, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4)  # times the measured depth; closer where it bends most
_LEGEND_ROWS = 14  # that fit beside the axes


@documented
def depth_effect(
    adata: AnnData,
    *,
    n_comps: int = 10,
    layer: str | None = None,
    key: str = "nbvcp",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Plot how much of each leading component depth explains: after log-normalisation, in `log1p`, and in any factors.

    Cell types differ in depth, so on real data some of this is biology, and rightly stays.

    Parameters
    ----------
    {adata}
    n_comps
        The number of components, of the 2,000 genes that vary most.
    {layer, key, ax, show}

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.tl.nbvcp(nv.datasets.pbmc(), copy=True)
    >>> ax = nv.pl.depth_effect(adata, show=False)
    """
    subsample = Subsample(adata, key, layer, n_components=whole(n_comps, "n_comps"))
    return style.finish(draw_depth_effect(subsample, ax), show)


@documented
def saturation(
    data: AnnData | pd.DataFrame,
    groupby: str | None = None,
    *,
    layer: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Plot the genes detected in a cell against its molecules. A dot marks what was measured.

    Parameters
    ----------
    data
        Raw UMI counts, or the table of :func:`nbvcp.tl.saturation`.
    groupby
        With counts: a column of `obs` whose groups each get a curve.
    {layer, ax, show}

    Examples
    --------
    >>> import nbvcp as nv
    >>> ax = nv.pl.saturation(nv.datasets.pbmc(), show=False)
    """
    table = data if isinstance(data, pd.DataFrame) else tl.saturation(data, _CURVE, groupby, layer=layer)
    if not {"factor", "molecules", "genes"} <= set(table):
        raise TypeError("Pass an AnnData object, or the table that `nv.tl.saturation(adata)` returns.")
    ax = style.axes(ax)
    curves = list(table.groupby("group", sort=False)) if "group" in table else [("", table)]
    told_apart = len(curves) <= style.MOST_SERIES
    lines = []
    for k, (_, rows) in enumerate(curves):
        rows = rows.sort_values("factor")
        look = style.series_style(k if told_apart else 0)
        marker = "_" if len(rows) == 1 else ""  # one point makes no line
        lines += ax.plot(rows["molecules"], rows["genes"], marker=marker, **look)
        measured = rows[rows["factor"] == 1]
        ax.plot(measured["molecules"], measured["genes"], "o", color=look["color"])
    ax.set(xlabel="mean UMIs in a cell", ylabel="mean genes detected", xlim=(0, None), ylim=(0, None))
    ax.set_title("Saturation (dots are measured)")
    if "group" in table and told_apart:
        names = [name for name, _ in curves]
        style.legend(ax, lines, names, ncols=ceil(len(lines) / _LEGEND_ROWS) or 1, **style.BESIDE)
    return style.finish(ax, show)


def draw_totals(subsample: Subsample, ax: Axes) -> None:
    """Draw the cells' totals, with the reference and the floor."""
    totals = subsample.whole_depth.total
    totals = totals[totals > 0]
    reference = subsample.depth.reference[0]
    floor = subsample.fit.depth_floor
    in_view = [totals.min(), totals.max(), reference / UNBIASED_RATIO, reference]
    if floor > 1:
        in_view.append(floor)
    starts = np.round(np.geomspace(min(in_view) / 1.3, max(in_view) * 1.3 + 2, 50))
    edges = np.unique(starts.clip(1)) - 0.5
    # Bins hold whole numbers, so the lowest are wider than the rest, and are scaled down to match.
    widths = np.diff(np.log(edges))
    cells, _ = np.histogram(totals, edges)
    heights = cells * widths[-1] / widths
    ax.stairs(heights, edges, fill=True, color=style.PALE_BLUE)
    ax.axvline(reference, color=style.BLUE, label=f"reference: {reference:,.0f}")
    ax.axvline(reference / UNBIASED_RATIO, color=style.BLUE, linestyle=":", label="half: unbiased down to here")
    if floor > 1:
        ax.axvline(floor, color=style.VERMILION, linestyle="--", label=f"floor for barcodes: {floor:,.0f}")
    ax.set(xscale="log", xlabel="total UMIs", ylabel="cells", title="Depth of the cells", ylim=(0, 1.4 * heights.max()))
    style.plain_log_ticks(ax.xaxis)
    style.legend(ax, loc="upper right", frameon=True, framealpha=1, edgecolor="none", fontsize="x-small")


def draw_depth_effect(subsample: Subsample, ax: Axes | None) -> Axes:
    """Draw :func:`depth_effect`."""
    methods = subsample.depth_in_components
    ax = style.axes(ax)
    width = 0.8 / len(methods)
    colours = style.ORANGE, style.BLUE, style.GREEN
    for k, (name, (explained, _)) in enumerate(methods.items()):
        x = np.arange(1, len(explained) + 1) + (k + 0.5) * width - 0.4
        ax.bar(x, explained, width=width, color=colours[k], label=name)
    ax.set(xlabel="component", ylabel="R² with log total UMIs", title="Depth in the components", ylim=(0, 1))
    ax.xaxis.set_major_locator(MaxNLocator(12, integer=True))
    ax.set_xlim(0.4, max(len(explained) for explained, _ in methods.values()) + 0.6)
    style.legend(ax, loc="upper right")
    return ax

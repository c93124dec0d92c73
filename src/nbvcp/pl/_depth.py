"""Plots of depth: what the cells have, what it does to components, and what more of it would show."""

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .. import tl
from .._anndata._sample import CellSample
from .._base._checks import whole
from .._base._docs import documented
from .._normalise._reference import UNBIASED_RATIO
from . import _style as style

_CURVE = (0.02, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4)
_MOST_NAMED = 28  # the series that colours and line styles can tell apart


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
    return style.finish(draw_depth_effect(CellSample(adata, key, layer, whole(n_comps, "n_comps")), ax), show)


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
    ax, curves = style.axes(ax), list(table.groupby("group", sort=False)) if "group" in table else [("", table)]
    lines, named = [], len(curves) <= _MOST_NAMED
    for k, (_, rows) in enumerate(curves):
        rows, look = rows.sort_values("factor"), style.series_style(k * named)
        lines += ax.plot(rows["molecules"], rows["genes"], marker="_" * (len(rows) == 1), **look)
        measured = rows[rows["factor"] == 1]
        ax.plot(measured["molecules"], measured["genes"], "o", color=look["color"])
    ax.set(xlabel="mean UMIs in a cell", ylabel="mean genes detected", xlim=(0, None), ylim=(0, None))
    ax.set_title("Saturation (dots are measured)")
    if "group" in table and named:
        style.legend(
            ax, lines, [name for name, _ in curves], loc="upper left", bbox_to_anchor=(1, 1), ncols=1 + len(lines) // 15
        )
    return style.finish(ax, show)


def draw_totals(sample: CellSample, ax: Axes) -> None:
    """Draw the cells' totals, with the reference and the floor."""
    totals, reference, floor = sample.whole_depth.total, sample.depth.reference[0], sample.fit.depth_floor
    totals = totals[totals > 0]
    ends = np.array([totals.min(), totals.max(), reference / UNBIASED_RATIO, reference, *[floor] * (floor > 1)])
    edges = np.unique(np.round(np.geomspace(ends.min() / 1.3, ends.max() * 1.3 + 2, 50)).clip(1)) - 0.5
    # Bins hold whole numbers, so the lowest are wider than the rest, and are scaled down to match.
    heights = np.histogram(totals, edges)[0] * np.diff(np.log(edges))[-1] / np.diff(np.log(edges))
    ax.stairs(heights, edges, fill=True, color=style.PALE_BLUE)
    ax.axvline(reference, color=style.BLUE, label=f"reference: {reference:,.0f}")
    ax.axvline(reference / UNBIASED_RATIO, color=style.BLUE, linestyle=":", label="half: unbiased down to here")
    if floor > 1:
        ax.axvline(floor, color=style.VERMILION, linestyle="--", label=f"floor for barcodes: {floor:,.0f}")
    ax.set(xscale="log", xlabel="total UMIs", ylabel="cells", title="Depth of the cells", ylim=(0, 1.4 * heights.max()))
    style.plain_log_ticks(ax.xaxis)
    style.legend(ax, loc="upper right", frameon=True, framealpha=1, edgecolor="none", fontsize="x-small")


def draw_depth_effect(sample: CellSample, ax: Axes | None) -> Axes:
    """Draw :func:`depth_effect`."""
    methods = sample.depth_in_components
    ax, width = style.axes(ax), 0.8 / len(methods)
    for k, (name, (explained, _)) in enumerate(methods.items()):
        x = np.arange(1, len(explained) + 1) + (k + 0.5) * width - 0.4
        ax.bar(x, explained, width=width, color=(style.ORANGE, style.BLUE, style.GREEN)[k], label=name)
    ax.set(xlabel="component", ylabel="R² with log total UMIs", title="Depth in the components", ylim=(0, 1))
    ax.xaxis.set_major_locator(MaxNLocator(12, integer=True))
    ax.set_xlim(0.4, max(len(explained) for explained, _ in methods.values()) + 0.6)
    style.legend(ax, loc="upper right")
    return ax

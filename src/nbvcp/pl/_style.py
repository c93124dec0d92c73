"""What all plots share: colours, figures, and the user's text kept as text."""

from collections.abc import Sequence
from math import ceil
from typing import Any, Literal, TypedDict

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import Locator, LogLocator, MaxNLocator, NullFormatter
from scanpy import settings

from .._models import Fit

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
VERMILION = "#D55E00"
PURPLE = "#CC79A7"
SKY = "#56B4E9"
YELLOW = "#F0E442"
PALETTE = (BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY, YELLOW)
GREY = "#6E6E6E"
PALE_GREY = "#C4C4C4"
PALE_BLUE = "#BBD9EE"
_LINE_STYLES = ("-", "--", ":", "-.")
MOST_SERIES = len(PALETTE) * len(_LINE_STYLES)  # that can be told apart
_NAME_SPACING = 0.07  # of the axes' height: a line of small text


class _Text(TypedDict):
    parse_math: bool
    usetex: bool


class _Series(TypedDict):
    color: str
    linestyle: str


class _Place(TypedDict):
    loc: Literal["upper left"]
    bbox_to_anchor: tuple[float, float]


PLAIN = _Text(parse_math=False, usetex=False)  # for the user's labels, in which a dollar sign starts no formula
BESIDE = _Place(loc="upper left", bbox_to_anchor=(1, 1))  # for a legend to the right of its axes


def axes(ax: Axes | None) -> Axes:
    """Return `ax`, or the axes of a new figure."""
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def panels(n: int, n_columns: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    """Return a figure with `n` panels, each of `size` inches at a font size of 10."""
    n_columns = min(n, n_columns)
    n_rows = ceil(n / n_columns)
    width, height = size
    zoom = plt.rcParams["font.size"] / 10
    figure = plt.figure(figsize=(width * n_columns * zoom, height * n_rows * zoom), layout="constrained")
    return figure, [figure.add_subplot(n_rows, n_columns, i + 1) for i in range(n)]


def finish[T](result: T, show: bool | None) -> T | None:
    """Show the plot or return it, as Scanpy does."""
    if show is None:
        show = settings.autoshow
    if show:
        plt.show()
        return None
    return result


def capture_axis(fit: Fit) -> tuple[float, str]:
    """Return what to divide capture by, and the axis' label. An assumed scale is never shown, lest it be quoted."""
    if fit.capture_scale == "assumed":
        return fit.mean_capture, "relative capture (mean cell = 1)"
    return 1.0, f"capture probability (scale: {fit.capture_scale})"


def parent_note(adata: AnnData, fit: Fit) -> str:
    """Return what a title must add if the object is a slice of the cells that were fitted."""
    if adata.n_obs == fit.n_cells:
        return ""
    return f" (a slice; its parent's fit of {fit.n_cells:,} cells)"


def series_style(i: int) -> _Series:
    """Return the colour and line style of the i-th of several series."""
    line_style, colour = divmod(i % MOST_SERIES, len(PALETTE))
    return _Series(color=PALETTE[colour], linestyle=_LINE_STYLES[line_style])


def legend(
    ax: Axes, handles: Sequence[Artist] | None = None, labels: Sequence[str] | None = None, **options: Any
) -> None:
    """Add a legend whose labels stay as they are, even with a dollar sign or a leading underscore."""
    if handles is None or labels is None:
        handles, labels = ax.get_legend_handles_labels()
    defaults: dict[str, Any] = {"frameon": False, "fontsize": "small", "markerscale": 2}
    placeholders = ["x"] * len(handles)
    box = ax.legend(handles, placeholders, **(defaults | options))
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=str(label), **PLAIN)


def dots(
    ax: Axes,
    x: np.ndarray | pd.Series,
    y: np.ndarray | pd.Series,
    color: str,
    label: str | None = None,
    *,
    among: int = 0,
) -> Line2D:
    """Draw points, rasterised to keep a PDF small. They shrink with their number, or that which they are `among`."""
    n_points = max(len(x), among, 1)
    size = np.clip(9 - 1.5 * np.log10(n_points), 3, 7)
    (line,) = ax.plot(x, y, ".", markersize=size, markeredgewidth=0, color=color, label=label, rasterized=True)
    return line


def intervals(ax: Axes, x: tuple[np.ndarray, np.ndarray], y: tuple[np.ndarray, np.ndarray]) -> None:
    """Draw 95% intervals, from their two ends, as one broken line. That is far faster than a collection of lines."""
    gaps = np.full(len(x[0]), np.nan)
    path_x = np.column_stack([*x, gaps]).ravel()
    path_y = np.column_stack([*y, gaps]).ravel()
    ax.plot(path_x, path_y, color=PALE_BLUE, linewidth=0.6, rasterized=True, label="95% interval")


def plain_log_ticks(*log_axes: Axis) -> None:
    """Label logarithmic axes with plain numbers, as densely as their range allows."""
    for axis in log_axes:
        decades = np.ptp(np.log10(axis.get_view_interval()))
        axis.set_major_locator(_log_locator(decades))
        axis.set_major_formatter("{x:,.10g}")
        axis.set_minor_formatter(NullFormatter())


def _log_locator(decades: float) -> Locator:
    if decades > 2:
        return LogLocator(subs=(1,))
    if decades > 0.9:
        return LogLocator(subs=(1, 2, 5))
    if decades > 0.4:
        return LogLocator(subs=(1, 1.5, 2, 3, 5, 7))
    return MaxNLocator(4)


def name_points(ax: Axes, names: Sequence[str], x: np.ndarray, y: np.ndarray, *, highest: float = 0.95) -> None:
    """Name points from a column at the right edge, where the labels cannot collide, up to this share of the height."""
    if not len(names):
        return
    ax.plot(x, y, "o", markersize=4, markerfacecolor="none", color=VERMILION)
    low, high = ax.get_xlim()
    ax.set_xlim(low, high * (high / low) ** 0.35)  # room for the column, on a logarithmic axis
    to_shares_of_axes = ax.transScale + ax.transLimits
    heights = to_shares_of_axes.transform(np.column_stack([x, y]))[:, 1]
    column_height = _NAME_SPACING * len(names)
    top = np.clip(np.median(heights) + column_height / 2, column_height, highest)
    line = {"arrowstyle": "-", "color": VERMILION, "linewidth": 0.5, "shrinkA": 0, "relpos": (0, 0.5)}
    for rank, i in enumerate(np.argsort(-heights)):
        ax.annotate(
            str(names[i]),
            (x[i], y[i]),
            xytext=(0.99, top - _NAME_SPACING * rank),
            textcoords="axes fraction",
            ha="right",
            va="center",
            fontsize="x-small",
            arrowprops=line,
            **PLAIN,
        )

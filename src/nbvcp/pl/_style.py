"""What all plots share: colours, figures, and the user's text kept as text."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from anndata import AnnData
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from scanpy import settings

from .._models import Fit

T = TypeVar("T")

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY, YELLOW = PALETTE = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
    "#F0E442",
)
GREY, PALE_BLUE = "#6E6E6E", "#BBD9EE"
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def axes(ax: Axes | None) -> Axes:
    """Return `ax`, or the axes of a new figure."""
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def panels(n: int, n_columns: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    """Return a figure with `n` panels, each of `size` inches at a font size of 10."""
    n_columns = min(n, n_columns)
    n_rows, zoom = -(-n // n_columns), plt.rcParams["font.size"] / 10
    figure = plt.figure(figsize=(size[0] * n_columns * zoom, size[1] * n_rows * zoom), layout="constrained")
    return figure, [figure.add_subplot(n_rows, n_columns, i + 1) for i in range(n)]


def finish(result: T, show: bool | None) -> T | None:
    """Show the plot or return it, as Scanpy does."""
    if settings.autoshow if show is None else show:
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
    return f" (a slice; its parent's fit of {fit.n_cells:,} cells)" * (adata.n_obs != fit.n_cells)


def series_style(i: int) -> dict[str, Any]:
    """Return the colour and line style of the i-th of several series."""
    return {"color": PALETTE[i % len(PALETTE)], "linestyle": ("-", "--", ":", "-.")[i // len(PALETTE) % 4]}


def legend(ax: Axes, handles: Sequence[Any] | None = None, labels: Sequence[str] | None = None, **options: Any) -> None:
    """Add a legend whose labels stay as they are, even with a dollar sign or a leading underscore."""
    if handles is None or labels is None:
        handles, labels = ax.get_legend_handles_labels()
    defaults: dict[str, Any] = {"frameon": False, "fontsize": "small", "markerscale": 2}
    box = ax.legend(handles, ["x"] * len(handles), **defaults | options)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=str(label), **PLAIN)


def dots(ax: Axes, x: Any, y: Any, color: str, label: str | None = None, *, among: int = 0) -> Any:
    """Draw points, smaller the more there are, and rasterised, which keeps a PDF small."""
    size = np.clip(9 - 1.5 * np.log10(max(len(x), among, 1)), 3, 7)
    return ax.plot(x, y, ".", markersize=size, markeredgewidth=0, color=color, label=label, rasterized=True)[0]


def intervals(ax: Axes, x: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """Draw 95% intervals as one broken line, which is far faster than a collection of lines."""
    gaps = np.full(len(x), np.nan)
    path = np.column_stack([x, x, gaps]).ravel(), np.column_stack([low, high, gaps]).ravel()
    ax.plot(*path, color=PALE_BLUE, linewidth=0.6, rasterized=True, label="95% interval")


def plain_log_ticks(*log_axes: Axis) -> None:
    """Label logarithmic axes with plain numbers, as densely as their range allows."""
    for axis in log_axes:
        decades = np.ptp(np.log10(axis.get_view_interval()))
        subs = (1,) if decades > 2 else (1, 2, 5) if decades > 0.9 else (1, 1.5, 2, 3, 5, 7)
        axis.set_major_locator(LogLocator(subs=subs) if decades > 0.4 else MaxNLocator(4))
        axis.set_major_formatter("{x:,.10g}")
        axis.set_minor_formatter(NullFormatter())


def name_points(ax: Axes, names: Sequence[str], x: np.ndarray, y: np.ndarray, *, highest: float = 0.95) -> None:
    """Name points from a column at the right edge, where the labels cannot collide, up to this share of the height."""
    if not len(names):
        return
    ax.plot(x, y, "o", markersize=4, markerfacecolor="none", color=VERMILION)
    low, high = ax.get_xlim()
    ax.set_xlim(low, high * (high / low) ** 0.35)
    heights = ax.transLimits.transform(ax.transScale.transform(np.column_stack([x, y])))[:, 1]
    order = np.argsort(-heights)
    top = np.clip(np.median(heights) + 0.035 * len(order), 0.07 * len(order), highest)
    line = {"arrowstyle": "-", "color": VERMILION, "linewidth": 0.5, "shrinkA": 0, "relpos": (0, 0.5)}
    for rank, i in enumerate(order):
        place: dict[str, Any] = {
            "xytext": (0.99, top - 0.07 * rank),
            "textcoords": "axes fraction",
            "ha": "right",
            "va": "center",
        }
        ax.annotate(str(names[i]), (x[i], y[i]), fontsize="x-small", arrowprops=line, **place, **PLAIN)

"""The plot of chosen genes' moments against capture."""

from typing import NamedTuple

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .. import thinning
from .._anndata import _reading as read
from .._anndata._subsample import Subsample
from .._base._checks import whole
from .._base._docs import documented
from .._models import Fit
from . import _style as style


class _Moments(NamedTuple):
    """Each is cells × genes, or steps × genes."""

    mean: np.ndarray
    variance: np.ndarray
    zeros: np.ndarray


@documented
def dilution(
    adata: AnnData,
    genes: read.Selection = None,
    *,
    groupby: str | None = None,
    n_bins: int = 8,
    layer: str | None = None,
    key: str = "nbvcp",
    show: bool | None = None,
) -> Figure | None:
    """Plot genes' mean, variance and zeros against capture, beside the closed forms of thinning.

    Points are observed and lines are predicted. Variances leave out what capture's spread within a bin adds.

    Parameters
    ----------
    {adata}
    genes
        By default four, from high to modest expression.
    groupby
        A column of `obs` with the steps of a real dilution series. By default cells are binned by capture.
    n_bins
        The number of those bins, each with as many cells.
    {layer, key, show}

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.tl.nbvcp(nv.datasets.pbmc(), copy=True)
    >>> figure = nv.pl.dilution(adata, show=False)
    """
    subsample = Subsample(adata, key, layer)
    columns = subsample.typical(4) if genes is None else subsample.chosen(genes)
    fit = subsample.fit.subset(genes=columns)
    unit, axis_label = style.capture_axis(fit)
    if fit.spike_capture is not None:  # counts follow capture and size together
        unit = fit.mean_capture
        axis_label = "relative depth (mean cell = 1)"
    capture = fit.relative_capture * fit.mean_capture / unit
    if groupby is None:
        levels = np.linspace(0, 1, whole(n_bins, "n_bins") + 1)[1:-1]
        step_of_cell = np.searchsorted(np.quantile(capture, levels), capture)
    else:
        step_of_cell = read.group_labels(adata, groupby).codes[subsample.rows]
    steps = [step_of_cell == step for step in np.unique(step_of_cell)]
    steps.sort(key=lambda cells: capture[cells].mean())

    counts = subsample.counts[:, columns].toarray()
    observed = _by_step(_Moments(counts, np.zeros_like(counts), counts == 0), capture, steps)
    predicted = _by_step(_thinned(fit, capture), capture, steps)
    x = np.array([capture[cells].mean() for cells in steps])

    figure, axes = style.panels(3, 3, (3.9, 3.2))
    labels = "mean count", "variance", "share of zeros"
    for ax, label, points, lines in zip(axes, labels, observed, predicted, strict=True):
        _draw_genes(ax, x, points, lines)
        ax.set(xscale="log", xlabel=axis_label, ylabel=label)
        style.plain_log_ticks(ax.xaxis)
    for ax in axes[:2]:
        ax.set_yscale("log", nonpositive="mask")
    _add_legend(axes[-1], subsample.names(columns))
    return style.finish(figure, show)


def _thinned(fit: Fit, capture: np.ndarray) -> _Moments:
    """Thin each gene's molecules by each cell's capture, taken as a share of the largest in case that is capped."""
    r, theta, gate = fit.of_all_counts()
    kept = (capture / capture.max())[:, None]
    molecules = r * theta / kept
    mean = thinning.mean(molecules, kept)
    variance = thinning.variance(molecules, kept, 1 / r)
    zeros = thinning.zero_probability(molecules, kept, 1 / r)
    expressed = 1 - gate
    return _Moments(expressed * mean, expressed * (variance + gate * mean**2), gate + expressed * zeros)


def _by_step(of_cells: _Moments, capture: np.ndarray, steps: list[np.ndarray]) -> _Moments:
    """Pool the cells that each mask marks. Their variance is around means that are proportional to capture."""
    pooled = []
    for cells in steps:
        mean = of_cells.mean[cells].mean(0)
        proportional = np.outer(capture[cells] / capture[cells].mean(), mean)
        variance = of_cells.variance[cells] + (of_cells.mean[cells] - proportional) ** 2
        pooled.append([mean, variance.mean(0), of_cells.zeros[cells].mean(0)])
    return _Moments(*np.swapaxes(pooled, 0, 1))


def _draw_genes(ax: Axes, x: np.ndarray, observed: np.ndarray, predicted: np.ndarray) -> None:
    marker = "_" if len(x) == 1 else ""  # one step makes no line
    for j in range(observed.shape[1]):
        look = style.series_style(j)
        ax.plot(x, predicted[:, j], marker=marker, **look)
        ax.plot(x, observed[:, j], "o", markersize=4, color=look["color"])


def _add_legend(ax: Axes, names: list[str]) -> None:
    predicted_lines = ax.lines[::2]
    point = Line2D([], [], color="black", marker="o", markersize=4, linestyle="none")
    line = Line2D([], [], color="black")
    style.legend(ax, [*predicted_lines, point, line], [*names, "observed", "thinning"], markerscale=1, **style.BESIDE)

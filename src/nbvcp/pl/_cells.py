"""Plots of what depth does to cells."""

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy import stats

from .._anndata import _reading as read
from .._anndata._store import read_fit
from .._base._checks import whole
from .._base._docs import documented
from .._counts import with_values
from .._math._components import principal_components
from .._models import Fit
from .._normalise._expected_log import expected_log
from .._normalise._layers import rescaled
from . import _style as style
from ._sample import Sample, some

_MOST_POINTS = 5000
_MOST_GROUPS = 28


@documented
def capture(
    adata: AnnData, *, groupby: str | None = None, key: str = "nbvcp", ax: Axes | None = None, show: bool | None = None
) -> Axes | None:
    """Plot capture against total counts with 95% intervals, and its distribution beside the prior.

    The title says whether the scale was assumed, given or taken from spike-ins.

    Parameters
    ----------
    {adata}
    groupby
        A column of `obs`, such as the sample, whose groups are drawn apart.
    {key, ax, show}

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.tl.nbvcp(nv.datasets.pbmc(), copy=True)
    >>> ax = nv.pl.capture(adata, groupby="label", show=False)
    """
    (fit, depth), labels = read_fit(adata, key), None if groupby is None else read.group_labels(adata, groupby)
    if labels and len(labels[1]) > _MOST_GROUPS:
        raise ValueError(
            f"{len(labels[1])} groups are too many to tell apart; slice the object to at most {_MOST_GROUPS}."
        )
    return style.finish(draw_capture(fit, depth.total, ax, labels), show)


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
    """Plot how much of each leading principal component depth explains, for log-normalisation and for `log1p`.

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
    return style.finish(draw_depth_effect(Sample(adata, key, layer), ax, whole(n_comps, "n_comps")), show)


def draw_capture(
    fit: Fit, totals: np.ndarray, ax: Axes | None, labels: tuple[np.ndarray, list[str]] | None = None
) -> Axes:
    """Draw :func:`capture`."""
    filled = np.flatnonzero(totals > 0)
    if not len(filled):
        raise ValueError("There is nothing to plot: all cells are empty.")
    group, names = labels or (np.zeros(len(fit.capture), dtype=int), ["posterior mean"])
    rows = some(filled, _MOST_POINTS)
    shown, everyone = fit.subset(rows), fit.capture[filled]
    low, high = shown.capture_posterior().interval(0.95)
    ax = style.axes(ax)
    style.intervals(ax, totals[rows], low, high)
    extent = np.concatenate([low, high, everyone])
    edges = np.geomspace(extent.min() / 1.2, min(extent.max() * 1.2, 1.02), 50 if len(names) < 4 else 20)
    margin = ax.inset_axes((1.02, 0, 0.2, 1), sharey=ax)
    handles, captions = ax.get_legend_handles_labels()
    for k, name in enumerate(names):
        look, own = style.series_style(k), group[rows] == k
        dots = style.dots(ax, totals[rows][own], shown.capture[own], look["color"], among=len(rows))
        cells = np.histogram(everyone[group[filled] == k], edges)[0]
        outline = margin.stairs(cells / np.maximum(cells.sum(), 1), edges, orientation="horizontal", **look)
        handles.append(outline if labels else dots)
        captions.append(name)
    if fit.capture_prior is not None:
        prior = np.diff(stats.beta.cdf(edges * fit.prior_scale / fit.mean_capture, *fit.capture_prior))
        handles += margin.plot(prior, np.sqrt(edges[1:] * edges[:-1]), "--", color="black", linewidth=1)
        captions.append("prior")
    title = f"Capture (scale: {fit.capture_scale}, mean {fit.mean_capture:.2g})"
    ax.set(
        xscale="log", yscale="log", xlabel="total UMIs", ylabel="capture probability", title=title, ylim=edges[[0, -1]]
    )
    style.plain_log_ticks(ax.xaxis, ax.yaxis)
    margin.set(xticks=[], xlabel="cells")
    margin.tick_params(which="both", left=False, labelleft=False)
    margin.grid(False)
    outside = {"bbox_to_anchor": (1.24, 1), "fontsize": "x-small"} if len(names) > 3 else {}
    style.legend(ax, handles, captions, loc="upper left", **outside)
    return ax


def draw_depth_effect(sample: Sample, ax: Axes | None, n_comps: int = 10) -> Axes:
    """Draw :func:`depth_effect`."""
    rows = some(np.arange(len(sample.rows)), _MOST_POINTS)
    block, depths = sample.counts[rows][:, sample.fit.fitted], sample.depth.subset(rows)
    scaled = rescaled(block, np.median(depths.total) / depths.total)
    methods = {"normalize_total and log1p": np.log1p(scaled), "nbvcp log1p": expected_log(block, depths.ratio)}
    ax = style.axes(ax)
    for shift, colour, (name, values) in zip((-0.2, 0.2), (style.ORANGE, style.BLUE), methods.items(), strict=True):
        explained = explained_by_depth(principal_components(with_values(block, values), n_comps), depths.total)
        ax.bar(np.arange(1, len(explained) + 1) + shift, explained, width=0.4, color=colour, label=name)
    ax.set(xlabel="principal component", ylabel="R² with log total UMIs", title="Depth in the components", ylim=(0, 1))
    ax.xaxis.set_major_locator(MaxNLocator(12, integer=True))
    ax.set_xlim(0.4, len(explained) + 0.6)
    style.legend(ax, loc="upper right")
    return ax


def explained_by_depth(scores: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return the squared correlation of each column with the log total."""
    depth = np.log(totals) - np.log(totals).mean()
    return (depth @ scores) ** 2 / np.maximum((depth @ depth) * len(depth) * scores.var(0, dtype=float), 1e-12)

"""Plots of chosen genes' counts against the model's."""

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .. import thinning
from .._anndata import _reading as read
from .._anndata._sample import CellSample, some
from .._base._checks import Seed, whole
from .._base._docs import documented
from . import _style as style

_PREDICTIVE_CELLS = 5000
_PREDICTIVE_DRAWS = 100


@documented
def ppc(
    adata: AnnData,
    genes: read.Selection = None,
    *,
    layer: str | None = None,
    rng: Seed = 0,
    key: str = "nbvcp",
    show: bool | None = None,
) -> Figure | None:
    """Plot genes' observed histograms of counts inside 95% posterior predictive bands.

    Parameters
    ----------
    {adata}
    genes
        By default the three that fit worst, if they misfit, and others from high to modest expression.
    rng
        Seeds the predictive draws.
    {layer, key, show}

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.tl.nbvcp(nv.datasets.pbmc(), copy=True)
    >>> figure = nv.pl.ppc(adata, ["CD79A", "LYZ"], show=False)
    """
    sample = CellSample(adata, key, layer)
    if genes is None:
        worst = sample.worst(3)
        columns = np.array(list(dict.fromkeys([*sample.typical(6 - len(worst)), *worst, *sample.typical(8)]))[:6])
    else:
        columns = sample.chosen(genes)
    figure, axes = style.panels(len(columns), 3, (3.4, 2.7))
    draw_ppc(sample, columns, axes, rng)
    return style.finish(figure, show)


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
    sample = CellSample(adata, key, layer)
    columns = sample.typical(4) if genes is None else sample.chosen(genes)
    fit, counts = sample.fit.subset(genes=columns), sample.counts[:, columns].toarray()
    unit, axis_label = style.capture_axis(fit)
    if fit.spike_capture is not None:  # counts follow capture and size together
        unit = fit.mean_capture
        axis_label = "relative depth (mean cell = 1)"
    capture = fit.relative_capture * fit.mean_capture / unit
    if groupby is None:
        edges = np.quantile(capture, np.linspace(0, 1, whole(n_bins, "n_bins") + 1)[1:-1])
        bins = np.searchsorted(edges, capture)
    else:
        bins = read.group_labels(adata, groupby)[0][sample.rows]

    # Each gene's molecules, thinned by each cell's capture (as a share of the largest, in case that is capped).
    (r, theta, gate), kept = fit.of_all_counts(), (capture / capture.max())[:, None]
    molecules = r * theta / kept
    thinned = thinning.mean(molecules, kept)
    mean = (1 - gate) * thinned
    variance = (1 - gate) * (thinning.variance(molecules, kept, 1 / r) + gate * thinned**2)
    zero = gate + (1 - gate) * thinning.zero_probability(molecules, kept, 1 / r)

    def moments(cells: np.ndarray, values: np.ndarray, spread: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        proportional = np.outer(capture[cells] / capture[cells].mean(), values[cells].mean(0))
        return np.array([values[cells], spread[cells] + (values[cells] - proportional) ** 2, zeros[cells]]).mean(1)

    steps = sorted((bins == step for step in np.unique(bins)), key=lambda cells: capture[cells].mean())
    x = [capture[cells].mean() for cells in steps]
    observed = np.array([moments(cells, counts, 0 * counts, counts == 0) for cells in steps])
    predicted = np.array([moments(cells, mean, variance, zero) for cells in steps])

    figure, axes = style.panels(3, 3, (3.9, 3.2))
    for i, (ax, label) in enumerate(zip(axes, ("mean count", "variance", "share of zeros"), strict=True)):
        for j in range(len(columns)):
            ax.plot(x, predicted[:, i, j], marker="_" if len(x) == 1 else "", **style.series_style(j))
            ax.plot(x, observed[:, i, j], "o", markersize=4, color=style.series_style(j)["color"])
        ax.set(xscale="log", xlabel=axis_label, ylabel=label)
        style.plain_log_ticks(ax.xaxis)
        if i < 2:
            ax.set_yscale("log", nonpositive="mask")
    kinds = [Line2D([], [], color="black", marker="o", markersize=4, linestyle="none"), Line2D([], [], color="black")]
    captions = [*sample.names(columns), "observed", "thinning"]
    style.legend(
        axes[-1], axes[-1].lines[::2] + kinds, captions, loc="upper left", bbox_to_anchor=(1, 1), markerscale=1
    )
    return style.finish(figure, show)


def draw_ppc(sample: CellSample, columns: np.ndarray, axes: list[Axes], rng: Seed = 0) -> None:
    """Draw :func:`ppc`, one gene in each of the axes."""
    rows, generator = some(np.arange(len(sample.rows)), _PREDICTIVE_CELLS), np.random.default_rng(rng)
    fit, observed = sample.fit.subset(rows, columns), sample.counts[rows][:, columns].toarray()
    drawn = np.array([draw.of_all_counts().draw(generator) for draw in fit.draws(_PREDICTIVE_DRAWS, generator)])
    for j, (ax, name) in enumerate(zip(axes, sample.names(columns), strict=True)):
        largest = int(max(observed[:, j].max(), np.median(drawn[:, :, j].max(1)), 3))
        width = -(-(largest + 1) // 40)
        n_bins = largest // width + 1
        histograms = np.array(
            [np.bincount(u // width, minlength=n_bins)[:n_bins] for u in (observed[:, j], *drawn[:, :, j])]
        )
        low, middle, high = np.quantile(histograms[1:], [0.025, 0.5, 0.975], axis=0)
        edges = np.arange(n_bins + 1) * width - 0.5
        ax.stairs(high, edges, baseline=low, fill=True, color=style.PALE_BLUE, label="95% predictive band")
        ax.stairs(middle, edges, baseline=None, color=style.BLUE, label="predictive median")
        ax.plot(edges[:-1] + width / 2, histograms[0], "o", markersize=3, color="black", label="observed")
        ax.set_yscale("symlog", linthresh=1, linscale=0.4)
        ax.set(xlabel="count", ylabel="cells", ylim=(-0.3, (20 if j == 0 else 3) * histograms.max()))
        ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        ax.set_title(name, **style.PLAIN)
    style.legend(axes[0], loc="upper right", markerscale=1, fontsize="x-small")

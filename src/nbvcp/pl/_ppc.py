"""The posterior predictive check: chosen genes' counts against draws from the model."""

from math import ceil

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._anndata import _reading as read
from .._anndata._subsample import Subsample, at_most
from .._base._checks import Seed
from .._base._docs import documented
from . import _style as style

_MOST_CELLS = 5000  # each is drawn many times, so this bounds the time
_N_DRAWS = 100  # a few then lie beyond each end of a 95% band
_MOST_BINS = 40  # whose dots stay apart in a panel
_N_PANELS = 6  # by default: two rows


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
    subsample = Subsample(adata, key, layer)
    columns = _default_genes(subsample) if genes is None else subsample.chosen(genes)
    rows = at_most(np.arange(len(subsample.rows)), _MOST_CELLS)
    observed = subsample.counts[rows][:, columns].toarray()
    generator = np.random.default_rng(rng)
    fits = subsample.fit.subset(rows, columns).draws(_N_DRAWS, generator)
    drawn = np.array([fit.of_all_counts().draw(generator) for fit in fits])

    figure, axes = style.panels(len(columns), 3, (3.4, 2.7))
    for j, (ax, name) in enumerate(zip(axes, subsample.names(columns), strict=True)):
        headroom = 20 if j == 0 else 3  # the first panel holds the legend
        _draw_histograms(ax, observed[:, j], drawn[:, :, j], headroom)
        ax.set_title(name, **style.PLAIN)
    style.legend(axes[0], loc="upper right", markerscale=1, fontsize="x-small")
    return style.finish(figure, show)


def _default_genes(subsample: Subsample) -> np.ndarray:
    worst = subsample.worst(_N_PANELS // 2)
    typical = subsample.typical(_N_PANELS - len(worst))
    spares = subsample.typical(_N_PANELS + 2)  # in case a gene is in both lists
    without_repeats = list(dict.fromkeys([*typical, *worst, *spares]))
    return np.array(without_repeats[:_N_PANELS])


def _draw_histograms(ax: Axes, observed: np.ndarray, drawn: np.ndarray, headroom: float) -> None:
    """Draw one gene. `drawn` is draws × cells."""
    largest = int(max(observed.max(), np.median(drawn.max(1)), 3))
    width = ceil((largest + 1) / _MOST_BINS)
    n_bins = largest // width + 1
    edges = np.arange(n_bins + 1) * width - 0.5

    def histogram(counts: np.ndarray) -> np.ndarray:
        return np.bincount(counts // width, minlength=n_bins)[:n_bins]

    of_observed = histogram(observed)
    of_draws = np.array([histogram(draw) for draw in drawn])
    low, middle, high = np.quantile(of_draws, [0.025, 0.5, 0.975], axis=0)
    ax.stairs(high, edges, baseline=low, fill=True, color=style.PALE_BLUE, label="95% predictive band")
    ax.stairs(middle, edges, baseline=None, color=style.BLUE, label="predictive median")
    ax.plot(edges[:-1] + width / 2, of_observed, "o", markersize=3, color="black", label="observed")
    ax.set_yscale("symlog", linthresh=1, linscale=0.4)
    tallest = max(of_observed.max(), of_draws.max())
    ax.set(xlabel="count", ylabel="cells", ylim=(-0.3, headroom * tallest))
    ax.locator_params(axis="x", integer=True)

"""The plot of a fit's factors."""

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .._anndata._subsample import MOST_PANELS, Subsample
from .._base._checks import whole
from .._base._docs import documented
from .._math._components import explained_by_depth
from . import _style as style

_MOST_GENES = 20  # at each end of a factor; more make the panels taller than a page


@documented
def factors(
    adata: AnnData, *, n_factors: int = 6, n_genes: int = 5, key: str = "nbvcp", show: bool | None = None
) -> Figure | None:
    """Plot each factor's strength and its relation to depth, and the top genes of the strongest.

    Cell types differ in depth, so a strong factor may rightly follow it. Genes are ranked by their loading times the
    root of their mean count, up to 1, since a large change in a silent gene moves no cell.

    Parameters
    ----------
    adata
        An object that was fitted with `n_factors`.
    n_factors, n_genes
        How many factors get a panel, and how many genes are named at each end of one.
    {key, show}

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.tl.nbvcp(nv.datasets.pbmc(), n_factors=10, copy=True)
    >>> figure = nv.pl.factors(adata, show=False)
    """
    subsample = Subsample(adata, key)
    n_in_fit = len(subsample.factors.strength)
    n_shown = min(whole(n_factors, "n_factors", MOST_PANELS), n_in_fit)
    n_genes = whole(n_genes, "n_genes", _MOST_GENES)
    height = max(2.8, 0.8 + 0.36 * n_genes)
    figure, (of_strength, of_depth, *of_factors) = style.panels(2 + n_shown, 4, (3.2, height))
    _draw_overview(subsample, of_strength, of_depth)
    for factor, ax in enumerate(of_factors):
        _draw_loadings(subsample, factor, n_genes, ax)
    if subsample.is_slice:
        figure.suptitle(f"Factors{style.parent_note(adata, subsample.fit)}")
    return style.finish(figure, show)


def _draw_overview(subsample: Subsample, of_strength: Axes, of_depth: Axes) -> None:
    strength = subsample.factors.strength
    explained = explained_by_depth(subsample.factors.coordinates, subsample.depth.total)
    numbers = np.arange(1, len(strength) + 1)
    of_strength.bar(numbers, strength / strength.sum(), color=style.BLUE)
    of_strength.set(xlabel="factor", ylabel="share of the embedding's variance", title="Strength")
    of_depth.bar(numbers[: len(explained)], explained, color=style.BLUE)
    of_depth.set(xlabel="factor", ylabel="R² with log total UMIs", title="Depth", ylim=(0, 1))
    for ax in (of_strength, of_depth):
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        ax.set_xlim(0.3, len(strength) + 0.7)


def _draw_loadings(subsample: Subsample, factor: int, n_genes: int, ax: Axes) -> None:
    loadings = subsample.factors.loadings[:, factor]
    embedded = np.flatnonzero(subsample.factors.in_embedding == 1)
    influence = loadings[embedded] * np.sqrt(np.minimum(subsample.fit.mean[embedded], 1))
    ranked = embedded[np.argsort(influence)]
    genes = np.union1d(ranked[:n_genes], ranked[-n_genes:])
    genes = genes[np.argsort(loadings[genes])]
    rows = np.arange(len(genes))
    ax.barh(rows, loadings[genes], color=np.where(loadings[genes] > 0, style.VERMILION, style.BLUE))
    ax.set_yticks(rows, subsample.names(genes), fontsize="small", **style.PLAIN)
    ax.set(xlabel="loading (log fold change)", ylabel="gene", title=f"Factor {factor + 1}")

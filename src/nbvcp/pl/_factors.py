"""The plot of a fit's factors."""

import numpy as np
from anndata import AnnData
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .._anndata._sample import MOST_PANELS, CellSample
from .._base._checks import whole
from .._base._docs import documented
from .._math._components import explained_by_depth
from . import _style as style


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
    sample = CellSample(adata, key)
    coordinates = sample.factors.coordinates
    loadings = sample.factors.loadings
    strength = sample.factors.strength
    shown, n_genes = min(whole(n_factors, "n_factors", MOST_PANELS), len(strength)), whole(n_genes, "n_genes", 20)
    figure, axes = style.panels(2 + shown, 4, (3.2, max(2.8, 0.8 + 0.36 * n_genes)))
    numbers = np.arange(1, len(strength) + 1)
    axes[0].bar(numbers, strength / strength.sum(), color=style.BLUE)
    axes[0].set(xlabel="factor", ylabel="share of the embedding's variance", title="Strength")
    axes[1].bar(numbers[: coordinates.shape[1]], explained_by_depth(coordinates, sample.depth.total), color=style.BLUE)
    axes[1].set(xlabel="factor", ylabel="R² with log total UMIs", title="Depth", ylim=(0, 1))
    for ax in axes[:2]:
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        ax.set_xlim(0.3, len(strength) + 0.7)
    if note := style.parent_note(adata, sample.fit):
        figure.suptitle(f"Factors{note}")
    loaded = np.flatnonzero(sample.factors.in_embedding == 1)
    for k, ax in enumerate(axes[2:]):
        ranked = loaded[np.argsort(loadings[loaded, k] * np.sqrt(np.minimum(sample.fit.mean[loaded], 1)))]
        genes = np.unique(np.concatenate([ranked[:n_genes], ranked[-n_genes:]]))
        genes = genes[np.argsort(loadings[genes, k])]
        values = loadings[genes, k]
        ax.barh(np.arange(len(genes)), values, color=np.where(values > 0, style.VERMILION, style.BLUE))
        ax.set_yticks(np.arange(len(genes)), sample.names(genes), fontsize="small", **style.PLAIN)
        ax.set(xlabel="loading (log fold change)", ylabel="gene", title=f"Factor {k + 1}")
    return style.finish(figure, show)

"""The one-page summary."""

from textwrap import fill

from anndata import AnnData
from matplotlib.figure import Figure

from .._anndata._subsample import Subsample
from .._anndata._verdict import verdict
from .._base._docs import documented
from . import _style as style
from ._depth import draw_depth_effect, draw_totals
from ._genes import draw_dispersion, draw_misfit, draw_worst_gene
from ._inference import draw_elbo

_LINE_LENGTH = 165  # characters that fit under three panels


@documented
def diagnostics(
    adata: AnnData, *, layer: str | None = None, key: str = "nbvcp", show: bool | None = None
) -> Figure | None:
    """Plot on one page how much depth is left, whether the fit converged, and where the model fails.

    The top row has the cells' totals, :func:`depth_effect` and :func:`elbo`. The bottom row has :func:`dispersion`, the
    size of each gene's misfit, and the worst-fitted gene's counts against the model's. Below them is
    :func:`~nbvcp.get.verdict`. Throughout, misfit is a gene's variance as a multiple of the model's.

    Parameters
    ----------
    {adata, layer, key, show}

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.tl.nbvcp(nv.datasets.pbmc(), copy=True)
    >>> figure = nv.pl.diagnostics(adata, show=False)
    """
    subsample = Subsample(adata, key, layer)
    paragraphs = verdict(subsample)  # any error comes before a figure is opened
    figure, axes = style.panels(6, 3, (4.3, 4.2))
    draw_totals(subsample, axes[0])
    draw_depth_effect(subsample, axes[1])
    draw_elbo(subsample.fit, axes[2])
    draw_dispersion(subsample, axes[3])
    draw_misfit(subsample, axes[4])
    draw_worst_gene(subsample, axes[5])
    figure.suptitle(f"{adata.n_obs:,} cells{style.parent_note(adata, subsample.fit)}")
    text = "\n".join(
        fill(paragraph, _LINE_LENGTH, subsequent_indent="      ", break_on_hyphens=False) for paragraph in paragraphs
    )
    figure.supxlabel(text, x=0.02, ha="left", multialignment="left", fontsize="medium", linespacing=1.4, **style.PLAIN)
    return style.finish(figure, show)

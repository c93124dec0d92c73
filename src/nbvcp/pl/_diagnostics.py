"""The one-page summary."""

import numpy as np
from anndata import AnnData
from matplotlib.figure import Figure

from .._base._docs import documented
from . import _style as style
from ._cells import draw_capture, draw_depth_effect
from ._counts import draw_ppc
from ._genes import draw_mean_variance, draw_zeros
from ._inference import draw_elbo
from ._sample import Sample


@documented
def diagnostics(
    adata: AnnData, *, layer: str | None = None, key: str = "nbvcp", show: bool | None = None
) -> Figure | None:
    """Plot on one page whether the fit converged, what it found, and where the model is wrong.

    The top row has :func:`elbo`, :func:`capture` and :func:`depth_effect`. The bottom row has
    :func:`mean_variance`, :func:`zeros`, and :func:`ppc` of the worst-fitted gene.

    Parameters
    ----------
    {adata, layer, key, show}

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.tl.nbvcp(nv.datasets.pbmc(), copy=True)
    >>> figure = nv.pl.diagnostics(adata, show=False)
    """
    sample = Sample(adata, key, layer)
    flagged, worst = (sample.misfits["misfit_fdr"] < 0.05).sum(), sample.worst(1)
    _ = sample.goodness  # any error comes before a figure is opened
    figure, axes = style.panels(6, 3, (4.3, 3.5))
    draw_elbo(sample.fit, axes[0])
    draw_capture(sample.whole_fit, sample.whole_depth.total, axes[1])
    draw_depth_effect(sample, axes[2])
    draw_mean_variance(sample, axes[3])
    draw_zeros(sample, axes[4])
    draw_ppc(sample, worst if len(worst) else sample.typical(1), axes[5:])
    axes[5].set_title(f"{'Worst-fitted' if len(worst) else 'Top'} gene: {axes[5].get_title()}", **style.PLAIN)
    expressed = np.count_nonzero(sample.fit.share > 0)
    figure.suptitle(f"{adata.n_obs:,} cells; {flagged:,} of {expressed:,} expressed genes misfit at 5% FDR")
    return style.finish(figure, show)

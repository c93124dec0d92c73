"""Where the model is wrong."""

import numpy as np
from anndata import AnnData

from .._analysis._goodness import goodness
from .._anndata._commit import check_target, writable
from .._anndata._depths import fitted_counts
from .._anndata._ledger import write_entry
from .._anndata._schema import values_of
from .._anndata._store import read_stored
from .._base import _messages as messages
from .._base._docs import documented


@documented
def goodness_of_fit(
    adata: AnnData, *, layer: str | None = None, key: str = "nbvcp", copy: bool = False
) -> AnnData | None:
    """Score how well the fitted model describes each gene and each cell.

    Genes are judged on the cells above the depth floor.

    Parameters
    ----------
    adata
        A fitted object that still holds its counts.
    key
        The key of the fit, and the prefix of what is written.
    {layer, copy}

    Returns
    -------
    `None`, or the copy, with these keys.

    `var["nbvcp_residual_variance"]`
        The mean squared Pearson residual: near 1 where the model holds.
    `var["nbvcp_zeros_expected"]`, `var["nbvcp_zeros_observed"]`
        The shares of cells with a count of zero.
    `var["nbvcp_misfit"]`, `var["nbvcp_misfit_fdr"]`
        The larger of two z-scores, of the histogram of counts and of the residual variance, and its false
        discovery rate.
    `obs["nbvcp_residual_score"]`
        The cell's mean squared Pearson residual, over the genes that are not rare.

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.datasets.simulate(500, 300)
    >>> nv.tl.nbvcp(adata)
    >>> nv.tl.goodness_of_fit(adata)
    >>> int((adata.var["nbvcp_misfit_fdr"] < 0.05).sum())
    0
    """
    stored = read_stored(adata, key)
    fit, depth = stored.fitted()
    check_target(adata, key, copy=copy)

    start = messages.info("scoring goodness of fit")
    statistics, _ = fitted_counts(stored, layer)
    above_floor = depth.total >= fit.depth_floor
    result = goodness(statistics.counts, fit, above_floor)

    target = writable(adata, copy=copy)
    added = write_entry(target, stored.entry, values_of(result, key))
    n_misfit = np.count_nonzero(result.misfit_fdr < 0.05)
    messages.finished(start, f"{n_misfit:,} genes misfit at 5% FDR; added{added}")
    return target if copy else None

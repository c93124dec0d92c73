"""Where the model is wrong."""

from anndata import AnnData

from .. import _messages as messages
from .._commit import commit
from .._goodness import goodness
from .._store import GOODNESS_OF_GENES, check_target, fitted_counts, prefixed, read_fit


def goodness_of_fit(
    adata: AnnData, *, layer: str | None = None, key: str = "nbvcp", copy: bool = False
) -> AnnData | None:
    """Score how well the fitted model describes each gene and each cell.

    Genes are judged on the cells above the depth floor.

    Parameters
    ----------
    adata
        A fitted object that still holds its counts.
    layer
        The layer that holds the counts, if they have moved since the fit.
    key
        The key of the fit, and the prefix of what is written.
    copy
        Return a changed copy, and leave `adata` alone.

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
    fit = read_fit(adata, key)
    check_target(adata, key, copy=copy)
    start = messages.info("scoring goodness of fit")
    with fitted_counts(adata, fit, layer) as counts:
        genes, cell_score = goodness(counts, fit)
    target = adata.copy() if copy else adata
    var = {name: genes[name].to_numpy() for name in GOODNESS_OF_GENES}
    commit(target, prefixed(key, var=var, obs={"residual_score": cell_score}))
    flagged = (genes["misfit_fdr"] < 0.05).sum()
    messages.finished(
        start, f"{flagged:,} genes misfit at 5% FDR; added var: {key}_misfit and others, obs: {key}_residual_score"
    )
    return target if copy else None

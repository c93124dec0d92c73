"""The diagnostics' verdict as text."""

from anndata import AnnData

from .._anndata import _verdict
from .._anndata._subsample import Subsample
from .._base._docs import documented


@documented
def verdict(adata: AnnData, *, layer: str | None = None, key: str = "nbvcp") -> str:
    """Say how much depth is left, whether the fit converged, where the model fails, and what to call next.

    This is the text under :func:`~nbvcp.pl.diagnostics`. It is meant for reading, and its wording may change.

    Parameters
    ----------
    {adata, layer, key}

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.tl.nbvcp(nv.datasets.pbmc(), copy=True)
    >>> print(nv.get.verdict(adata).splitlines()[-1])
    Next: To find cell types and states, fit factors: nv.tl.nbvcp(adata, n_factors=30)
    """
    return "\n".join(_verdict.verdict(Subsample(adata, key, layer)))

"""The marker test's results, with their intervals."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

_COLUMNS = ("names", "scores", "logfoldchanges", "logfoldchanges_lower", "logfoldchanges_upper", "pvals", "pvals_adj")


def markers(adata: AnnData, group: str | Sequence[str] | None = None, *, key: str = "nbvcp_markers") -> pd.DataFrame:
    """Return the results of :func:`~nbvcp.tl.markers`, with the intervals that Scanpy's getter leaves out.

    Parameters
    ----------
    adata
        An object whose markers have been tested.
    group
        One or more of the tested groups; by default all.
    key
        The key in `uns`.

    Returns
    -------
    One row a group and gene, with the highest scores first in each group.

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.datasets.pbmc()
    >>> nv.tl.markers(adata, "label")
    >>> bool((nv.get.markers(adata, "CD19+ B").head(10)["logfoldchanges_lower"] > 1).all())
    True
    """
    if key not in adata.uns:
        raise ValueError(f"There are no markers under {key!r}: run `nv.tl.markers(adata, groupby)` first.")
    results = {name: np.asarray(adata.uns[key][name]) for name in _COLUMNS}
    tested = list(results["names"].dtype.names or ())
    wanted = tested if group is None else list(map(str, np.atleast_1d(group)))
    if unknown := [name for name in wanted if name not in tested]:
        raise KeyError(f"{unknown} were not tested; these were: {tested}.")
    tables = [
        pd.DataFrame({"group": name} | {column: values[name] for column, values in results.items()}) for name in wanted
    ]
    return pd.concat(tables, ignore_index=True)

"""More layers from a stored fit."""

from collections.abc import Iterable

import numpy as np
from anndata import AnnData

from .._analysis._layers import build_layer, plan_layers
from .._anndata._commit import Values, writable
from .._anndata._depths import fitted_counts
from .._anndata._ledger import write_entry
from .._anndata._schema import layer_key
from .._anndata._store import check_writable, read_stored
from .._base import _messages as messages
from .._base._docs import documented


@documented
def add_layers(
    adata: AnnData, outputs: str | Iterable[str], *, layer: str | None = None, key: str = "nbvcp", copy: bool = False
) -> AnnData | None:
    """Write more outputs as layers, from the stored fit and without fitting again.

    The values are those that the fit itself would have written, also after slicing, saving and loading.

    Parameters
    ----------
    adata
        A fitted object that still holds its counts.
    outputs
        The layers to write, as in :func:`~nbvcp.tl.nbvcp`.
    {layer, key, copy}

    Returns
    -------
    `None`, or the copy, with a layer such as `layers["nbvcp_denoised"]` for each output. The fit and its other layers
    stay as they are, and `uns["nbvcp"]["params"]["outputs"]` lists them all.

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.datasets.pbmc()
    >>> nv.tl.nbvcp(adata)
    >>> nv.pp.add_layers(adata, ["resampled_log1p"])
    >>> adata.layers["nbvcp_resampled_log1p"].shape
    (700, 765)
    """
    stored = read_stored(adata, key)
    fit, depth = stored.fitted()
    start = messages.info(f"adding layers for {adata.n_obs:,} cells")
    statistics, layer = fitted_counts(stored, layer)
    names = plan_layers(outputs, statistics.counts)
    check_writable(stored, [], names, layer, copy=copy)

    values: Values = {layer_key(key, name): build_layer(name, statistics.counts, depth, fit) for name in names}
    all_outputs = list(dict.fromkeys([*fit.params["outputs"], *names]))
    params = fit.params | {"outputs": np.array(all_outputs, dtype=object)}
    values["uns", key] = stored.entry.uns | {"params": params}
    target = writable(adata, copy=copy)
    added = write_entry(target, stored.entry, values)
    messages.finished(start, f"added{added}")
    return target if copy else None

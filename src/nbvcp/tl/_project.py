"""A stored fit, applied to new cells."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analysis._layers import plan_layers
from .._anndata import _reading as read
from .._anndata._batches import model_labels
from .._anndata._depths import LEAST_SHARE, measure
from .._anndata._locating import counts_layer, matrix_of
from .._anndata._store import Stored, check_writable, read_fit, read_stored
from .._base import _messages as messages
from .._base._checks import Seed
from .._base._docs import documented
from .._counts import Statistics, open_counts, scan
from .._models import Fit, Plan
from .._normalise._depth import MIXED_GENES, Depth, gene_ids, gene_set
from ._finish import finish


@documented
def project(
    query: AnnData,
    reference: AnnData,
    *,
    batch_key: str | None = None,
    layer: str | None = None,
    outputs: str | Iterable[str] | None = None,
    rng: Seed = 0,
    key: str = "nbvcp",
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Give new cells capture, layers and any embedding under a stored fit, in its units.

    Genes are matched by name. Where the query lacks some, each cell's total is scaled up by the share of the
    reference's molecules that those genes hold. Genes that the reference lacks are normalised but not modelled.
    If :func:`~nbvcp.pp.normalize` has written the query's `X`, that is brought to the fit's units too.

    Parameters
    ----------
    query
        Raw UMI counts. For a fit with `groupby`, it needs that column too.
    reference
        An object that :func:`~nbvcp.tl.nbvcp` has fitted, best with all its genes. Its counts are not read.
    batch_key
        For a fit with factors: the column of `query.obs` that names its batches, by default the fit's own. Batches that
        the reference lacks are fitted and aligned. Without the fit's column, all cells are one new batch.
    layer
        The layer of `query` that holds the counts, if `X` does not.
    outputs
        The layers to write; by default those that the fit wrote.
    rng
        Seeds `resampled`.
    key
        The key of the fit in `reference`.
    key_added
        The prefix of the keys in `query`; by default `key`.
    {copy}

    Returns
    -------
    `None`, or the copy, with the keys that :func:`~nbvcp.tl.nbvcp` writes.

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.datasets.pbmc()
    >>> reference, query = adata[:500].copy(), adata[500:].copy()
    >>> nv.tl.nbvcp(reference, reference_depth=400)
    >>> nv.tl.project(query, reference)
    >>> query.obs["nbvcp_reference_depth"].unique()
    array([400.])
    """
    fit, of_fit = read_fit(reference, key)
    stored = read_stored(query, key_added or key)
    layer = counts_layer(stored, layer)
    outputs = fit.params["outputs"] if outputs is None else outputs
    names = plan_layers(outputs, open_counts(matrix_of(query, layer)))
    check_writable(stored, [type(fit), Depth], names, layer, copy=copy)
    params = fit.params | {"layer": layer, "outputs": np.array(names, dtype=object)}
    if batch_key is not None:
        params["batch_key"] = batch_key
    plan = Plan.from_params(params)
    labelled = batch_key or all(read.has(query, ("obs", name)) for name in plan.label_columns)
    labels = model_labels(query, plan if labelled else Plan())
    source = _match(read.names(query, "var"), read.names(reference, "var"))
    mask = (source >= 0) & fit.fitted[source]
    fit = fit.subset(genes=source[mask]).spread(mask).changed(n_cells=query.n_obs, params=params)
    if not np.nansum(fit.share):
        raise ValueError("The query shares no expressed gene with the reference. Has one symbols, and the other IDs?")

    start = messages.info(f"projecting {query.n_obs:,} cells")
    statistics, depth = _depths(stored, layer, fit, of_fit.gene_set)
    depth = depth.at(of_fit.reference[0]).seeded(np.random.default_rng(rng))
    depth = depth.changed(gene_seed=np.where(source >= 0, of_fit.gene_seed[source], depth.gene_seed))
    placed = fit.place(statistics, depth.total, labels)
    if placed.digest() != fit.digest():  # with new batches, say, it is no longer the same model
        placed = placed.changed(fit_id=placed.digest())
    return finish(stored, placed, statistics.counts, depth, copy=copy, start=start, renew_x=True)


def _depths(stored: Stored, layer: str | None, fit: Fit, fitted_set: int) -> tuple[Statistics, Depth]:
    """Return the query's statistics over the fit's genes, and its totals over all that the reference summed."""
    query, mask = stored.adata, fit.fitted
    # If the query has, or had, all of those genes, its totals need no estimate.
    has_all = gene_set(gene_ids(read.names(query, "var"), read.gene_expression(query))) == fitted_set
    statistics, depth, _ = measure(stored, layer, None if has_all else mask, histogram=True)
    if (statistics.mask != mask).any():
        statistics = statistics._replace(mask=mask, totals=scan(statistics.counts, mask).totals)
    if depth.gene_set == fitted_set != MIXED_GENES:
        return statistics, depth

    share = fit.share[mask].sum()
    if share < LEAST_SHARE:
        messages.warn(
            f"The genes that both objects have hold only {share:.1%} of the fitted molecules, so depths are rough. "
            "If either was cut to variable genes, use it as it was before."
        )
    scaled_up = np.round(statistics.totals / share).astype(np.int64)
    if np.array_equal(scaled_up, depth.total):
        return statistics, depth
    return statistics, depth.changed(total=scaled_up, gene_set=fitted_set, estimated=True)


def _match(query: pd.Index, reference: pd.Index) -> np.ndarray:
    """Return each query gene's position in the reference, or -1."""
    if query.equals(reference):
        return np.arange(len(query))
    repeated = query[query.duplicated()].union(reference[reference.duplicated()])
    if len(ambiguous := repeated.intersection(query).intersection(reference)):
        raise ValueError(
            f"Genes cannot be matched, because names such as {list(ambiguous[:3])} are repeated. "
            "Call `.var_names_make_unique()` on both objects, or use gene IDs."
        )
    unique = np.flatnonzero(~reference.duplicated())
    found = reference[unique].get_indexer(query)
    return np.where(found >= 0, unique[found], -1)

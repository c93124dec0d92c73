"""A stored fit, applied to new cells."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analysis._layers import plan_layers
from .._anndata import _reading as read
from .._anndata._depths import LEAST_SHARE, Measured, measure
from .._anndata._locating import counts_layer, matrix_of
from .._anndata._store import check_fit_target, read_fit
from .._base import _messages as messages
from .._base._checks import Seed
from .._base._docs import documented
from .._counts import open_counts, scan
from .._models import Plan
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
    (fit, of_fit), key_added, layer = read_fit(reference, key), key_added or key, counts_layer(query, layer)
    names = plan_layers(
        list(fit.params["outputs"]) if outputs is None else outputs, open_counts(matrix_of(query, layer))
    )
    check_fit_target(query, key_added, type(fit), names, layer, copy=copy)
    params = fit.params | ({} if batch_key is None else {"batch_key": batch_key})
    plan, gene_names = Plan.from_params(params), read.names(query, "var")
    label_column = plan.label_column if batch_key or read.has(query, ("obs", str(plan.label_column))) else None
    labels = read.group_labels(query, label_column, plan.label_argument)
    source = _match(gene_names, read.names(reference, "var"))
    mask = (source >= 0) & fit.fitted[source]
    if not (share := fit.share[source[mask]].sum()):
        raise ValueError("The query shares no expressed gene with the reference. Has one symbols, and the other IDs?")

    start = messages.info(f"projecting {query.n_obs:,} cells")
    # If the query has, or had, all the genes that the reference was summed over, its depths need no estimate.
    own_genes = gene_set(gene_ids(gene_names, read.gene_expression(query))) == of_fit.gene_set
    statistics, depth, _ = measure(query, layer, None if own_genes else mask, None, histogram=True)
    if (statistics.mask != mask).any():
        statistics = statistics._replace(mask=mask, totals=scan(statistics.counts, mask).totals)
    if depth.gene_set != of_fit.gene_set or depth.gene_set == MIXED_GENES:
        if share < LEAST_SHARE:
            messages.warn(
                f"The genes that both objects have hold only {share:.1%} of the fitted molecules, so depths are rough. "
                "If either was cut to variable genes, use it as it was before."
            )
        depth = _scaled_up(depth, statistics.totals, share, of_fit)
    depth = depth.at(of_fit.reference[0]).seeded(np.random.default_rng(rng))
    depth = depth.changed(gene_seed=np.where(source >= 0, of_fit.gene_seed[source], depth.gene_seed))

    params |= {"layer": layer, "outputs": np.array(names, dtype=object)}
    fit = fit.changed(fit_id=np.full(query.n_obs, fit.fit_id[0]), n_cells=query.n_obs, params=params)
    placed = fit.subset(genes=source[mask]).spread(mask).place(statistics, depth.total, labels)
    inputs = [("obs", str(label_column))]
    return finish(query, key_added, placed, Measured(statistics, depth, False), copy=copy, start=start, inputs=inputs)


def _scaled_up(depth: Depth, totals: np.ndarray, share: float, of_fit: Depth) -> Depth:
    """Estimate the totals over all the reference's genes, from those over genes with this share of its molecules."""
    scaled = np.round(totals / share).astype(np.int64)
    if np.array_equal(scaled, depth.total):
        return depth
    return depth.changed(total=scaled, gene_set=of_fit.gene_set, estimated=True)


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

"""A stored fit, applied to new cells."""

from collections.abc import Iterable, Sequence

import numpy as np
from anndata import AnnData

from .._analysis._layers import plan_layers
from .._analysis.transfer import UNKNOWN, Labelled, Transfer, transfer
from .._anndata import _reading as read
from .._anndata._batches import model_labels, with_current_names
from .._anndata._depths import LEAST_SHARE, measure
from .._anndata._locating import counts_layer, matrix_of
from .._anndata._matching import match_genes
from .._anndata._spike_ins import query_amounts
from .._anndata._store import Stored, check_writable, read_fit, read_stored
from .._base import _messages as messages
from .._base._checks import Seed
from .._base._docs import documented
from .._base._fields import Record
from .._counts import Statistics, open_counts, scan, serial_blas
from .._models import Factors, Fit, Labels, Plan, placed_with_spike_ins
from .._normalise._depth import MIXED_GENES, Depth, gene_ids, gene_set
from ._finish import finish

_MOST_LABELS = 5000
_LEAST_CELLS = 2  # with labels, so that they have a spacing
_NOTABLE_NOVELTY = 0.05  # of the cells; of known types, fewer are novel


@documented
def project(
    query: AnnData,
    reference: AnnData,
    *,
    labels: str | None = None,
    batch_key: str | Sequence[str] | None = None,
    layer: str | None = None,
    outputs: str | Iterable[str] | None = None,
    rng: Seed = 0,
    key: str = "nbvcp",
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Give new cells capture, layers, and any embedding and labels, under a stored fit and in its units.

    Genes are matched by name, in any letter case. Where the query lacks some, each cell's total is scaled up by the
    share of the reference's molecules that those genes hold. Genes that the reference lacks are normalised but not
    modelled.
    If :func:`~nbvcp.pp.normalize` has written the query's `X`, that is brought to the fit's units too.
    Under a fit with `spike_ins`, the query's own give its capture. Their amounts come from its column of that name, or
    else from the reference's.

    Parameters
    ----------
    query
        Raw UMI counts. For a fit with `groupby`, it needs that column too.
    reference
        An object that :func:`~nbvcp.tl.nbvcp` has fitted, best with all its genes. Its counts are not read.
    labels
        For a fit with factors: a column of `reference.obs`, whose labels are transferred. Cells may lack one.
    batch_key
        For a fit with factors: the column or columns of `query.obs` that name its batches, by default the fit's own.
        Without any, all cells are one new batch. New batches are aligned with the reference where the data support it.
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
    `None`, or the copy, with the keys that :func:`~nbvcp.tl.nbvcp` writes. A fit with factors adds these.

    `obs["nbvcp_novelty"]`
        How unlike the reference the cell is: near 0 for a known type, and above 0.55 for one that is unknown.
    `obs["nbvcp_label"]`, `obs["nbvcp_label_confidence"]`
        With `labels`: the label that its neighbours in the reference vote for, and that label's share of the vote.
        A novel cell is `"unknown"`, with a confidence of 0.

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.datasets.pbmc()
    >>> reference, query = adata[:500].copy(), adata[500:].copy()
    >>> nv.tl.nbvcp(reference, reference_depth=400)
    >>> nv.tl.project(query, reference)
    >>> query.obs["nbvcp_reference_depth"].unique()
    array([400.])
    >>> nv.tl.nbvcp(reference, n_factors=10)
    >>> nv.tl.project(query, reference, labels="label")
    >>> bool((query.obs["nbvcp_label"].to_numpy() == query.obs["label"].to_numpy()).mean() > 0.7)
    True
    """
    fitted, of_fit = read_fit(reference, key)
    known_labels = None if labels is None else _reference_labels(reference, labels, fitted)
    stored = read_stored(query, key_added or key)
    layer = counts_layer(stored, layer)
    outputs = fitted.params["outputs"] if outputs is None else outputs
    names = plan_layers(outputs, open_counts(matrix_of(query, layer)))
    kinds: list[type[Record]] = [type(fitted), Depth]
    if isinstance(fitted, Factors):
        _warn_if_sliced(fitted)
        fitted = with_current_names(reference, fitted)
        kinds.append(Transfer if labels is None else Labelled)
    check_writable(stored, kinds, names, layer, copy=copy)
    params = fitted.params | {"layer": layer, "outputs": np.array(names, dtype=object)}
    if batch_key is not None:
        params["batch_key"] = batch_key if isinstance(batch_key, str) else list(batch_key)
    plan = Plan.from_params(params)
    has_columns = batch_key is not None or all(read.has(query, ("obs", name)) for name in plan.label_columns)
    groups = model_labels(query, plan if has_columns else Plan())

    start = messages.info(f"projecting {query.n_obs:,} cells")
    source = match_genes(read.names(query, "var"), read.names(reference, "var"))
    mask = (source >= 0) & fitted.fitted[source]
    fit = fitted.subset(genes=source[mask]).spread(mask).changed(n_cells=query.n_obs, params=params)
    if not np.nansum(fit.share):
        raise ValueError("The query shares no expressed gene with the reference. Has one symbols, and the other IDs?")
    statistics, depth = _depths(stored, layer, fit, of_fit.gene_set)
    depth = depth.at(of_fit.reference[0]).seeded(np.random.default_rng(rng))
    depth = depth.changed(gene_seed=np.where(source >= 0, of_fit.gene_seed[source], depth.gene_seed))
    with serial_blas():
        placed = fit.place(statistics, depth.total, groups)
    if fit.spike_trend is not None:
        amounts = query_amounts(query, reference, fitted.params["spike_ins"], source)
        placed = placed_with_spike_ins(placed, statistics, amounts, depth.total)
    if placed.digest() != fit.digest():  # with new batches, say, it is no longer the same model
        placed = placed.changed(fit_id=placed.digest())
    records = []
    if isinstance(placed, Factors) and isinstance(fitted, Factors):
        records.append(transfer(placed, statistics.counts, fitted, known_labels))
        _report_novel(records[0], placed.real_cells(), stored.key)
    return finish(stored, placed, statistics.counts, depth, copy=copy, start=start, records=records, renew_x=True)


def _depths(stored: Stored, layer: str | None, fit: Fit, fitted_set: int) -> tuple[Statistics, Depth]:
    """Return the query's statistics over the fit's genes, and its totals over all that the reference summed."""
    query, mask = stored.adata, fit.fitted
    # If the query has, or had, all of those genes, its totals need no estimate.
    has_all = gene_set(gene_ids(read.names(query, "var"), read.gene_expression(query))) == fitted_set
    statistics, depth, _ = measure(stored, layer, None if has_all else mask, histogram=not isinstance(fit, Factors))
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


def _reference_labels(reference: AnnData, column: str, fit: Fit) -> Labels:
    """Return the labels to transfer, with -1 for cells that have none."""
    if not isinstance(fit, Factors):
        raise ValueError("`labels` need an embedding: fit the reference with `nv.tl.nbvcp(reference, n_factors=30)`.")
    codes, names = read.group_labels(reference, column, "labels", _MOST_LABELS)
    if read.UNLABELLED in names:
        missing = names.index(read.UNLABELLED)
        codes = np.where(codes == missing, -1, codes - (codes > missing))
        names.pop(missing)
    if np.count_nonzero(codes[fit.real_cells()] >= 0) < _LEAST_CELLS:
        raise ValueError(f"`reference.obs[{column!r}]` labels fewer than {_LEAST_CELLS} cells.")
    return Labels(codes, names)


def _warn_if_sliced(reference: Factors) -> None:
    n_fitted = len(reference.layout.embedding.centre)
    if lacking := n_fitted - np.count_nonzero(reference.in_embedding == 1):
        messages.warn(
            f"The reference has lost {lacking:,} of the {n_fitted:,} genes that its embedding was made from, so cells "
            "are placed less exactly. Project onto it as it was before its genes were cut."
        )


def _report_novel(found: Transfer, real: np.ndarray, key: str) -> None:
    share = found.novel[real].mean()
    labelled = f", and are labelled {UNKNOWN!r}" if isinstance(found, Labelled) else ""
    text = f"{share:.0%} of the cells are unlike anything in the reference{labelled}"
    if share > _NOTABLE_NOVELTY:
        messages.warn(f"{text}. They may be types or states that it lacks: see `obs['{key}_novelty']`.")
    else:
        messages.info(f"    {text}")

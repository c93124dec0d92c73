"""A stored fit, applied to new cells."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analysis._layers import plan_layers
from .._analysis.transfer import UNKNOWN, Labelled, Transfer, transfer
from .._anndata import _reading as read
from .._anndata._batches import model_labels, with_current_names
from .._anndata._depths import LEAST_SHARE, measure
from .._anndata._locating import counts_layer
from .._anndata._matching import match_genes
from .._anndata._matrices import matrix_of
from .._anndata._replacing import wrote_x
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

_MOST_LABELS = 5000  # a column with more names cells, not types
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
    modelled. If :func:`~nbvcp.pp.normalize` has written the query's `X`, that is brought to the fit's units too.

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
    fitted, fitted_depth = read_fit(reference, key)
    known_labels = None if labels is None else _reference_labels(reference, labels, fitted)
    stored = read_stored(query, key_added or key)
    layer = counts_layer(stored, layer)
    if outputs is None:
        outputs = fitted.params["outputs"]
    outputs = plan_layers(outputs, open_counts(matrix_of(query, layer)))
    kinds: list[type[Record]] = [type(fitted), Depth]
    if isinstance(fitted, Factors):
        _warn_if_sliced(fitted)
        fitted = with_current_names(reference, fitted)
        kinds.append(Transfer if labels is None else Labelled)
    check_writable(stored, kinds, outputs, layer, copy=copy)
    params = fitted.params | {"layer": layer, "outputs": np.array(outputs, dtype=object)}
    if batch_key is not None:
        params["batch_key"] = batch_key if isinstance(batch_key, str) else list(batch_key)
    groups = _query_groups(query, Plan.from_params(params), required=batch_key is not None)

    start = messages.info(f"projecting {query.n_obs:,} cells")
    source = match_genes(read.names(query, "var"), read.names(reference, "var"))
    fit = _on_query_genes(fitted, source).changed(n_cells=query.n_obs, params=params)
    statistics, depth = _measure_query(stored, layer, fit, fitted_depth.gene_set)
    depth = _in_units_of(fitted_depth, depth, source, np.random.default_rng(rng))
    with serial_blas():
        placed = fit.place(statistics, depth.total, groups)
    if fit.spike_trend is not None:
        amounts = query_amounts(query, reference, fit.params["spike_ins"], source)
        placed = placed_with_spike_ins(placed, statistics, amounts, depth.total)
    if placed.digest() != fit.digest():  # with new batches, say, it is no longer the same model
        placed = placed.changed(fit_id=placed.digest())

    records = []
    if isinstance(placed, Factors) and isinstance(fitted, Factors):
        found = transfer(placed, statistics.counts, fitted, known_labels)
        _report_novel(found, placed.cells_above_floor(), stored.key)
        records.append(found)
    renew_x = _should_renew_x(stored, depth)
    return finish(stored, placed, statistics.counts, depth, copy=copy, start=start, records=records, renew_x=renew_x)


def _query_groups(query: AnnData, plan: Plan, *, required: bool) -> Labels:
    """Return the query's groups or batches. Without the fit's columns, all its cells are alike."""
    has_columns = all(read.has(query, ("obs", name)) for name in plan.label_columns)
    return model_labels(query, plan if has_columns or required else Plan())


def _on_query_genes(fitted: Fit, source: np.ndarray) -> Fit:
    """Put the fit's genes in the query's order. `source` is each query gene's position in the reference, or -1."""
    shared = (source >= 0) & fitted.fitted[source]
    fit = fitted.subset(genes=source[shared]).spread(shared)
    if np.nansum(fit.share) == 0:
        raise ValueError("The query shares no expressed gene with the reference. Has one symbols, and the other IDs?")
    return fit


def _measure_query(stored: Stored, layer: str | None, fit: Fit, fitted_set: int) -> tuple[Statistics, Depth]:
    """Return the query's statistics over the fit's genes, and its totals over all that the reference summed."""
    query = stored.adata
    shared = fit.fitted
    query_set = gene_set(gene_ids(read.names(query, "var"), read.gene_expression(query)))
    mask = None if query_set == fitted_set else shared  # a reference may have lost genes that the query has
    statistics, depth = measure(stored, layer, mask, histogram=not isinstance(fit, Factors))
    if not np.array_equal(statistics.mask, shared):
        statistics = statistics._replace(mask=shared, totals=scan(statistics.counts, shared).totals)
    # If the query has, or had, all of those genes, its totals need no estimate.
    if depth.gene_set == fitted_set and fitted_set != MIXED_GENES:
        return statistics, depth

    share = fit.share[shared].sum()
    if share < LEAST_SHARE:
        messages.warn(
            f"The genes that both objects have hold only {share:.1%} of the fitted molecules, so depths are rough. "
            "If either was cut to variable genes, use it as it was before."
        )
    scaled_up = np.round(statistics.totals / share).astype(np.int64)
    if np.array_equal(scaled_up, depth.total):
        return statistics, depth
    return statistics, depth.changed(total=scaled_up, gene_set=fitted_set, estimated=True)


def _in_units_of(fitted: Depth, depth: Depth, source: np.ndarray, rng: np.random.Generator) -> Depth:
    """Take the fit's reference depth, and its seeds for the genes that it has."""
    depth = depth.at(fitted.reference[0]).seeded(rng)
    return depth.changed(gene_seed=np.where(source >= 0, fitted.gene_seed[source], depth.gene_seed))


def _should_renew_x(stored: Stored, depth: Depth) -> bool:
    """Tell whether `X` is our log counts in other units. Warn if it is in other units, but may not be replaced."""
    x = stored.x
    if x is None or depth.layer is None:
        return False
    if np.array_equal(x.reference, depth.reference) and np.array_equal(x.total, depth.total):
        return False
    if x.layer == depth.layer and not stored.adata.isbacked and wrote_x(stored):
        return True
    messages.warn(
        "`X` stays as it is, because it is on disk or no longer the log of these counts, and so is not in the "
        f"reference's units. `nv.pp.normalize(query, layer={depth.layer!r}, key_added={stored.key!r})` gives those."
    )
    return False


def _reference_labels(reference: AnnData, column: str, fit: Fit) -> Labels:
    """Return the labels to transfer, with -1 for cells that have none."""
    if not isinstance(fit, Factors):
        raise ValueError("`labels` need an embedding: fit the reference with `nv.tl.nbvcp(reference, n_factors=30)`.")
    codes, names = read.group_labels(reference, column, "labels", _MOST_LABELS)
    known = [name for name in names if name != read.UNLABELLED]
    codes = pd.Index(known).get_indexer(names)[codes]
    if np.count_nonzero(codes[fit.cells_above_floor()] >= 0) < _LEAST_CELLS:
        raise ValueError(f"`reference.obs[{column!r}]` labels fewer than {_LEAST_CELLS} cells.")
    return Labels(codes, known)


def _warn_if_sliced(reference: Factors) -> None:
    n_fitted = len(reference.layout.embedding.centre)
    lacking = n_fitted - np.count_nonzero(reference.in_embedding == 1)
    if lacking:
        messages.warn(
            f"The reference has lost {lacking:,} of the {n_fitted:,} genes that its embedding was made from, so cells "
            "are placed less exactly. Project onto it as it was before its genes were cut."
        )


def _report_novel(found: Transfer, above_floor: np.ndarray, key: str) -> None:
    share = found.novel[above_floor].mean()
    labelled = f", and are labelled {UNKNOWN!r}" if isinstance(found, Labelled) else ""
    text = f"{share:.0%} of the cells are unlike anything in the reference{labelled}"
    if share > _NOTABLE_NOVELTY:
        messages.warn(f"{text}. They may be types or states that it lacks: see `obs['{key}_novelty']`.")
    else:
        messages.info(f"    {text}")

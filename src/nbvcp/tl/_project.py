"""A stored fit, applied to new cells."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData

from .. import _input as read
from .. import _messages as messages
from .._fit import Depths
from .._inference._capture import place_by_totals, place_genewise
from .._inference._memberships import assign
from .._layers import plan_layers
from .._options import Seed
from .._outputs import draw_seeds
from .._statistics import scan
from .._store import check_target, read_fit
from ._finish import finish


def project(
    query: AnnData,
    reference: AnnData,
    *,
    layer: str | None = None,
    outputs: str | Iterable[str] | None = None,
    rng: Seed = 0,
    key: str = "nbvcp",
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Give new cells capture and layers under a stored fit, in its units.

    Genes are matched by name. Where the query lacks some, each cell's total is scaled up by the share of the
    reference's molecules that those genes hold. Genes that the reference lacks are normalised but not modelled.

    Parameters
    ----------
    query
        Raw UMI counts. For a fit with `groupby`, it needs that column too.
    reference
        An object that :func:`~nbvcp.tl.nbvcp` has fitted, best with all its genes. Its counts are not read.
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
    copy
        Return a changed copy, and leave `query` alone.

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
    fit, key_added = read_fit(reference, key), key_added or key
    with read.reading_counts(query, layer) as counts:
        check_target(query, key_added, layer, copy=copy)
        names = plan_layers(list(fit.params["outputs"]) if outputs is None else outputs, counts)
        start = messages.info(f"projecting {query.n_obs:,} cells")
        source = _match(query.var_names, reference.var_names)
        mask = (source >= 0) & fit.genes.fitted[source]
        share = fit.gene_share[source[mask]].sum()
        if share == 0:
            raise ValueError(
                "The query shares no expressed gene with the reference. "
                "Are `var_names` symbols in one and IDs in the other?"
            )
        if share < 0.5:
            messages.warn(
                f"The genes that both objects have hold only {share:.1%} of the fitted molecules, so depths are rough. "
                "If either was cut to variable genes, use it as it was before."
            )
        group = np.zeros(query.n_obs, dtype=np.int64)
        if fit.variant.groupby is not None:
            codes, labels = read.group_labels(query, fit.variant.groupby)
            if unknown := sorted(set(labels) - set(fit.groups)):
                raise ValueError(f"The reference has no groups named {unknown} in `obs[{fit.variant.groupby!r}]`.")
            group = pd.Index(fit.groups).get_indexer(labels)[codes]
        statistics = scan(counts, mask)

    genes = fit.genes[source[mask]].spread(mask)
    at_prior_scale, prior = replace(genes, theta=genes.theta / fit.prior_scale), fit.capture_prior
    if fit.variant.genewise:
        cells = place_genewise(counts, statistics, at_prior_scale, prior).cells
        cells = replace(cells, mass=None if cells.mass is None else cells.mass / share)
    else:
        membership = None
        if fit.variant.n_components:
            membership = assign(counts, statistics, at_prior_scale, prior, fit.group_weights).membership
            group = membership.argmax(1)
        cells = replace(place_by_totals(statistics.totals, group, at_prior_scale, prior), membership=membership)
    totals = np.round(statistics.totals / share).astype(np.int64)
    cell_seed, gene_seed = draw_seeds(np.random.default_rng(rng), totals, query.n_vars, "resampled")
    params = {name: value for name, value in fit.params.items() if name != "layer"} | {
        "outputs": np.array(names, dtype=object)
    }
    projected = replace(
        fit,
        genes=genes,
        cells=replace(cells, relative_capture=cells.relative_capture / fit.prior_scale),
        depths=Depths(totals, np.full(query.n_obs, fit.reference_depth), cell_seed),
        gene_seed=np.where(source >= 0, fit.gene_seed[source], gene_seed),
        gene_share=np.where(mask, fit.gene_share[source], np.nan),
        params=params if layer is None else params | {"layer": layer},
    )
    return finish(query, counts, projected, names, key_added=key_added, copy=copy, start=start)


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

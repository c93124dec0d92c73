"""Marker genes, stored as Scanpy stores its own."""

from collections.abc import Sequence

import numpy as np
from anndata import AnnData
from scipy import stats

from .._analysis._differential import Contrast, contrasts
from .._anndata import _reading as read
from .._anndata._commit import check_target, commit, writable
from .._anndata._depths import depth_of_x, measure
from .._anndata._locating import counts_layer
from .._base import _messages as messages
from .._base._docs import documented


@documented
def markers(
    adata: AnnData,
    groupby: str,
    *,
    groups: str | Sequence[str] | None = None,
    reference: str = "rest",
    layer: str | None = None,
    mask_var: read.Mask = None,
    key_added: str = "nbvcp_markers",
    copy: bool = False,
) -> AnnData | None:
    """Test each group's genes against the other cells, allowing for depth and for each gene's own dispersion.

    The test compares a gene's share of the molecules. It reads the counts and needs no fit. Like Scanpy's, it takes
    cells as the replicates: to compare donors or conditions, use pseudobulk.

    Parameters
    ----------
    adata
        Raw UMI counts.
    groupby
        A column of `obs`. Cells without a label belong to the rest.
    groups
        The groups to test; by default all.
    reference
        `"rest"`, or the group to compare with.
    mask_var
        The genes to test and to count in each cell's total, as in :func:`~nbvcp.tl.nbvcp`.
    key_added
        The key in `uns`.
    {layer, copy}

    Returns
    -------
    `None`, or the copy, with `uns["nbvcp_markers"]`. Pass that as `key` to `sc.get.rank_genes_groups_df` and
    `sc.pl.rank_genes_groups*`. Besides `names`, `scores` (z), `logfoldchanges` (base 2), `pvals` and `pvals_adj`
    (Benjamini-Hochberg), it has the 95% interval `logfoldchanges_lower` to `logfoldchanges_upper`, which
    :func:`~nbvcp.get.markers` returns too.

    Examples
    --------
    >>> import nbvcp as nv, scanpy as sc
    >>> adata = nv.datasets.pbmc()
    >>> nv.tl.markers(adata, "label")
    >>> top = sc.get.rank_genes_groups_df(adata, "CD19+ B", key="nbvcp_markers").head(5)
    >>> "CD79A" in set(top["names"])
    True
    """
    layer = counts_layer(adata, layer)
    check_target(adata, key_added, copy=copy)
    if key_added in adata.uns and not _is_ours(adata.uns[key_added]):
        raise ValueError(f"`uns[{key_added!r}]` would be overwritten: choose another `key_added`, or delete it.")
    codes, names = read.group_labels(adata, str(groupby))
    start = messages.info(f"testing markers of {groupby!r}")
    statistics, depth, _ = measure(adata, layer, read.gene_mask(adata, mask_var), depth_of_x(adata))
    counts, mask, totals = statistics.counts, depth.genes, depth.total
    usable = [name for name, molecules in zip(names, np.bincount(codes, totals), strict=True) if molecules > 0]
    baseline = [] if reference == "rest" else [str(reference)]
    wanted = (
        [name for name in usable if name != read.UNLABELLED]
        if groups is None
        else list(map(str, np.atleast_1d(groups)))
    )
    if unknown := [name for name in wanted + baseline if name not in usable]:
        raise ValueError(f"`obs[{groupby!r}]` has no cells with molecules in {unknown}; it has in {usable}.")
    tested = [name for name in dict.fromkeys(wanted) if name not in baseline]
    if len(usable) < 2 or not tested:
        raise ValueError(f"Markers need two groups to compare, but `obs[{groupby!r}]` leaves only {tested + baseline}.")

    results = contrasts(
        counts, totals, codes, [names.index(name) for name in tested], names.index(baseline[0]) if baseline else None
    )
    genes = read.names(adata, "var").to_numpy(dtype=object)[mask]
    ranked = [_ranked(genes, Contrast(*(values[mask] for values in contrast))) for contrast in results]
    entry = {
        field: np.rec.fromarrays(
            [of_group[field] for of_group in ranked], dtype=[(name, values.dtype) for name in tested]
        )
        for field, values in ranked[0].items()
    }
    params = {
        "groupby": groupby,
        "reference": str(reference),
        "method": "nbvcp",
        "use_raw": False,
        "layer": layer,
        "corr_method": "benjamini-hochberg",
    }
    target = writable(adata, copy=copy)
    commit(target, {("uns", key_added): entry | {"params": params}})
    messages.finished(start, f"added uns[{key_added!r}]")
    return target if copy else None


def _is_ours(entry: object) -> bool:
    return (
        isinstance(entry, dict) and isinstance(params := entry.get("params"), dict) and params.get("method") == "nbvcp"
    )


def _ranked(genes: np.ndarray, contrast: Contrast) -> dict[str, np.ndarray]:
    scores = contrast.score
    pvals, adjusted = 2 * stats.norm.sf(np.abs(scores)), np.ones(len(genes))
    # Genes that neither side shows are no tests, and would only dilute the correction.
    informative = scores != 0
    adjusted[informative] = stats.false_discovery_control(pvals[informative])
    change, margin = contrast.log_fold_change / np.log(2), stats.norm.isf(0.025) * contrast.error / np.log(2)
    single = {
        "scores": scores,
        "logfoldchanges": change,
        "logfoldchanges_lower": change - margin,
        "logfoldchanges_upper": change + margin,
    }
    columns = {"names": genes, "pvals": pvals, "pvals_adj": adjusted} | {
        name: v.astype(np.float32) for name, v in single.items()
    }
    order = np.argsort(-scores, kind="stable")
    return {name: values[order] for name, values in columns.items()}

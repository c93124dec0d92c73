"""Marker genes, stored as Scanpy stores its own."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analysis.markers import LEAST_GENES, Design, Genes, MarkerTest
from .._anndata import _reading as read
from .._anndata._commit import check_target, commit, writable
from .._anndata._depths import LEAST_SHARE, Measured, measure
from .._anndata._ledger import read_entry, write_entry
from .._anndata._locating import counts_layer, reading_counts
from .._anndata._marker_design import choose_comparisons, list_comparisons, read_design
from .._anndata._marker_names import Entry, comparison_names, text_labels
from .._anndata._marker_tables import as_entry, is_ours
from .._anndata._store import read_stored
from .._base import _messages as messages
from .._base._docs import documented


@documented
def markers(
    adata: AnnData,
    groupby: str,
    *,
    groups: str | Sequence[str] | None = None,
    reference: str = "rest",
    sample: str | None = None,
    within: str | None = None,
    covariates: str | Sequence[str] | None = None,
    layer: str | None = None,
    mask_var: read.Mask = None,
    key_added: str = "nbvcp_markers",
    copy: bool = False,
) -> AnnData | None:
    """Test each group's genes against the other cells, allowing for depth, composition and each gene's dispersion.

    It reads the counts and needs no fit. Cells are the replicates, which suits clusters. To compare conditions, pass
    `sample`. Comparisons that cannot be made are skipped, and named in a warning; if none is left, that is an error.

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
    sample
        A column of `obs`, such as the donor, whose values are then the replicates. A sample with cells on both sides
        is compared with itself. A small one is left out if it has under four cells, or is unlike the others.
    within
        A column of `obs`, such as the cell type, in each of whose values the test is run apart. With `sample`, the
        other cell types also show which genes could be ambient RNA.
    covariates
        Columns of `obs` to adjust for, such as sex, age or the processing batch. They need `sample`, and must be
        constant among a sample's cells on each side. Numbers are a quantity; text, Booleans and categoricals are
        categories.
    mask_var
        The genes to report, as a Boolean array or a column of `var`. Depth still comes from all genes.
    key_added
        The key in `uns`.
    {layer, copy}

    Returns
    -------
    `None`, or the copy, with `uns["nbvcp_markers"]`. Read it with :func:`~nbvcp.get.markers`, or pass that `key` to
    `sc.pl.rank_genes_groups*`. Its table `"comparisons"` has each comparison's replicates, its `offset` and equal
    `depth`, or why it was `skipped`; with `sample`, also the `fewest_cells` in a sample. A table `"left_out"` lists any
    samples that were not used. With `within`, or labels that are not text or have a colon,
    `obs["nbvcp_markers_groups"]` has the groups under the names by which Scanpy looks for them.

    After renaming groups, run the test again.

    Examples
    --------
    >>> import nbvcp as nv, scanpy as sc
    >>> adata = nv.datasets.pbmc()
    >>> nv.tl.markers(adata, "label")
    >>> top = sc.get.rank_genes_groups_df(adata, "CD19+ B", key="nbvcp_markers").head(5)
    >>> "CD79A" in set(top["names"])
    True
    """
    stored = read_stored(adata)
    layer = counts_layer(stored, layer)
    check_target(adata, key_added, copy=copy)
    if key_added in adata.uns and not is_ours(adata.uns[key_added]):
        raise ValueError(f"`uns[{key_added!r}]` would be overwritten: choose another `key_added`, or delete it.")
    design = read_design(adata, groupby, sample, within, covariates)
    reported = read.gene_mask(adata, mask_var)
    start = messages.info(f"testing markers of {groupby!r}")
    measured = measure(stored, layer)
    design = design._replace(totals=design.totals * measured.depth.total)
    design, comparisons = choose_comparisons(design, groupby, groups, reference)
    table = list_comparisons(design, comparisons)
    tested = [comparison for comparison in comparisons if not comparison.obstacle]
    counted = measured.depth.genes
    genes = Genes(counted if reported is None else reported, counted, _shows_composition(measured))
    names = read.names(adata, "var").to_numpy(dtype=object)[genes.reported]
    with reading_counts(adata, layer, ~genes.reported & ~genes.counted) as reopened:
        # The first pass has checked the genes that make up the depth, and no other features.
        reports_unchecked = (genes.reported & ~genes.counted).any()
        counts = reopened if reports_unchecked else measured.statistics.counts
        entry = as_entry(table, tested, MarkerTest(counts, design, tested, genes), names)

    labels = None if _named_as_in_obs(adata, groupby, design) else text_labels(design)
    column = groupby if labels is None else f"{key_added}_groups"
    entry["params"] = _params(design, column, layer, sample, within)
    target = writable(adata, copy=copy)
    _write(target, key_added, entry, labels)
    messages.finished(start, f"added uns[{key_added!r}]")
    return target if copy else None


def _named_as_in_obs(adata: AnnData, groupby: str, design: Design) -> bool:
    """Tell whether Scanpy can find each comparison's cells by its name, in the user's own column."""
    labels = read.column(adata, "obs", groupby, "groupby").dropna().unique()
    all_text = all(isinstance(label, str) for label in labels)
    return all_text and comparison_names(design).tolist() == [design.groups.names]


def _params(design: Design, groupby: str, layer: str | None, sample: str | None, within: str | None) -> Entry:
    """Return the parameters that Scanpy's readers look for, and any of ours that were given."""
    params: Entry = {
        "groupby": groupby,
        "reference": "rest" if design.reference is None else design.groups.names[design.reference],
        "method": "nbvcp",
        "use_raw": False,
        "layer": layer,
        "corr_method": "benjamini-hochberg",
    }
    if sample is not None:
        params["sample"] = sample
    if within is not None:
        params["within"] = within
    if design.covariates:
        params["covariates"] = np.array([covariate.name for covariate in design.covariates], dtype=object)
    return params


def _shows_composition(measured: Measured) -> bool:
    """Tell whether the genes at hand can show what most genes do, and warn if not."""
    n_genes = measured.depth.genes.sum()
    held = measured.statistics.totals.sum() / measured.depth.total.sum()
    if held < LEAST_SHARE:
        messages.info(f"    these genes hold only {held:.0%} of the molecules, so fold changes are those of shares")
    elif n_genes < LEAST_GENES:
        messages.warn(
            f"{n_genes} genes cannot show what most genes do, so fold changes are those of shares: if one abundant "
            "gene rises, all others seem to fall. To test a few genes of a larger matrix, pass `mask_var`."
        )
    return bool(held >= LEAST_SHARE and n_genes >= LEAST_GENES)


def _write(target: AnnData, key: str, entry: Entry, labels: pd.Categorical | None) -> None:
    ours = read_entry(target, f"{key}/markers")
    column = f"{key}_groups"
    if labels is None and ("obs", column) not in ours.owned:
        commit(target, {("uns", key): entry})
    else:  # Scanpy keeps a dendrogram and colours for a column, and would go on using those of the last one
        outdated = dict.fromkeys([("uns", f"dendrogram_{column}"), ("uns", f"{column}_colors")])
        write_entry(target, ours, {("obs", column): labels}, outdated | {("uns", key): entry})

"""The marker test's results as one table."""

from collections.abc import Sequence

import pandas as pd
from anndata import AnnData

from .._anndata import _reading as read
from .._anndata._marker_tables import as_table, chosen_comparisons, read_entry
from .._base import _messages as messages


def markers(
    adata: AnnData,
    group: str | Sequence[str] | None = None,
    *,
    within: str | Sequence[str] | None = None,
    pval_cutoff: float | None = None,
    log2fc_min: float | None = None,
    log2fc_max: float | None = None,
    keep_ambient: bool = False,
    gene_symbols: str | None = None,
    key: str = "nbvcp_markers",
) -> pd.DataFrame:
    """Return the results of :func:`~nbvcp.tl.markers`, with the columns that Scanpy's getter leaves out.

    Parameters
    ----------
    adata
        An object whose markers have been tested.
    group
        One or more of the tested groups; by default all.
    within
        One or more of the cell types that were tested apart; by default all.
    pval_cutoff
        Keep the genes whose adjusted p-value is below this, except those whose change ambient RNA could explain.
    log2fc_min, log2fc_max
        Keep the genes whose log fold change is above the first, and below the second.
    keep_ambient
        Let `pval_cutoff` keep those genes too.
    gene_symbols
        A column of `var` to add.
    key
        The key in `uns`.

    Returns
    -------
    One row a comparison and gene, with the highest scores first in each comparison.

    - `within` (if the test had it), `group` and `names`
    - `scores` (z), `pvals` and `pvals_adj` (Benjamini-Hochberg, within the comparison; with `sample`, rare genes
      weigh less)
    - `logfoldchanges` (base 2), with the 95% interval from `logfoldchanges_lower` to `logfoldchanges_upper`
    - `mean_group` and `mean_reference`: the mean count on each side at equal depth, without the fold change's offset
    - `pct_nz_group` and `pct_nz_reference`: the share of cells that would show the gene at that depth, from 0 to 1
    - if the test had `sample` and `within`, `ambient_share`: the most of the gene's molecules on either side that could
      be ambient RNA from the samples' other cell types, or NaN if those are too alike to tell; and `ambient_explains`:
      whether that could account for a third of the change or more

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.datasets.pbmc()
    >>> nv.tl.markers(adata, "label")
    >>> table = nv.get.markers(adata, "CD19+ B", pval_cutoff=0.01, log2fc_min=2)
    >>> "CD79A" in set(table["names"])
    True
    """
    entry = read_entry(adata, key)
    table = as_table(entry, chosen_comparisons(entry, group, within))
    if pval_cutoff is not None:
        table = table[table["pvals_adj"] < pval_cutoff]
    if log2fc_min is not None:
        table = table[table["logfoldchanges"] > log2fc_min]
    if log2fc_max is not None:
        table = table[table["logfoldchanges"] < log2fc_max]
    if pval_cutoff is not None and not keep_ambient and "ambient_explains" in table:
        table = _without_ambient(table)
    if gene_symbols is not None:
        symbols = read.column(adata, "var", gene_symbols, "gene_symbols").set_axis(read.names(adata, "var"))
        symbols = symbols[~symbols.index.duplicated()]
        table = table.merge(symbols, how="left", left_on="names", right_index=True, suffixes=("", "_var"))
    return table.reset_index(drop=True)


def _without_ambient(hits: pd.DataFrame) -> pd.DataFrame:
    ambient = hits["ambient_explains"].astype(bool)
    if ambient.any():
        messages.info(
            f"leaving out {ambient.sum():,} of {len(hits):,} hits that ambient RNA could explain, such as "
            f"{hits['names'][ambient].iloc[0]}; pass `keep_ambient=True` to keep them"
        )
    return hits[~ambient]

"""Signs that whole numbers are not a cells × genes matrix of UMI counts."""

import numpy as np
import pandas as pd
from scipy import sparse

from .._base import _messages as messages
from .._counts import Statistics
from ._reference import depth_floor

_BARCODE = "[ACGT]{12}"  # cell barcodes have 12 bases or more
_NAMES_READ = 200  # enough to tell what most are like
# Fewer than these prove nothing.
_LEAST_ENTRIES = 1000
_LEAST_GENES = 100
# In UMI data, even deep ones, ones are at least a fifth as common as zeros or as non-zeros, whichever are rarer.
_LEAST_ONES = 0.1
# Ordinary cells need dozens of genes, and over 4% of a small panel, to make up half of their molecules.
_FEW_FEATURES = 10
_FEW_OF_A_PANEL = 0.03


def refuse_transposed(cell_names: pd.Index, gene_names: pd.Index) -> None:
    """Refuse a matrix whose columns are named like cells while its rows are not."""
    if _share_like_barcodes(gene_names) > 0.5 and _share_like_barcodes(cell_names) < 0.5:
        raise ValueError(
            f"The matrix looks transposed: `var_names` such as {gene_names[0]!r} are cell barcodes. Pass `adata.T`. "
            "If they really are features, give them other names."
        )


def warn_if_implausible(statistics: Statistics, gene_names: pd.Index) -> None:
    """Warn of read counts, and of a few features that make up most of the depth."""
    cells = statistics.subsample
    if not statistics.mask.all():
        cells = cells[:, statistics.mask]
    if cells.nnz < _LEAST_ENTRIES or cells.shape[1] < _LEAST_GENES:
        return
    totals = cells.sum(1)
    cells = cells[totals >= depth_floor(totals)]
    _warn_of_read_counts(cells)
    _warn_of_dominant_features(cells, gene_names[statistics.mask])


def _share_like_barcodes(names: pd.Index) -> float:
    return names[:_NAMES_READ].astype(str).str.contains(_BARCODE).mean()


def _warn_of_read_counts(cells: sparse.csr_array) -> None:
    """Warn if ones are rare. Amplification turns each molecule into many reads."""
    ones = np.count_nonzero(cells.data == 1)
    zeros = cells.shape[0] * cells.shape[1] - cells.nnz
    if zeros > _LEAST_ENTRIES and ones < _LEAST_ONES * min(zeros, cells.nnz):
        messages.warn(
            f"Only {ones / cells.nnz:.1%} of the non-zero counts are ones, so these look like read counts without "
            "UMIs. The layers and the fit assume that each molecule is counted once."
        )


def _warn_of_dominant_features(cells: sparse.csr_array, names: pd.Index) -> None:
    totals = cells.sum(1)
    summed_shares = (1 / totals) @ cells
    n_few = min(_FEW_FEATURES, int(_FEW_OF_A_PANEL * cells.shape[1]))
    top = np.argsort(-summed_shares)[:n_few]
    cumulative_share = cells[:, top].toarray().cumsum(1) / totals[:, None]
    over_half = np.median(cumulative_share, axis=0) > 0.5
    if over_half.any():
        dominant = top[: np.argmax(over_half) + 1]
        named = ", ".join(map(str, names[dominant]))
        messages.warn(
            f"In most cells, most of the molecules are in a few features, which therefore decide the depth: {named}. "
            "If they are antibodies, hashtags or guides, drop all of those, or leave them out by the `mask_var` of "
            "`pp.normalize` or `tl.nbvcp`. "
            '`anndata.concat` keeps `var["feature_types"]`, which does the same, only with `merge="same"`.'
        )

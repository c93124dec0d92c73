"""Signs that whole numbers are not a cells × genes matrix of UMI counts."""

import numpy as np
import pandas as pd

from .._base import _messages as messages
from .._counts import Statistics
from ._reference import depth_floor

_BARCODE = "[ACGT]{12}"  # cell barcodes have 12 bases or more
_NAMES_READ = 200
_LEAST_ENTRIES, _LEAST_GENES = 1000, 100  # fewer prove nothing
# In UMI data, even deep ones, ones are at least a fifth as common as zeros or as non-zeros, whichever are rarer.
_LEAST_ONES = 0.1
# Ordinary cells need dozens of genes, and over 4% of a small panel, to make up half of their molecules.
_FEW_FEATURES, _FEW_OF_A_PANEL = 10, 0.03


def refuse_transposed(cell_names: pd.Index, gene_names: pd.Index) -> None:
    """Refuse a matrix whose columns are named like cells while its rows are not."""
    rows, columns = (names[:_NAMES_READ].astype(str).str.contains(_BARCODE) for names in (cell_names, gene_names))
    if columns.mean() > 0.5 > rows.mean():
        raise ValueError(
            f"The matrix looks transposed: `var_names` such as {gene_names[0]!r} are cell barcodes. Pass `adata.T`. "
            "If they really are features, give them other names."
        )


def warn_if_implausible(statistics: Statistics, gene_names: pd.Index) -> None:
    """Warn of read counts, and of a few features that make up most of the depth."""
    cells = statistics.sample[:, statistics.mask] if not statistics.mask.all() else statistics.sample
    totals = cells.sum(1)
    if cells.nnz < _LEAST_ENTRIES or cells.shape[1] < _LEAST_GENES:
        return
    real = totals >= depth_floor(totals)
    cells, totals = cells[real], totals[real]
    ones, zeros = np.count_nonzero(cells.data == 1), cells.shape[0] * cells.shape[1] - cells.nnz
    if zeros > _LEAST_ENTRIES and ones < _LEAST_ONES * min(zeros, cells.nnz):
        messages.warn(
            f"Only {ones / cells.nnz:.1%} of the non-zero counts are ones, so these look like read counts without "
            "UMIs. The layers and the fit assume that each molecule is counted once."
        )
    shares = (1 / totals) @ cells
    top = np.argsort(-shares)[: min(_FEW_FEATURES, int(_FEW_OF_A_PANEL * cells.shape[1]))]
    held = np.median(cells[:, top].toarray().cumsum(1) / totals[:, None], axis=0)
    if (held > 0.5).any():
        named = ", ".join(map(str, gene_names[statistics.mask][top[: np.argmax(held > 0.5) + 1]]))
        messages.warn(
            f"In most cells, most of the molecules are in a few features, which therefore decide the depth: {named}. "
            "If they are antibodies, hashtags or guides, drop all of those, or leave them out by the `mask_var` of "
            "`pp.normalize` or `tl.nbvcp`. "
            '`anndata.concat` keeps `var["feature_types"]`, which does the same, only with `merge="same"`.'
        )

"""How many more genes more molecules would show."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analysis._cells import cells_of_samples
from .._analysis._saturation import LEAST_FACTOR, MOST_FACTOR, mean_genes
from .._anndata import _reading as read
from .._anndata._depths import measure
from .._anndata._locating import counts_layer
from .._anndata._store import read_stored
from .._base._docs import documented


@documented
def saturation(
    adata: AnnData, factors: Sequence[float] = (0.5, 1, 2, 4), groupby: str | None = None, *, layer: str | None = None
) -> pd.DataFrame:
    """Predict the mean number of genes detected in a cell, at other multiples of its molecules.

    It needs no fit. These are molecules, not reads: more reads of a saturated library bring no more of them.
    The cells are those of :func:`~nbvcp.get.summary`, and only the genes that the object still has are counted.

    Parameters
    ----------
    adata
        Raw UMI counts.
    factors
        The multiples, from 0.01 to 4.
    groupby
        A column of `obs`, such as the sample, whose groups are predicted apart. Above a factor of 1, a group needs
        some dozens of cells for a steady prediction.
    {layer}

    Returns
    -------
    One row a `factor` (and `group`), with the mean `molecules` and `genes` of a cell.

    Examples
    --------
    >>> import nbvcp as nv
    >>> nv.tl.saturation(nv.datasets.pbmc(), [0.5, 1, 2]).round().astype(int)["genes"].tolist()
    [165, 249, 345]
    """
    multiples = _checked_factors(factors)
    stored = read_stored(adata)
    codes, names = read.group_labels(adata, groupby)
    statistics, depth = measure(stored, counts_layer(stored, layer))
    counted = cells_of_samples(depth.total, codes)
    has_no_cells = np.bincount(codes, weights=counted) == 0
    counted |= has_no_cells[codes]  # so that a group without a molecule gets zeros

    mean_total = np.bincount(codes[counted], weights=depth.total[counted]) / np.bincount(codes[counted])
    genes = mean_genes(statistics.counts, depth.genes, np.where(counted, codes, -1), multiples)
    table = pd.DataFrame(
        {
            "group": np.repeat(names, len(multiples)),
            "factor": np.tile(multiples.astype(float), len(names)),
            "molecules": np.outer(mean_total, multiples).ravel(),
            "genes": genes.ravel(),
        }
    )
    return table.drop(columns="group") if groupby is None else table


def _checked_factors(factors: Sequence[float]) -> np.ndarray:
    multiples = np.atleast_1d(factors)
    are_numbers = multiples.dtype.kind in "iuf" and multiples.ndim == 1 and len(multiples) > 0
    if not are_numbers or not ((multiples >= LEAST_FACTOR) & (multiples <= MOST_FACTOR)).all():
        raise ValueError(
            f"`factors` must be numbers from {LEAST_FACTOR} to {MOST_FACTOR}, the range in which the prediction has "
            f"been validated; got {factors!r}."
        )
    return multiples

"""The cells that a plot looks at."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .. import _input as read
from .._counts import open_counts
from .._fit import Fit
from .._goodness import goodness
from .._store import fitted_counts, read_fit, stored_goodness

MOST_CELLS = 20_000


def some(rows: np.ndarray, most: int) -> np.ndarray:
    """Return at most `most` of the rows, in order, and the same ones each time."""
    return np.sort(np.random.default_rng(0).choice(rows, most, replace=False)) if len(rows) > most else rows


@dataclass
class Sample:
    """The cells above the depth floor, or a random sample of them. Counts are read when first needed, and once."""

    adata: AnnData
    key: str
    layer: str | None = None

    def __post_init__(self) -> None:
        self.whole_fit = read_fit(self.adata, self.key)
        if not self.whole_fit.real_cells.any() or not self.whole_fit.genes.fitted.any():
            raise ValueError("There is nothing to plot: the object has no fitted genes, or only near-empty cells.")
        self.rows = some(np.flatnonzero(self.whole_fit.real_cells), MOST_CELLS)
        self.fit: Fit = self.whole_fit.subset(self.rows)

    @cached_property
    def counts(self) -> sparse.csr_array:
        with fitted_counts(self.adata, self.whole_fit, self.layer) as counts:
            return counts.take(self.rows)

    @cached_property
    def goodness(self) -> pd.DataFrame:
        return goodness(open_counts(self.counts), self.fit).genes

    @cached_property
    def misfits(self) -> pd.DataFrame:
        """The goodness of fit that was stored, which covers all cells, or else the sample's."""
        stored = stored_goodness(self.adata, self.key)
        return self.goodness if stored is None else stored.reset_index(drop=True)

    @cached_property
    def expressed(self) -> np.ndarray:
        """Positions of the fitted genes that have molecules, from the most expressed down."""
        order = np.argsort(-np.nan_to_num(self.fit.gene_share), kind="stable")
        return order[: max(np.count_nonzero(self.fit.gene_share > 0), 1)]

    def worst(self, n: int) -> np.ndarray:
        """Return the positions of up to `n` genes that misfit significantly, the worst first."""
        table = self.misfits
        return table[table["misfit_fdr"] < 0.05].nlargest(n, "misfit").index.to_numpy()

    def typical(self, n: int) -> np.ndarray:
        """Return the positions of `n` genes that span the well-measured range of expression."""
        share = self.fit.gene_share[self.expressed]
        targets = (
            np.geomspace(share[0], max(share[min(len(share) - 1, 1000)], share[0] / 100), n) if share[0] else share
        )
        return self.expressed[np.unique(np.abs(share - targets[:, None]).argmin(1))]

    def chosen(self, genes: read.Selection) -> np.ndarray:
        """Return the positions of the user's genes."""
        columns = read.positions(self.adata.var_names, genes, "genes")
        if len(outside := columns[~self.fit.genes.fitted[columns]]):
            raise ValueError(f"{list(self.adata.var_names[outside])} were not fitted.")
        if len(columns) > 48:
            raise ValueError(f"{len(columns)} genes are too many to draw; choose at most 48.")
        return columns

    def names(self, columns: np.ndarray) -> list[str]:
        return list(self.adata.var_names[columns])

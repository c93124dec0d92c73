"""The cells that the diagnostics look at, and what they show."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._analysis._goodness import goodness
from .._counts import open_counts, rounded_up, with_values
from .._math._components import explained_by_depth, principal_components
from .._models import Factors
from .._normalise._expected_log import expected_log
from .._normalise._layers import rescaled
from . import _reading as read
from ._batches import with_current_names
from ._depths import fitted_counts
from ._store import read_stored

MOST_PANELS = 48  # in one figure
_MOST_CELLS = 20_000  # so that the diagnostics take no longer on larger data
_CELLS_FOR_COMPONENTS = 5000  # likewise, for their slowest step
MISFIT_FOLD = 2  # a variance that is off by less hardly matters, however significant
_WELL_MEASURED = 100  # cells that show a gene; its variance is then known to about a fifth
_LEAST_JUDGED = 20  # genes, however shallow the data
_LEAST_SHOWING = 20  # cells; with fewer, a gene's variance means nothing
# Typical genes reach down to whichever of these comes first, so that their plots have counts to show.
_LOWEST_TYPICAL_RANK = 1000
_TYPICAL_RANGE = 100  # times less than the top gene


class DepthInComponents(NamedTuple):
    """For each leading component."""

    explained: np.ndarray  # the R² with the log total
    variance: np.ndarray


def at_most(rows: np.ndarray, most: int) -> np.ndarray:
    """Return at most `most` of the rows, in order, and the same ones each time."""
    if len(rows) <= most:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, most, replace=False))


def is_far_off(ratio: pd.Series) -> pd.Series:
    """Tell which variances, as multiples of the model's, count as a misfit."""
    return (ratio > MISFIT_FOLD) | (ratio < 1 / MISFIT_FOLD)


def format_ratio(ratio: float) -> str:
    """Write such a multiple, in the same way wherever it is shown."""
    if ratio >= 10:
        return f"{ratio:,.0f}"
    if ratio < 1:
        return f"{ratio:.2g}"
    return f"{ratio:.1f}"


@dataclass
class Subsample:
    """The cells above the depth floor, or a random part of them. Counts are read when first needed, and once."""

    adata: AnnData
    key: str
    layer: str | None = None
    n_components: int = 10

    def __post_init__(self) -> None:
        self.stored = read_stored(self.adata, self.key)
        self.whole_fit, self.whole_depth = self.stored.fitted()
        above_floor = self.whole_depth.total >= self.whole_fit.depth_floor
        if not above_floor.any() or not self.whole_fit.fitted.any():
            raise ValueError("There is nothing to plot: the object has no fitted genes, or only near-empty cells.")
        self.rows = at_most(np.flatnonzero(above_floor), _MOST_CELLS)
        self.fit = self.whole_fit.subset(self.rows)
        self.depth = self.whole_depth.subset(self.rows)

    @property
    def is_slice(self) -> bool:
        return self.adata.n_obs != self.fit.n_cells

    @property
    def has_factors(self) -> bool:
        return isinstance(self.fit, Factors)

    @cached_property
    def factors(self) -> Factors:
        """The fit of the subsample, with its batches under their present names."""
        if not isinstance(self.whole_fit, Factors):
            raise ValueError("This fit has no factors: run `nv.tl.nbvcp(adata, n_factors=30)` first.")
        return with_current_names(self.adata, self.whole_fit).subset(self.rows)

    @cached_property
    def counts(self) -> sparse.csr_array:
        statistics, _ = fitted_counts(self.stored, self.layer)
        return rounded_up(statistics.counts.take(self.rows))

    @cached_property
    def goodness(self) -> pd.DataFrame:
        """Each gene's scores and moments in these cells."""
        all_cells = np.ones(len(self.rows), dtype=bool)
        result = goodness(open_counts(self.counts), self.fit, all_cells)
        return pd.DataFrame(result.columns("var").named | (result.moments or {}))

    @cached_property
    def well_measured(self) -> pd.DataFrame:
        """The subsample's goodness of fit, for the genes whose variance it can judge."""
        table = self.goodness.dropna(subset="residual_variance")
        n_showing = self._cells_showing(table)
        enough = min(_WELL_MEASURED, n_showing.nlargest(_LEAST_JUDGED).min())
        return table[n_showing >= enough]

    @property
    def too_sparse(self) -> bool:
        """Whether even the best-measured genes' variances mean nothing."""
        return bool(self._cells_showing(self.well_measured).min() < _LEAST_SHOWING)

    def _cells_showing(self, genes: pd.DataFrame) -> pd.Series:
        return (1 - genes["zeros_observed"]) * len(self.rows)

    @cached_property
    def misfits(self) -> pd.Series:
        """The variance over the model's, of the well-measured genes in which that is far from 1, the worst first.

        Every text, label and panel that speaks of misfit takes it from here.
        """
        ratio = self.well_measured["residual_variance"]
        if self.too_sparse:
            return ratio.iloc[:0]
        return ratio[is_far_off(ratio)].sort_values(key=lambda x: np.maximum(x, 1 / x), ascending=False)

    @cached_property
    def depth_in_components(self) -> dict[str, DepthInComponents]:
        """How much of its leading components depth explains, for each method."""
        rows = at_most(np.arange(len(self.rows)), _CELLS_FOR_COMPONENTS)
        block = self.counts[rows][:, self.fit.fitted]
        depth = self.depth.subset(rows)
        logs = {
            "log-normalisation": np.log1p(rescaled(block, np.median(depth.total) / depth.total)),
            "our log1p": expected_log(block, depth.ratio),
        }
        components = {
            method: principal_components(with_values(block, values), self.n_components)
            for method, values in logs.items()
        }
        if self.has_factors:
            components["the embedding"] = self.factors.coordinates[rows, : self.n_components]
        return {
            method: DepthInComponents(explained_by_depth(scores, depth.total), scores.var(0, dtype=float))
            for method, scores in components.items()
        }

    @cached_property
    def expressed(self) -> np.ndarray:
        """Positions of the fitted genes that have molecules, from the most expressed down."""
        order = np.argsort(-np.nan_to_num(self.fit.share), kind="stable")
        return order[: max(np.count_nonzero(self.fit.share > 0), 1)]

    def worst(self, n: int) -> np.ndarray:
        """Return the positions of up to `n` genes that misfit, the worst first."""
        return self.misfits.index.to_numpy()[:n]

    def typical(self, n: int) -> np.ndarray:
        """Return the positions of `n` genes that span the well-measured range of expression."""
        share = self.fit.share[self.expressed]
        highest = share[0]
        if not highest:
            return self.expressed[:1]
        lowest = max(share[min(len(share) - 1, _LOWEST_TYPICAL_RANK)], highest / _TYPICAL_RANGE)
        targets = np.geomspace(highest, lowest, n)
        nearest = np.abs(share - targets[:, None]).argmin(1)
        return self.expressed[np.unique(nearest)]

    def chosen(self, genes: read.Selection) -> np.ndarray:
        """Return the positions of the user's genes."""
        columns = read.positions(self.adata, "var", genes)
        unfitted = columns[~self.fit.fitted[columns]]
        if len(unfitted):
            raise ValueError(f"{self.names(unfitted)} were not fitted.")
        if len(columns) > MOST_PANELS:
            raise ValueError(f"{len(columns)} genes are too many to draw; choose at most {MOST_PANELS}.")
        return columns

    def names(self, columns: np.ndarray | pd.Index) -> list[str]:
        return list(read.names(self.adata, "var")[columns])

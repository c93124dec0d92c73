"""A fitted model as plain arrays: what inference makes, the store keeps, and outputs and plots read."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from scipy import stats

from ._distribution import CountDistribution
from ._options import Variant


class _Columns:
    """Arrays that share their first axis, and are indexed together."""

    def __getitem__(self, index: Any) -> Self:
        this: Any = self
        columns = {field.name: getattr(self, field.name) for field in fields(this)}
        return replace(this, **{name: values[index] for name, values in columns.items() if values is not None})


@dataclass(frozen=True)
class Genes(_Columns):
    """The posterior of each gene; NaN for features outside the fit."""

    r: np.ndarray  # genes × groups
    r_sd: np.ndarray
    theta: np.ndarray  # the odds θ in a cell whose relative capture is 1
    log_theta_sd: np.ndarray
    gate: np.ndarray
    gate_sd: np.ndarray
    covariance: np.ndarray | None = None  # genes × 3 × 3, of log mean, logit p and logit gate

    @property
    def fitted(self) -> np.ndarray:
        return ~np.isnan(self.theta)

    def spread(self, mask: np.ndarray, fill: "Genes | None" = None) -> "Genes":
        """Place these genes where `mask` is true, and `fill` (by default NaN) elsewhere."""
        columns = {name: values for name, values in vars(self).items() if values is not None}
        for name, values in columns.items():
            columns[name] = np.full((len(mask), *values.shape[1:]), np.nan)
            columns[name][mask] = values
            if fill is not None:
                columns[name][~mask] = getattr(fill, name)
        return Genes(**columns)

    def r_distribution(self, r: np.ndarray, sd: np.ndarray) -> Any:
        """Return the posterior that `r` and its deviation stand for: Gamma, or log-normal for a block guide."""
        return (
            stats.gamma((r / sd) ** 2, scale=sd**2 / r) if self.covariance is None else stats.lognorm(sd / r, scale=r)
        )

    def counts(self, relative_capture: np.ndarray, group: Any = 0) -> CountDistribution:
        """Return the distribution of the counts, cells × genes."""
        return CountDistribution(self.r.T[group], relative_capture[:, None] * self.theta, self.gate)


@dataclass(frozen=True)
class Cells(_Columns):
    """The posterior of each cell."""

    relative_capture: np.ndarray  # 1 in the average cell, and never capped
    capture_cv: np.ndarray
    group: np.ndarray  # the known group or the most probable component
    mass: np.ndarray | None = None  # what `fractions` divides by, where totals do not determine it
    membership: np.ndarray | None = None  # cells × components


@dataclass(frozen=True)
class Depths(_Columns):
    """What the sparse outputs need to know of each cell."""

    total: np.ndarray
    reference: np.ndarray
    seed: np.ndarray

    @property
    def ratio(self) -> np.ndarray:
        """The factor q that takes each cell to the reference depth."""
        return self.reference / np.maximum(self.total, 1)


@dataclass(frozen=True)
class Fit:
    """Everything that a fit determines."""

    fit_id: int  # tells apart cells of different fits in a concatenated object
    variant: Variant
    genes: Genes
    cells: Cells
    depths: Depths
    gene_seed: np.ndarray
    gene_share: np.ndarray  # each gene's share of the molecules that were fitted
    groups: list[str]
    group_weights: np.ndarray
    group_capture: np.ndarray  # the mean relative capture in each group
    r_total: np.ndarray  # by group, over all fitted genes, whichever a slice has kept
    expected_total: np.ndarray  # likewise: the total count at a relative capture of 1
    mean_capture: float
    capture_scale: str
    capture_prior: np.ndarray | None  # the Beta prior, at the scale at which the model was fitted
    prior_scale: float  # the mean capture at that scale
    depth_floor: float
    reference_depth: float
    elbo: np.ndarray
    converged: bool
    params: dict[str, Any]

    def subset(self, cells: Any = slice(None), genes: Any = slice(None)) -> "Fit":
        return replace(
            self,
            cells=self.cells[cells],
            depths=self.depths[cells],
            genes=self.genes[genes],
            gene_seed=self.gene_seed[genes],
            gene_share=self.gene_share[genes],
        )

    def layer(self, override: str | None) -> str | None:
        """Return where the counts are: where the user says, or else where they were when fitted."""
        return self.params.get("layer") if override is None else override

    @property
    def capture(self) -> np.ndarray:
        return np.minimum(self.cells.relative_capture * self.mean_capture, 1)

    @property
    def p(self) -> np.ndarray:
        return self.genes.theta / (self.genes.theta + self.mean_capture)

    @property
    def p_sd(self) -> np.ndarray:
        return self.genes.log_theta_sd * self.p * (1 - self.p)

    @property
    def pooled_r(self) -> tuple[np.ndarray, np.ndarray]:
        """Each gene's `r` averaged over the groups by their sizes, and its standard deviation."""
        return self.genes.r @ self.group_weights, np.sqrt(self.genes.r_sd**2 @ self.group_weights**2)

    @property
    def group_means(self) -> np.ndarray:
        """The fitted count in each group's average cell: genes × groups."""
        return self.genes.counts(self.group_capture, np.arange(len(self.groups))).mean.T

    @property
    def real_cells(self) -> np.ndarray:
        """Mask of the cells at or above the depth floor."""
        return self.depths.total >= self.depth_floor

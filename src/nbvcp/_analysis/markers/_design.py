"""Which sets of cells are compared, and why some cannot be."""

from itertools import product
from typing import NamedTuple

import numpy as np

from ..._models import Labels
from ..._normalise._reference import default_reference_depth, depth_floor
from ._pass import MOST_EXTRAPOLATION
from ._replicates import CovariateRange, Replicates
from ._tiny import LEAST_CELLS

_SHALLOW_PERCENTILE = 10  # of a side's totals; all deeper cells count towards its share of expressing cells


class Comparison(NamedTuple):
    """A group against the reference, among the cells of one stratum. Both are numbers of labels."""

    stratum: int
    group: int
    replicates: Replicates | None  # None if the cells are the replicates
    obstacle: str  # why it cannot be made; empty if it can


class Shape(NamedTuple):
    """The table of units. A unit holds the cells that share a stratum, a group and a sample."""

    strata: int
    groups: int
    samples: int


class Covariate(NamedTuple):
    """A value for each cell. Categories are numbered, and a missing value is NaN."""

    name: str
    categorical: bool
    values: np.ndarray


class Design(NamedTuple):
    """Each cell's labels. A stratum is a value of `within`; without that column all cells are in one."""

    groups: Labels
    strata: Labels
    samples: Labels | None
    reference: int | None  # a group, or else the rest
    totals: np.ndarray  # zero for the cells that take no part
    nested: bool  # whether there is a `within`
    covariates: tuple[Covariate, ...]

    @property
    def shape(self) -> Shape:
        n_samples = 1 if self.samples is None else len(self.samples.names)
        return Shape(len(self.strata.names), len(self.groups.names), n_samples)

    def units(self) -> np.ndarray:
        """Return the number of each cell's unit; -1 if it takes no part."""
        sample = np.zeros_like(self.groups.codes) if self.samples is None else self.samples.codes
        units = np.ravel_multi_index((self.strata.codes, self.groups.codes, sample), self.shape)
        return np.where(self.totals > 0, units, -1)

    def cells(self) -> np.ndarray:
        """Count the cells that take part, as strata × groups × samples."""
        units = self.units()
        return np.bincount(units[units >= 0], minlength=np.prod(self.shape)).reshape(self.shape)

    def sides(self, group: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the groups on each side of this group's comparisons."""
        everything = np.arange(self.shape.groups)
        on_other_side = everything != group if self.reference is None else everything == self.reference
        return everything[[group]], everything[on_other_side]

    def comparisons(self, strata: list[int], groups: list[int]) -> list[Comparison]:
        """Plan the comparison of each of these groups in each of these strata."""
        cells = self.cells()
        ranges = [self._range_in_units(covariate) for covariate in self.covariates]
        planned = []
        for stratum, group in product(strata, groups):
            sides = self.sides(group)
            cells_of_sides = np.concatenate([cells[stratum, side].sum(0) for side in sides])  # sample by sample
            if self.samples is None:
                planned.append(Comparison(stratum, group, None, _too_few_cells(*cells_of_sides)))
            else:
                covariates = [_range_in_pseudobulks(of_units, stratum, sides) for of_units in ranges]
                replicates = Replicates.of(cells_of_sides, covariates, usable=cells_of_sides > 0)
                planned.append(Comparison(stratum, group, replicates, replicates.obstacle))
        return planned

    def _range_in_units(self, covariate: Covariate) -> CovariateRange:
        units = self.units()
        taking_part = units >= 0
        lowest = np.full(self.shape, np.inf)
        highest = np.full(self.shape, -np.inf)
        with np.errstate(invalid="ignore"):  # a NaN is meant to spread
            np.minimum.at(lowest.reshape(-1), units[taking_part], covariate.values[taking_part])
            np.maximum.at(highest.reshape(-1), units[taking_part], covariate.values[taking_part])
        return CovariateRange(covariate.name, covariate.categorical, lowest, highest)

    def restricted(self, comparisons: list[Comparison]) -> Design:
        """Leave out the cells that none of these comparisons involves, so that they can change nothing.

        A sample's cells in the other strata stay, since they show its ambient RNA.
        """
        involved = np.zeros((self.shape.strata, self.shape.groups), dtype=bool)
        for comparison in comparisons:
            strata = comparison.stratum if self.samples is None else slice(None)
            involved[strata, np.concatenate(self.sides(comparison.group))] = True
        takes_part = involved[self.strata.codes, self.groups.codes]
        return self._replace(totals=np.where(takes_part, self.totals, 0))

    def equal_depth(self, stratum: int, tested: list[int]) -> float:
        """Return the usual reference depth of a stratum's cells, or less if a side is too shallow for it."""
        cells = (self.strata.codes == stratum) & (self.totals > 0)
        totals = self.totals[cells]
        above_floor = totals >= depth_floor(totals)
        sides = self._totals_of_sides(totals[above_floor], self.groups.codes[cells][above_floor], tested)
        reachable = [MOST_EXTRAPOLATION * np.percentile(side, _SHALLOW_PERCENTILE) for side in sides if len(side)]
        return float(np.floor(min([default_reference_depth(totals), *reachable])))

    def _totals_of_sides(self, totals: np.ndarray, groups: np.ndarray, tested: list[int]) -> list[np.ndarray]:
        """Return the totals of each tested group, and those of the reference or else of the untested groups."""
        ends = np.bincount(groups, minlength=self.shape.groups).cumsum()
        of_groups = np.split(totals[np.argsort(groups)], ends)
        of_reference = totals[~np.isin(groups, tested)] if self.reference is None else of_groups[self.reference]
        return [*(of_groups[group] for group in tested), of_reference]


def _too_few_cells(n_group: int, n_reference: int) -> str:
    if min(n_group, n_reference) < LEAST_CELLS:
        return f"{n_group} against {n_reference} cells, but each side needs {LEAST_CELLS}"
    return ""


def _range_in_pseudobulks(
    of_units: CovariateRange, stratum: int, sides: tuple[np.ndarray, np.ndarray]
) -> CovariateRange:
    """Merge the ranges of the groups on each side, for each sample."""
    return of_units._replace(
        lowest=np.concatenate([of_units.lowest[stratum, side].min(0) for side in sides]),
        highest=np.concatenate([of_units.highest[stratum, side].max(0) for side in sides]),
    )

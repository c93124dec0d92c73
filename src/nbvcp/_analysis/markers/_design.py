"""Which sets of cells are compared, and why some cannot be."""

from typing import NamedTuple

import numpy as np

from ..._models import Labels
from ..._normalise._reference import default_reference_depth, depth_floor
from ._sums import MOST_EXTRAPOLATION

_LEAST_CELLS = 4  # fewer say too little of their own variance
_LEAST_SAMPLES = 2


class Comparison(NamedTuple):
    """A group against the reference, among the cells of one stratum. Both are numbers of labels."""

    stratum: int
    group: int


class Replicates(NamedTuple):
    """The numbers of the samples that a comparison uses."""

    paired: np.ndarray
    group_only: np.ndarray
    reference_only: np.ndarray

    @classmethod
    def of(cls, in_group: np.ndarray, in_reference: np.ndarray) -> "Replicates":
        """Sort the samples, given which of them have molecules on each side."""
        paired = in_group & in_reference
        if paired.sum() < _LEAST_SAMPLES:  # one pair shows no variance, and ignoring a pairing is safe
            paired = np.zeros_like(paired)
        group, reference = in_group & ~paired, in_reference & ~paired
        # Beside pairs, the other samples add something only if they show both a difference and a variance.
        if paired.any() and not (group.any() and reference.any() and group.sum() + reference.sum() > 2):
            group = reference = np.zeros_like(paired)
        return cls(*map(np.flatnonzero, (paired, group, reference)))

    @property
    def sizes(self) -> tuple[int, int]:
        return len(self.paired) + len(self.group_only), len(self.paired) + len(self.reference_only)


class Design(NamedTuple):
    """Each cell's labels. A stratum is a value of `within`; without that column all cells are in one."""

    groups: Labels
    strata: Labels
    samples: Labels | None
    reference: int | None  # a group, or else the rest
    totals: np.ndarray  # zero for the cells that take no part

    @property
    def n_samples(self) -> int:
        return 1 if self.samples is None else len(self.samples.names)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.strata.names), len(self.groups.names), self.n_samples

    def units(self) -> np.ndarray:
        """Return the number of each cell's combination of stratum, group and sample; -1 if it takes no part."""
        sample = np.zeros_like(self.groups.codes) if self.samples is None else self.samples.codes
        units = np.ravel_multi_index((self.strata.codes, self.groups.codes, sample), self.shape)
        return np.where(self.totals > 0, units, -1)

    def obstacles(self, comparisons: list[Comparison]) -> list[str]:
        """Say for each comparison why it cannot be made; empty if it can."""
        units = self.units()
        cells = np.bincount(units[units >= 0], minlength=np.prod(self.shape)).reshape(self.shape)
        in_stratum, reasons = cells.sum(1), []
        for stratum, group in comparisons:
            inside = cells[stratum, group]
            outside = in_stratum[stratum] - inside if self.reference is None else cells[stratum, self.reference]
            if self.samples is None:
                sizes, least, what = (inside.sum(), outside.sum()), _LEAST_CELLS, "cells"
            else:
                sizes, least, what = Replicates.of(inside > 0, outside > 0).sizes, _LEAST_SAMPLES, "samples"
            reasons.append(
                f"{sizes[0]} against {sizes[1]} {what}, but each side needs {least}" * int(min(sizes) < least)
            )
        return reasons

    def unused_samples(self, comparison: Comparison) -> int:
        """Count the unpaired samples that a comparison must leave out."""
        if self.samples is None:
            return 0
        cells, groups = (self.strata.codes == comparison.stratum) & (self.totals > 0), self.groups.codes
        inside = groups == comparison.group
        sides = inside, ~inside if self.reference is None else groups == self.reference
        present = [np.bincount(self.samples.codes[cells & side], minlength=self.n_samples) > 0 for side in sides]
        return int(np.sum(present)) - sum(Replicates.of(*present).sizes)

    def restricted(self, comparisons: list[Comparison]) -> "Design":
        """Leave out the cells that none of these comparisons involves, so that they can change nothing."""
        involved = np.zeros(self.shape[:2], dtype=bool)
        for stratum, group in comparisons:
            involved[stratum, slice(None) if self.reference is None else [group, self.reference]] = True
        return self._replace(totals=self.totals * involved[self.strata.codes, self.groups.codes])

    def equal_depth(self, stratum: int, tested: list[int]) -> float:
        """Return the usual reference depth of a stratum's cells, or less if a side is too shallow for it."""
        cells = (self.strata.codes == stratum) & (self.totals > 0)
        totals, groups = self.totals[cells], self.groups.codes[cells]
        real = totals >= depth_floor(totals)
        of_groups = np.split(
            totals[real][np.argsort(groups[real])], np.bincount(groups[real], None, self.shape[1]).cumsum()
        )
        sides = [of_groups[group] for group in {*tested, self.reference} if group is not None]
        if self.reference is None:
            sides.append(totals[real & ~np.isin(groups, tested)])
        reachable = [MOST_EXTRAPOLATION * np.percentile(side, 10) for side in sides if len(side)]
        return float(np.floor(min([default_reference_depth(totals), *reachable])))

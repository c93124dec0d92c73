"""Running the comparisons of a design on the sums from one pass."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numba
import numpy as np
from scipy import sparse

from ..._base._fields import spread
from ..._base._memory import require_memory
from ..._counts import Counts, in_threads
from ._absent import absent_genes
from ._ambient import Ambient, ambient_in_change, ambient_shares
from ._by_cell import Baseline, contrast_cells
from ._by_sample import contrast_samples, size_offsets
from ._contrast import Contrast
from ._correction import adjusted, p_values, power_weights
from ._design import Comparison, Design
from ._outliers import leading_strays, tamed
from ._replicates import Replicates
from ._sums import Sums, UnitSums, unit_sums
from ._tiny import tiny_sums

_BYTES_PER_SUM = 600  # for each sample and gene: four sums on two sides, their ambient pools, and the working copies


class Absence(NamedTuple):
    """Cells that lack many well-expressed genes altogether."""

    in_group: bool
    sample: int | None  # None for the whole side
    n_genes: int


class Outcome(NamedTuple):
    """One comparison's results. Arrays are of the reported genes; pairs are the group's and the reference's."""

    contrast: Contrast
    pvals: np.ndarray
    pvals_adj: np.ndarray
    means: tuple[np.ndarray, ...]
    detected: tuple[np.ndarray, ...]
    equal_depth: float
    offset: float  # the natural log of the change in share that counted as none
    n_replicates: tuple[int, ...]
    absences: list[Absence]
    ambient: Ambient | None = None
    replicates: Replicates | None = None  # those that were planned, less any tiny samples


class Genes(NamedTuple):
    """Masks."""

    reported: np.ndarray
    counted: np.ndarray  # in the cells' totals; what is shared across genes is learnt from these
    show_composition: bool  # whether those are enough to tell what most genes do


class MarkerTest:
    """The comparisons of a design, which must be ordered by stratum and free of obstacles. It reads the counts once."""

    def __init__(self, counts: Counts, design: Design, comparisons: list[Comparison], genes: Genes) -> None:
        require_memory(
            _BYTES_PER_SUM * design.n_samples * counts.shape[1] * min(len(comparisons), numba.get_num_threads()),
            f"A test of {design.n_samples:,} samples",
            "Drop rare genes, or call `numba.set_num_threads(1)` so that one comparison runs at a time.",
        )
        self.design = design = design.restricted(comparisons)
        self.genes = genes
        self._by_stratum = {number: list(those) for number, those in groupby(comparisons, attrgetter("stratum"))}
        self._depths = np.zeros(design.shape[0])
        for number, those in self._by_stratum.items():
            self._depths[number] = design.equal_depth(number, [comparison.group for comparison in those])
        n_units = int(np.prod(design.shape))
        self.sums = unit_sums(counts, design.units(), n_units, design.totals, self._depths[design.strata.codes])

    def outcomes(self) -> Iterator[Outcome]:
        """Make the comparisons, in their order."""
        for number, comparisons in self._by_stratum.items():
            stratum = _Stratum(self.design, self.sums, number, self._depths[number], self.genes)
            yield from in_threads(stratum.compare, comparisons)


class _Stratum:
    """What the comparisons within one stratum share. Sums have a first axis of samples."""

    def __init__(self, design: Design, sums: UnitSums, number: int, equal_depth: float, genes: Genes) -> None:
        self._design = design
        self._sums = sums
        self._equal_depth = equal_depth
        self._genes = genes
        units = np.arange(np.prod(design.shape)).reshape(design.shape)
        self._units = units[number]  # groups × samples
        self._units_elsewhere = np.delete(units, number, axis=0)
        self._others = self._added(self._units if design.reference is None else self._units[[design.reference]])
        strays = sums.strays[(sums.strays[:, 0] >= self._units[0, 0]) & (sums.strays[:, 0] <= self._units[-1, -1])]
        self._strays = strays[np.lexsort((-strays[:, 3], -strays[:, 2], strays[:, 1], strays[:, 0]))]
        self._leading_strays = leading_strays(strays)

    def compare(self, comparison: Comparison) -> Outcome:
        if comparison.replicates is None:
            return self._by_cell(comparison.group)
        return self._by_sample(comparison.group, comparison.replicates)

    def _by_cell(self, group: int) -> Outcome:
        if self._design.reference is None:
            other_strays = self._leading_strays[self._leading_strays[:, 0] != self._units[group, 0]]
        else:
            other_strays = self._strays_of(self._design.reference)
        sides = self._sides(group)
        first = tamed(sides.map(itemgetter(0)), self._strays_of(group))
        second = tamed(sides.map(itemgetter(1)), other_strays)
        seen = self._genes.reported & (first.u + second.u > 0)
        baseline = Baseline.of(first, second, self._genes.counted, composition=self._genes.show_composition)
        contrast = contrast_cells(first.of_genes(seen), second.of_genes(seen), baseline)
        n_cells = int(first.cells[0]), int(second.cells[0])
        return self._outcome(contrast, 1.0 * seen, (first, second), baseline.offset, n_cells)

    def _by_sample(self, group: int, planned: Replicates) -> Outcome:
        sides = self._sides(group)
        tiny = tiny_sums(sides.map(itemgetter(planned.rows)), planned.layout.in_group, self._genes.counted)
        replicates = planned.without(planned.rows[tiny])
        sums = sides.map(itemgetter(replicates.rows))
        in_group = replicates.layout.in_group
        offsets = size_offsets(sums, self._genes.counted) if self._genes.show_composition else np.zeros(len(in_group))
        # Genes that are not reported still inform the dispersions of the others.
        seen = (self._genes.reported | self._genes.counted) & sums.u.any(0)
        contrast = contrast_samples(sums.of_genes(seen), sums.x[:, 0] * np.exp(offsets), replicates.layout)
        pooled = tuple(sums.map(partial(np.sum, axis=0, where=side[:, None])) for side in (in_group, ~in_group))
        offset = offsets[in_group].mean() - offsets[~in_group].mean()
        weights = power_weights(*pooled) * seen
        outcome = self._outcome(contrast, weights, pooled, offset, replicates.sizes)
        absences = outcome.absences + self._absences_in_samples(sums, replicates)
        ambient = self._ambient(group, replicates, sums, outcome.contrast.change)
        return outcome._replace(absences=absences, ambient=ambient, replicates=replicates)

    def _absences_in_samples(self, sums: Sums, replicates: Replicates) -> list[Absence]:
        """Compare each sample with the others of its own side, since the condition may turn genes off."""
        found = []
        for in_group in (True, False):
            on_side = replicates.layout.in_group == in_group
            samples = replicates.rows[on_side] % self._design.n_samples
            absent = absent_genes(sums.map(itemgetter(on_side)), self._genes.counted)
            found += [Absence(in_group, int(samples[i]), int(absent[i])) for i in np.flatnonzero(absent)]
        return found

    def _ambient(self, group: int, replicates: Replicates, sums: Sums, change: np.ndarray) -> Ambient | None:
        if not self._design.nested:
            return None
        n_samples = self._design.n_samples
        shares = []
        for is_group, groups in zip((True, False), self._design.sides(group), strict=True):
            on_side = replicates.layout.in_group == is_group
            elsewhere = self._units_elsewhere[:, groups].reshape(-1, n_samples)
            others = self._added(elsewhere[:, replicates.rows[on_side] % n_samples])
            of_side = ambient_shares(sums.map(itemgetter(on_side)), others, self._genes.counted)
            shares.append(of_side[self._genes.reported])
        return ambient_in_change(change, *shares)

    def _sides(self, group: int) -> Sums:
        """Return each sample's sum in the group, and then each sample's in the reference."""
        inside = self._added(self._units[[group]])
        outside = self._others.map(np.subtract, inside) if self._design.reference is None else self._others
        return inside.map(lambda *both: np.concatenate(both), outside)

    def _added(self, units: np.ndarray) -> Sums:
        """Add up the units in each column."""
        n_added, n_sums = units.shape
        indptr = n_added * np.arange(n_sums + 1)
        shape = n_sums, len(self._sums.of_cells)
        return self._sums.added(sparse.csr_array((np.ones(units.size), units.T.ravel(), indptr), shape=shape))

    def _strays_of(self, group: int) -> np.ndarray:
        return self._strays[slice(*np.searchsorted(self._strays[:, 0], self._units[group, 0] + np.arange(2)))]

    def _outcome(
        self, contrast: Contrast, weights: np.ndarray, sides: tuple[Sums, ...], offset: float, sizes: tuple[int, int]
    ) -> Outcome:
        """`contrast` is of the genes whose weight in the correction is above 0."""
        reported = self._genes.reported
        unknown = Contrast(0, -np.inf, np.inf, 0)  # type: ignore[arg-type]
        full = Contrast(
            *(spread(values, weights > 0, fill)[reported] for values, fill in zip(contrast, unknown, strict=True))
        )
        pvals = p_values(full.score)
        means = tuple(side.u[reported] * self._equal_depth / side.x for side in sides)
        detected = tuple(
            np.clip(side.detected[reported] / (side.deep_cells[0] or np.nan), 0, 1) * (side.u[reported] > 0)
            for side in sides
        )
        absent = absent_genes(sides[0].map(lambda *both: np.stack(both), sides[1]), self._genes.counted)
        absences = [Absence(k == 0, None, int(n_genes)) for k, n_genes in enumerate(absent) if n_genes]
        pvals_adj = adjusted(pvals, weights[reported])
        return Outcome(full, pvals, pvals_adj, means, detected, self._equal_depth, offset, sizes, absences)

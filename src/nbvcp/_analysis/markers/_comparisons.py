"""Running the comparisons of a design on the sums from one pass."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

import numba
import numpy as np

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
from ._outcome import Absence, Expression, Genes, Outcome
from ._outliers import Suspects, winsorised
from ._pass import UnitSums, unit_sums
from ._replicates import Replicates
from ._sums import Sums
from ._tiny import tiny_pseudobulks

_BYTES_PER_SUM = 600  # for each sample and gene: four sums on two sides, their ambient pools, and the working copies


class MarkerTest:
    """The comparisons of a design, which must be ordered by stratum and free of obstacles. It reads the counts once."""

    def __init__(self, counts: Counts, design: Design, comparisons: list[Comparison], genes: Genes) -> None:
        n_at_once = min(len(comparisons), numba.get_num_threads())
        require_memory(
            _BYTES_PER_SUM * design.shape.samples * counts.shape[1] * n_at_once,
            f"A test of {design.shape.samples:,} samples",
            "Drop rare genes, or call `numba.set_num_threads(1)` so that one comparison runs at a time.",
        )
        design = design.restricted(comparisons)
        self.design = design
        self.genes = genes
        self._by_stratum = {stratum: list(those) for stratum, those in groupby(comparisons, attrgetter("stratum"))}
        self._equal_depths = np.zeros(design.shape.strata)
        for stratum, those in self._by_stratum.items():
            self._equal_depths[stratum] = design.equal_depth(stratum, [comparison.group for comparison in those])
        n_units = int(np.prod(design.shape))
        self.sums = unit_sums(counts, design.units(), n_units, design.totals, self._equal_depths[design.strata.codes])

    def outcomes(self) -> Iterator[Outcome]:
        """Make the comparisons, in their order."""
        for number, comparisons in self._by_stratum.items():
            stratum = _Stratum(self.design, self.sums, number, self._equal_depths[number], self.genes)
            yield from in_threads(stratum.compare, comparisons)


class _Stratum:
    """What the comparisons within one stratum share. Sums have a row for each sample."""

    def __init__(self, design: Design, sums: UnitSums, number: int, equal_depth: float, genes: Genes) -> None:
        self._design = design
        self._sums = sums
        self._equal_depth = equal_depth
        self._genes = genes
        units = np.arange(np.prod(design.shape)).reshape(design.shape)
        self._units = units[number]  # groups × samples
        self._units_elsewhere = np.delete(units, number, axis=0)
        # A group's rest is all groups less itself, so that many groups cost no more each than two.
        self._reference_or_all = sums.added(
            self._units if design.reference is None else self._units[[design.reference]]
        )
        suspects = sums.suspects.of_rows(np.isin(sums.suspects.unit, self._units))
        self._suspects = suspects.by_unit()
        self._leading_suspects = suspects.leading()

    def compare(self, comparison: Comparison) -> Outcome:
        if comparison.replicates is None:
            return self._by_cell(comparison.group)
        return self._by_sample(comparison.group, comparison.replicates)

    def _sides(self, group: int) -> Sums:
        """Return each sample's pseudobulk in the group, and then each sample's in the reference."""
        inside = self._sums.added(self._units[[group]])
        if self._design.reference is None:
            return inside.above(self._reference_or_all.minus(inside))
        return inside.above(self._reference_or_all)

    def _by_cell(self, group: int) -> Outcome:
        sides = self._sides(group)  # two rows, since all cells are of one sample
        inside = winsorised(sides.of_rows(0), self._suspects_in(group))
        outside = winsorised(sides.of_rows(1), self._suspects_against(group))
        seen = self._genes.reported & (inside.u + outside.u > 0)
        baseline = Baseline.of(inside, outside, self._genes.counted, composition=self._genes.show_composition)
        contrast = contrast_cells(inside.of_genes(seen), outside.of_genes(seen), baseline)
        n_cells = int(inside.cells[0]), int(outside.cells[0])
        return self._outcome(contrast, seen.astype(float), inside, outside, baseline.offset, n_cells)

    def _suspects_in(self, group: int) -> Suspects:
        unit = self._units[group, 0]
        start, stop = np.searchsorted(self._suspects.unit, [unit, unit + 1])
        return self._suspects.of_rows(slice(start, stop))

    def _suspects_against(self, group: int) -> Suspects:
        if self._design.reference is not None:
            return self._suspects_in(self._design.reference)
        return self._leading_suspects.of_rows(self._leading_suspects.unit != self._units[group, 0])

    def _by_sample(self, group: int, planned: Replicates) -> Outcome:
        sides = self._sides(group)
        tiny = tiny_pseudobulks(sides.of_rows(planned.rows), planned.layout.in_group, self._genes.counted)
        replicates = planned.without(planned.rows[tiny])
        sums = sides.of_rows(replicates.rows)
        in_group = replicates.layout.in_group

        offsets = size_offsets(sums, self._genes.counted) if self._genes.show_composition else np.zeros(len(in_group))
        size = sums.x[:, 0] * np.exp(offsets)
        # Genes that are not reported still inform the dispersions of the others.
        seen = (self._genes.reported | self._genes.counted) & sums.u.any(0)
        contrast = contrast_samples(sums.of_genes(seen), size, replicates.layout)

        inside = sums.pooled(in_group)
        outside = sums.pooled(~in_group)
        weights = np.where(seen, power_weights(inside, outside), 0)
        offset = offsets[in_group].mean() - offsets[~in_group].mean()
        outcome = self._outcome(contrast, weights, inside, outside, offset, replicates.sizes)
        return outcome._replace(
            absences=outcome.absences + self._absences_in_samples(sums, replicates),
            ambient=self._ambient(group, replicates, sums, outcome.contrast.change),
            replicates=replicates,
        )

    def _absences_in_samples(self, sums: Sums, replicates: Replicates) -> list[Absence]:
        """Compare each sample with the others of its own side, since the condition may turn genes off."""
        found = []
        for in_group in (True, False):
            on_side = replicates.layout.in_group == in_group
            n_absent = absent_genes(sums.of_rows(on_side), self._genes.counted)
            for sample, n_genes in zip(replicates.samples[on_side], n_absent, strict=True):
                if n_genes:
                    found.append(Absence(in_group, int(sample), int(n_genes)))
        return found

    def _ambient(self, group: int, replicates: Replicates, sums: Sums, change: np.ndarray) -> Ambient | None:
        """Take each pseudobulk's soup from the cells of its sample and side in the other strata."""
        if not self._design.nested:
            return None
        shares = []
        for in_group, groups in zip((True, False), self._design.sides(group), strict=True):
            on_side = replicates.layout.in_group == in_group
            elsewhere = self._units_elsewhere[:, groups].reshape(-1, self._design.shape.samples)
            others = self._sums.added(elsewhere[:, replicates.samples[on_side]])
            of_side = ambient_shares(sums.of_rows(on_side), others, self._genes.counted)
            shares.append(of_side[self._genes.reported])
        return ambient_in_change(change, *shares)

    def _outcome(
        self,
        contrast: Contrast,
        weights: np.ndarray,
        inside: Sums,
        outside: Sums,
        offset: float,
        n_replicates: tuple[int, int],
    ) -> Outcome:
        """`contrast` is of the genes whose weight in the correction is above 0."""
        contrast = self._of_reported(contrast, tested=weights > 0)
        pvals = p_values(contrast.score)
        return Outcome(
            contrast=contrast,
            pvals=pvals,
            pvals_adj=adjusted(pvals, weights[self._genes.reported]),
            group=self._expression(inside),
            reference=self._expression(outside),
            equal_depth=self._equal_depth,
            offset=offset,
            n_replicates=n_replicates,
            absences=self._absences_on_sides(inside, outside),
        )

    def _of_reported(self, contrast: Contrast, tested: np.ndarray) -> Contrast:
        """Give a gene that was not tested no change, and an interval without ends."""
        reported = self._genes.reported
        return Contrast(
            change=spread(contrast.change, tested, 0)[reported],
            lower=spread(contrast.lower, tested, -np.inf)[reported],
            upper=spread(contrast.upper, tested, np.inf)[reported],
            score=spread(contrast.score, tested, 0)[reported],
        )

    def _expression(self, side: Sums) -> Expression:
        molecules = side.u[self._genes.reported]
        n_deep = side.deep_cells[0] or np.nan
        detected = np.clip(side.detected[self._genes.reported] / n_deep, 0, 1)
        detected *= molecules > 0  # in the rest, which is a difference of sums, rounding leaves traces
        return Expression(mean=molecules * self._equal_depth / side.x, detected=detected)

    def _absences_on_sides(self, inside: Sums, outside: Sums) -> list[Absence]:
        n_absent = absent_genes(inside.above(outside), self._genes.counted)
        sides = zip((True, False), n_absent, strict=True)
        return [Absence(in_group, None, int(n_genes)) for in_group, n_genes in sides if n_genes]

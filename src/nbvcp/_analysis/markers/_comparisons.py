"""Running the comparisons of a design on the sums from one pass."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numba
import numpy as np
from scipy import sparse

from ..._base._fields import spread
from ..._base._memory import require_memory
from ..._counts import Counts, in_threads
from ._by_cell import Baseline, contrast_cells
from ._by_sample import contrast_samples, size_offsets
from ._contrast import Contrast
from ._design import Comparison, Design, Replicates
from ._outliers import leading_strays, tamed
from ._sums import Sums, UnitSums, unit_sums

_BYTES_PER_SUM = 400  # for each sample and gene: four sums on two sides, and their working copies


class Outcome(NamedTuple):
    """One comparison's results. Pairs of values are the group's and the reference's."""

    contrast: Contrast  # this and the next three are for the reported genes
    seen: np.ndarray  # whether any side has a molecule
    means: tuple[np.ndarray, ...]
    detected: tuple[np.ndarray, ...]
    equal_depth: float
    offset: float  # the natural log of the change in share that counted as none
    replicates: tuple[int, ...]
    n_pairs: int


class Genes(NamedTuple):
    """Masks."""

    reported: np.ndarray
    counted: np.ndarray  # in the cells' totals; what is shared across genes is learnt from these
    show_composition: bool  # whether those are enough to tell what most genes do


def compare_groups(counts: Counts, design: Design, comparisons: list[Comparison], genes: Genes) -> Iterator[Outcome]:
    """Make the comparisons, which must be ordered by stratum and free of obstacles."""
    require_memory(
        _BYTES_PER_SUM * design.n_samples * counts.shape[1] * min(len(comparisons), numba.get_num_threads()),
        f"A test of {design.n_samples:,} samples",
        "Drop rare genes, or call `numba.set_num_threads(1)` so that one comparison runs at a time.",
    )
    design = design.restricted(comparisons)
    tested = {stratum: [one.group for one in those] for stratum, those in groupby(comparisons, lambda one: one.stratum)}
    depths = np.zeros(design.shape[0])
    depths[list(tested)] = [design.equal_depth(*entry) for entry in tested.items()]
    sums = unit_sums(counts, design.units(), int(np.prod(design.shape)), design.totals, depths[design.strata.codes])
    for number, groups in tested.items():
        stratum = _Stratum(design, sums, number, depths[number], genes)
        yield from in_threads(stratum.by_cell if design.samples is None else stratum.by_sample, groups)


class _Stratum:
    """What the comparisons within one stratum share. Sums have a first axis of samples."""

    def __init__(self, design: Design, sums: UnitSums, number: int, equal_depth: float, genes: Genes) -> None:
        self._sums, self._equal_depth, self._genes, self._reference = sums, equal_depth, genes, design.reference
        self._units = np.arange(np.prod(design.shape)).reshape(design.shape)[number]  # groups × samples
        self._others = self._added(slice(None) if design.reference is None else [design.reference])
        strays = sums.strays[(sums.strays[:, 0] >= self._units[0, 0]) & (sums.strays[:, 0] <= self._units[-1, -1])]
        self._strays = strays[np.lexsort((-strays[:, 3], -strays[:, 2], strays[:, 1], strays[:, 0]))]
        self._leading_strays = leading_strays(strays)

    def by_cell(self, group: int) -> Outcome:
        if self._reference is None:
            other_strays = self._leading_strays[self._leading_strays[:, 0] != self._units[group, 0]]
        else:
            other_strays = self._strays_of(self._reference)
        first, second = (
            tamed(side.map(lambda values: values[0]), strays)
            for side, strays in zip(self._sides(group), (self._strays_of(group), other_strays), strict=True)
        )
        seen = self._genes.reported & (first.u + second.u > 0)
        baseline = Baseline.of(first, second, self._genes.counted, composition=self._genes.show_composition)
        contrast, offset = contrast_cells(first.of_genes(seen), second.of_genes(seen), baseline), baseline.offset
        return self._outcome(contrast, seen, (first, second), offset, (first.cells[0], second.cells[0]))

    def by_sample(self, group: int) -> Outcome:
        first, second = self._sides(group)
        replicates = Replicates.of(first.cells[:, 0] > 0, second.cells[:, 0] > 0)
        paired, n_samples = replicates.paired, len(first.cells)
        rows = np.r_[
            np.c_[paired, paired + n_samples].ravel(), replicates.group_only, replicates.reference_only + n_samples
        ]
        sums, in_group = first.map(lambda *both: np.concatenate(both)[rows], second), rows < n_samples
        offsets = size_offsets(sums, self._genes.counted) if self._genes.show_composition else np.zeros(len(rows))
        # Genes that are not reported still inform the dispersions of the others.
        seen = (self._genes.reported | self._genes.counted) & sums.u.any(0)
        contrast = contrast_samples(sums.of_genes(seen), sums.x[:, 0] * np.exp(offsets), in_group, len(paired))
        pooled = tuple(sums.map(partial(np.sum, axis=0, where=side[:, None])) for side in (in_group, ~in_group))
        offset = offsets[in_group].mean() - offsets[~in_group].mean()
        return self._outcome(contrast, seen, pooled, offset, replicates.sizes, len(paired))

    def _sides(self, group: int) -> tuple[Sums, Sums]:
        inside = self._added([group])
        return inside, self._others.map(np.subtract, inside) if self._reference is None else self._others

    def _added(self, groups: slice | list[int]) -> Sums:
        """Add up these groups within each sample."""
        units = self._units[groups].T
        indptr = np.arange(0, units.size + 1, units.shape[1])
        shape = len(units), len(self._sums.of_cells)
        return self._sums.added(sparse.csr_array((np.ones(units.size), units.ravel(), indptr), shape=shape))

    def _strays_of(self, group: int) -> np.ndarray:
        return self._strays[slice(*np.searchsorted(self._strays[:, 0], self._units[group, 0] + np.arange(2)))]

    def _outcome(
        self,
        contrast: Contrast,
        seen: np.ndarray,
        sides: tuple[Sums, ...],
        offset: float,
        sizes: tuple[int, int],
        n_pairs: int = 0,
    ) -> Outcome:
        reported, unknown = self._genes.reported, Contrast(0, -np.inf, np.inf, 0)  # type: ignore[arg-type]
        full = Contrast(*(spread(values, seen, fill)[reported] for values, fill in zip(contrast, unknown, strict=True)))
        means = tuple(side.u[reported] * self._equal_depth / side.x for side in sides)
        detected = tuple(
            np.clip(side.detected[reported] / (side.deep_cells[0] or np.nan), 0, 1) * (side.u[reported] > 0)
            for side in sides
        )
        return Outcome(
            full, seen[reported], means, detected, self._equal_depth, offset, tuple(map(int, sizes)), n_pairs
        )

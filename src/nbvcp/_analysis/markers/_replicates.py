"""Which samples' pseudobulks a comparison uses, how they pair up, and whether the covariates leave anything to test."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ._layout import Layout

_LEAST_SAMPLES = 2  # on a side; one shows no variance


class CovariateRange(NamedTuple):
    """A covariate's range among the cells of each unit or pseudobulk. It is NaN if a cell has no value."""

    name: str
    categorical: bool
    lowest: np.ndarray
    highest: np.ndarray

    def columns(self, rows: np.ndarray) -> np.ndarray:
        """Return its part of the design matrix for these pseudobulks."""
        values = self.lowest[rows, None]
        if self.categorical:
            return (values == np.unique(values)).astype(float)
        return (values - values.min()) / (np.ptp(values) or 1)


class Replicates(NamedTuple):
    """A comparison's pseudobulks. They are numbered by sample, first the group's and then the reference's."""

    cells: np.ndarray  # in each pseudobulk, used or not
    covariates: Sequence[CovariateRange]
    rows: np.ndarray  # the pseudobulks that are used, in the layout's order
    layout: Layout
    obstacle: str  # why there can be no test; empty if there can

    @classmethod
    def of(cls, cells: np.ndarray, covariates: Sequence[CovariateRange], usable: np.ndarray) -> Replicates:
        """Arrange the `usable` pseudobulks."""
        rows, layout = _paired_up(usable.reshape(2, -1))
        obstacle = _too_few(layout) or _unusable_values(covariates, rows)
        if not obstacle:
            layout = _with_covariates(layout, covariates, rows)
            rows, layout = _without_useless_unpaired(rows, layout)
            obstacle = _nothing_left_to_test(layout, covariates, rows)
        return cls(cells, covariates, rows, layout, obstacle)

    def without(self, rows: np.ndarray) -> Replicates:
        """Leave these pseudobulks out, unless there can be no test without them."""
        if not len(rows):
            return self
        usable = np.zeros(len(self.cells), dtype=bool)
        usable[np.setdiff1d(self.rows, rows)] = True
        fewer = self.of(self.cells, self.covariates, usable)
        return self if fewer.obstacle else fewer

    @property
    def samples(self) -> np.ndarray:
        """The sample of each pseudobulk that is used."""
        n_samples = len(self.cells) // 2
        return self.rows % n_samples

    @property
    def sizes(self) -> tuple[int, int]:
        """The numbers of pseudobulks in the group and in the reference."""
        return int(self.layout.in_group.sum()), int((~self.layout.in_group).sum())

    @property
    def unused(self) -> np.ndarray:
        """The pseudobulks that have cells, but take no part."""
        return np.setdiff1d(np.flatnonzero(self.cells), self.rows)


def _paired_up(usable: np.ndarray) -> tuple[np.ndarray, Layout]:
    """Order the pseudobulks as a layout does. `usable` is sides × samples."""
    n_samples = usable.shape[1]
    paired = usable[0] & usable[1]
    if paired.sum() < _LEAST_SAMPLES:  # one pair shows no variance, and ignoring a pairing is safe
        paired[:] = False
    pairs = np.flatnonzero(paired)[:, None] + [0, n_samples]
    rows = np.append(pairs, np.flatnonzero(usable & ~paired))
    layout = Layout(in_group=rows < n_samples, n_pairs=len(pairs), covariates=np.empty((len(rows), 0)))
    return _without_useless_unpaired(rows, layout)


def _without_useless_unpaired(rows: np.ndarray, layout: Layout) -> tuple[np.ndarray, Layout]:
    """Beside pairs, the unpaired pseudobulks add something only if they show both a difference and a variance."""
    parts = layout.parts()
    if len(parts) < 2:
        return rows, layout
    (of_pairs, pairs), (_, unpaired) = parts
    on_both_sides = 0 < unpaired.in_group.sum() < len(unpaired.in_group)
    if on_both_sides and unpaired.residual_freedom() > 0:
        return rows, layout
    return rows[of_pairs], pairs


def _with_covariates(layout: Layout, covariates: Sequence[CovariateRange], rows: np.ndarray) -> Layout:
    columns = [covariate.columns(rows) for covariate in covariates]
    return layout._replace(covariates=np.hstack([np.empty((len(rows), 0)), *columns]))


def _too_few(layout: Layout) -> str:
    n_group = layout.in_group.sum()
    n_reference = len(layout.in_group) - n_group
    if min(n_group, n_reference) < _LEAST_SAMPLES:
        return f"{n_group} against {n_reference} samples, but each side needs {_LEAST_SAMPLES}"
    return ""


def _unusable_values(covariates: Sequence[CovariateRange], rows: np.ndarray) -> str:
    for name, _, lowest, highest in covariates:
        n_missing = np.isnan(lowest[rows]).sum()
        if n_missing:
            return f"missing values of the covariate {name!r}, in {n_missing} of its {len(rows)} samples"
        n_varying = (lowest[rows] < highest[rows]).sum()
        if n_varying:
            return (
                f"several values of the covariate {name!r} within {n_varying} of its {len(rows)} samples, but it "
                "must be constant among a sample's cells on each side"
            )
    return ""


def _nothing_left_to_test(layout: Layout, covariates: Sequence[CovariateRange], rows: np.ndarray) -> str:
    """Name the covariate that is to blame by itself, or else the first few that are together."""
    alone = [[covariate] for covariate in covariates]
    together = [list(covariates[:n]) for n in range(2, len(covariates) + 1)]
    for candidates in alone + together:
        trial = _with_covariates(layout, candidates, rows)
        names = " and ".join(repr(covariate.name) for covariate in candidates)
        named = f"the covariate {names}" if len(candidates) == 1 else f"the covariates {names} together"
        if min(part.residual_freedom() for _, part in trial.parts()) < 1:
            hint = _many_categories(candidates, rows)
            return f"too few degrees of freedom for {named}, with {len(rows)} samples{hint}"
        if not trial.side_information():
            return f"groups that are confounded with {named}"
    return ""


def _many_categories(covariates: Sequence[CovariateRange], rows: np.ndarray) -> str:
    for covariate in covariates:
        n_categories = covariate.columns(rows).shape[1]
        if n_categories > 2:
            return f" ({covariate.name!r} has {n_categories} categories; if it is a quantity, give it a numeric type)"
    return ""

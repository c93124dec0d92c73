"""A test of each gene's share of the molecules between two sets of cells, which their depths do not affect.

Counts and totals are divided by their group's mean total, and cells are weighted by that relative depth alone.
So thinning a group changes how precise its estimate is, but not what is estimated.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import bdtrc

from .._counts import Counts, Summary, with_values

# Cells within a band of relative depth share a weight. Any weights are valid, and these are nearly the best.
# The lowest band also takes whatever lies below it.
_BAND_STARTS = np.array([0.25, 0.5, 0.8, 1.25, 2.0])
_BANDS = len(_BAND_STARTS)


class Contrast(NamedTuple):
    """For each gene."""

    log_fold_change: np.ndarray  # natural log
    error: np.ndarray
    score: np.ndarray  # z, from counts with outliers capped


class _Sums(NamedTuple):
    """Sums over cells, by band, of the scaled count y and the relative depth x."""

    y: np.ndarray  # bands × genes
    yy: np.ndarray
    xy: np.ndarray
    x: np.ndarray  # bands × 1
    xx: np.ndarray
    shot: np.ndarray  # the Poisson variance of y for a share of 1
    cells: np.ndarray

    def squares(self, share: np.ndarray) -> np.ndarray:
        """Return Σ (y - share · x)²."""
        return np.maximum(self.yy - 2 * share * self.xy + share**2 * self.xx, 0)


def contrasts(
    counts: Counts, totals: np.ndarray, group: np.ndarray, tested: list[int], reference: int | None
) -> Iterator[Contrast]:
    """Contrast each of the `tested` groups with the `reference`, or else with all other cells."""
    n_groups, filled = group.max() + 1, totals > 0
    mean_total = np.bincount(group, totals) / np.maximum(np.bincount(group, filled), 1)
    unit = filled / np.maximum(mean_total, 1)[group]
    x = totals * unit
    band = np.searchsorted(_BAND_STARTS[1:], x)
    row, n_rows = group * _BANDS + band, n_groups * _BANDS
    of_cells = [np.bincount(row, values, n_rows)[:, None] for values in (x, x * x, x * unit, filled)]
    plain = counts.reduce(partial(_plain_sums, n_rows=n_rows), row, unit, x, coarse=True).sums

    # Caps apply to counts as they would be at a depth that a band's cells reach in every group, to be fair to all.
    depth = _BAND_STARTS * mean_total[mean_total > 0].min()
    by_group = np.kron(np.diag(1 / np.maximum(np.bincount(group, x), 1)), np.ones(_BANDS))
    highest = np.outer(depth, (sparse.csr_array(by_group) @ plain["y"]).max(0).toarray())
    caps = (2 * (1 + highest + np.sqrt(highest))).astype(np.int32)
    ratio = np.minimum(depth[band] / np.maximum(totals, 1), 1)
    excess = counts.reduce(partial(_excess_sums, caps=caps, n_rows=n_rows), row, unit, x, ratio, coarse=True).sums
    capped = {name: plain[name] - excess[name] for name in plain}

    def side(of_genes: dict[str, sparse.csr_array], chosen: np.ndarray) -> _Sums:
        adder = sparse.csr_array(np.kron(chosen, np.eye(_BANDS)))
        return _Sums(
            *((adder @ of_genes[name]).toarray() for name in ("y", "yy", "xy")), *(adder @ v for v in of_cells)
        )

    for k in tested:
        inside = np.arange(n_groups) == k
        outside = ~inside if reference is None else np.arange(n_groups) == reference
        change, error = _log_ratio(side(plain, inside), side(plain, outside))
        yield Contrast(change, error, np.divide(*_log_ratio(side(capped, inside), side(capped, outside))))


def _plain_sums(block: sparse.csr_array, row: np.ndarray, unit: np.ndarray, x: np.ndarray, *, n_rows: int) -> Summary:
    counts = with_values(block, block.data.astype(float))
    return _add_by_row(counts, with_values(block, counts.data**2), row, unit, x, n_rows)


def _excess_sums(
    block: sparse.csr_array,
    row: np.ndarray,
    unit: np.ndarray,
    x: np.ndarray,
    ratio: np.ndarray,
    *,
    caps: np.ndarray,
    n_rows: int,
) -> Summary:
    """Sum what the caps take from the counts: on average over thinning them by `ratio`, and scaled back."""
    entries = np.flatnonzero(block.data > caps[0][block.indices])
    cell, gene, count = (
        np.searchsorted(block.indptr, entries, side="right") - 1,
        block.indices[entries],
        block.data[entries],
    )
    cap = caps[row[cell] % _BANDS, gene]
    cell, gene, count, cap = (values[count > cap] for values in (cell, gene, count, cap))
    q = ratio[cell]
    excess = count * bdtrc(cap - 1, count - 1, q) - cap * bdtrc(cap, count, q) / q
    taken, squares = (
        sparse.csr_array((values, (cell, gene)), shape=block.shape)
        for values in (excess, excess * (2 * count - excess))
    )
    return _add_by_row(taken, squares, row, unit, x, n_rows)


def _add_by_row(
    values: sparse.csr_array, squares: sparse.csr_array, row: np.ndarray, unit: np.ndarray, x: np.ndarray, n_rows: int
) -> Summary:
    def add(weights: np.ndarray, matrix: sparse.csr_array) -> sparse.csr_array:
        members = sparse.csr_array(
            (weights, (row.astype(np.int32), np.arange(len(row), dtype=np.int32))), shape=(n_rows, len(row))
        )
        return members @ matrix

    return Summary({}, {"y": add(unit, values), "yy": add(unit**2, squares), "xy": add(unit * x, values)})


def _log_ratio(first: _Sums, second: _Sums) -> tuple[np.ndarray, np.ndarray]:
    """Return the log ratio of two shares, and its error by the larger of the model's and the sandwich variance."""
    both = _Sums(*(a + b for a, b in zip(first, second, strict=True)))
    dispersion = _dispersion([first, second])
    overall = both.y.sum(0) / both.x.sum()
    weight = 1 / (both.shot.sum() / both.x.sum() + dispersion * overall * both.xx / np.maximum(both.x, 1e-300))
    # Half a molecule of the less sensitive side, added to both, keeps a zero finite and invents no difference.
    nudge = max(side.shot.sum() / side.x.sum() ** 2 for side in (first, second)) / 2
    shares, variance = [], 0
    for side in (first, second):
        exposure, n = (weight * side.x).sum(0), side.cells.sum()
        share = (weight * side.y).sum(0) / exposure
        sandwich = (weight**2 * side.squares(share)).sum(0) * n / max(n - 1, 1)
        share += nudge
        model = (weight**2 * (share * side.shot + dispersion * share**2 * side.xx)).sum(0)
        variance += np.maximum(model, sandwich) / (share * exposure) ** 2
        shares.append(share)
    return np.log(shares[0] / shares[1]), np.sqrt(variance)


def _dispersion(sides: list[_Sums]) -> np.ndarray:
    """Estimate each gene's dispersion by moments, around each side's own mean."""
    excess, scale = 0, 1e-300
    for side in sides:
        share = side.y.sum(0) / side.x.sum()
        excess += (side.squares(share) - share * side.shot).sum(0)
        scale += share**2 * side.xx.sum()
    return np.maximum(excess / scale, 0)

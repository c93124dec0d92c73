"""A likelihood-ratio test of a gene's share of the molecules, with cells as the replicates.

A side's molecules U have the mean μ = share · Σx, and the variance μ (a + φ μ Σx² / (Σx)²). The first term is that of
sampling, in which a is 1 for UMIs and more for reads; thinning a side changes that term alone. The dispersion φ is
taken around the fold change that is being tested, as a permutation test would, so that a few unusual cells make
no marker.
"""

from operator import itemgetter
from typing import Any, NamedTuple

import numba
import numpy as np

from ._contrast import Contrast, invert, log_ratio
from ._offset import LEAST_GENES, common_change
from ._sums import Sums

_DISCOUNT = 2  # of a deviance that rests on the sides' own variances


class Baseline(NamedTuple):
    """What all the genes of a comparison share."""

    reads: float  # for each molecule: the factor a
    offset: float  # the log ratio of shares that counts as no change
    dispersion: float  # how much the offset's own noise adds to φ
    extra_reads: tuple[float, ...] = (0, 0)  # a - 1 on each side, since their libraries may differ

    @classmethod
    def of(cls, group: Sums, reference: Sums, genes: np.ndarray, *, composition: bool) -> "Baseline":
        """Learn it from these genes. Without `composition`, shares are compared as they are."""
        genes = np.flatnonzero(genes & (group.u + reference.u > 0))
        if not len(genes):
            return cls(1, 0, 0)
        sides = group.map(lambda *both: np.stack(both), reference).of_genes(genes)
        molecules, reads = sides.u.sum(0), sides.reads_per_molecule()
        offset = common_change(*sides.u / reads) - np.log(group.x[0] / reference.x[0]) if composition else np.nan
        extra = tuple(sides.map(itemgetter([k])).reads_per_molecule() - 1 for k in range(2))
        if np.isnan(offset):
            return cls(reads, 0, 0, extra)
        # The share of most genes together varies from cell to cell, but hardly more than the steadier genes do.
        abundant = molecules >= np.sort(molecules)[-LEAST_GENES:][0]
        return cls(reads, offset, np.quantile(sides.of_genes(abundant).dispersion(reads), 0.25), extra)


def contrast_cells(group: Sums, reference: Sums, baseline: Baseline) -> Contrast:
    """Contrast genes that have molecules on some side."""
    reads, offset, added = map(float, baseline[:3])
    sides = group, reference
    squares = [side.squares for side in sides]
    shot = np.clip(sum(squares) / (group.u + reference.u), 1, reads)
    # Each side's own variance over its mean, for when the sides differ in more than the model allows.
    own = [np.maximum(squares[k] / np.maximum(sides[k].u, 1), baseline.extra_reads[k]) for k in range(2)]
    # The larger of those, as if each side had one more cell without the gene: a few cells can agree by chance.
    cautious = [
        ratio + side.u / side.cells**2 + added * side.u * side.xx / side.x**2
        for ratio, side in zip(own, sides, strict=True)
    ]
    within = _DISCOUNT * np.maximum(np.maximum(*cautious), reads)
    table = np.column_stack([*group[:3], own[0], *reference[:3], own[1], shot, within])
    depths = np.concatenate([group.x, group.xx, reference.x, reference.xx])

    def test(change: np.ndarray, genes: np.ndarray) -> np.ndarray:
        z = np.empty(len(genes))
        _test(table, depths, added, np.exp(change + offset), genes, z)
        return z

    change = log_ratio(group.u, depths[0] * np.exp(offset), reference.u, depths[2])
    variance = sum(np.maximum(ratio, shot) / np.maximum(side.u, 1) for ratio, side in zip(own, sides, strict=True))
    return invert(test, change, np.sqrt(variance), (group.u > 0, reference.u > 0))


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _test(table: Any, depths: Any, added: float, fold: Any, genes: Any, z: Any) -> None:
    x1, xx1, x2, xx2 = depths[0], depths[1], depths[2], depths[3]
    for i in range(len(genes)):
        row = table[genes[i]]
        u1, uu1, ux1, own1 = row[0], row[1], row[2], row[3]
        u2, uu2, ux2, own2 = row[4], row[5], row[6], row[7]
        shot, within = row[8], row[9]
        share2 = (u1 + u2) / (fold[i] * x1 + x2)
        share1 = fold[i] * share2
        squared_means = share1**2 * xx1 + share2**2 * xx2
        residuals = uu1 + uu2 - 2 * (share1 * ux1 + share2 * ux2) + squared_means
        dispersion = added + max((residuals - shot * (u1 + u2)) / squared_means, 1e-6)
        ratio1, ratio2 = shot + dispersion * share1 * xx1 / x1, shot + dispersion * share2 * xx2 / x2
        # The means that fit best, with each side weighted by its variance over its mean.
        share2 = (u1 / ratio1 + u2 / ratio2) / (fold[i] * x1 / ratio1 + x2 / ratio2)
        mean1, mean2 = fold[i] * share2 * x1, share2 * x2
        poisson1, binomial1 = _deviances(u1 / shot, mean1 / shot, x1 * x1 / xx1 / dispersion)
        poisson2, binomial2 = _deviances(u2 / shot, mean2 / shot, x2 * x2 / xx2 / dispersion)
        # Two distributions with that variance: the scaled Poisson has the longer lower tail, the negative binomial
        # the longer upper one. Real counts can have either, so the smaller deviance counts.
        deviance = min(shot * (poisson1 / ratio1 + poisson2 / ratio2), binomial1 + binomial2)
        excess = (own1 / mean1 + own2 / mean2) / (ratio1 / mean1 + ratio2 / mean2)
        # That dispersion includes the difference itself, which holds back a small group's clean markers. For them,
        # the variation within the sides counts instead, at a discount that keeps it out of every close call.
        share2 = (u1 + u2) / (fold[i] * x1 + x2)
        plain = _poisson_deviance(u1, fold[i] * share2 * x1) + _poisson_deviance(u2, share2 * x2)
        z[i] = np.sqrt(max(deviance / max(excess, 1), plain / within, 0))


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _poisson_deviance(count: float, mean: float) -> float:
    return 2 * (mean - count + (count * np.log(count / mean) if count > 0 else 0.0))


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _deviances(count: float, mean: float, r: float) -> tuple[float, float]:
    """Return the Poisson and the negative binomial deviance."""
    poisson = _poisson_deviance(count, mean)
    return poisson, poisson + 2 * (count - mean - (count + r) * np.log1p((count - mean) / (mean + r)))

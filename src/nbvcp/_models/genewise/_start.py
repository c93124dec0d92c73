"""The program's first inputs: the statistics for constant capture, and a guide at moment estimates.

The estimates' constants are rough. They decide how many steps a fit takes, and not where it ends.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, logit

from ..._counts import Histogram
from ..._math._trend import expression_trend
from .._plan import Plan
from ..shared._totals import Solution
from ._program import GeneInputs, Pooling

_NARROWING = 0.7  # a guide that starts too wide takes more steps than one that starts too narrow
_HIGHEST_GATE = 0.9
_LEAST_DISPERSION = 0.1
_MOLECULES_IN_BURST = 10  # more in the average detection are not independent evidence of a gene's mean


class _Normal(NamedTuple):
    """The guide of one parameter of each gene."""

    loc: np.ndarray
    scale: np.ndarray


def prepare(histogram: Histogram, capture: np.ndarray, first: Solution, plan: Plan) -> GeneInputs:
    """Arrange the inputs, given the `first` solution, which has one `p` and no gates."""
    n_genes = len(first.r)
    priors = plan.priors
    detected = histogram.gene_sums(n_genes, 0)
    molecules = histogram.gene_sums(n_genes, 1)
    mean = molecules / capture.sum()

    start = {}
    pooling = None
    block = []  # in the order of `_program.py`
    if plan.zero_inflated:
        block.append(_logit_gate(mean, detected, capture, first.odds, priors.gate))
    if plan.shared_p:
        start["p_loc"] = np.log(first.odds)
        start["p_log_scale"] = np.log(first.log_odds_sd / 2)
    else:
        pairs = histogram.gene_sums(n_genes, 2) - molecules
        logit_p, trend = _logit_p(mean, molecules, pairs, capture)
        block.append(logit_p)
        pooling = Pooling(trend, np.array(1.0))
    independent_molecules = np.minimum(molecules, _MOLECULES_IN_BURST * detected)
    block.append(_Normal(np.log(mean), _NARROWING / np.sqrt(independent_molecules)))
    start["loc"] = np.array([normal.loc for normal in block])
    start["log_scale"] = np.log([normal.scale for normal in block])
    start["slope"] = np.zeros((len(block), len(block), n_genes))

    repeated = histogram.value > 1
    return GeneInputs(
        gene_weight=np.ones(n_genes),
        detected=detected,
        molecules=molecules,
        pair_gene=histogram.gene[repeated].astype(np.int64),
        pair_value=histogram.value[repeated].astype(float),
        pair_cells=histogram.cells[repeated],
        nodes=np.zeros(1),
        cells_at=np.full(1, float(len(capture))),
        detected_at=detected[None] if plan.zero_inflated else None,
        molecules_at=molecules[None],
        constant=-histogram.cells @ gammaln(histogram.value + 1.0),
        r_prior=np.array(priors.r),
        p_prior=np.array(priors.p) if plan.shared_p else None,
        pooling=pooling,
        gate_prior=np.array(priors.gate) if plan.zero_inflated else None,
        start=start,
    )


def _logit_gate(
    mean: np.ndarray, detected: np.ndarray, capture: np.ndarray, odds: float, prior: tuple[float, float]
) -> _Normal:
    """Weigh the zeros beyond those predicted against the prior, by how many cells could have shown them."""
    a, b = prior
    n_cells = len(capture)
    predicted_zeros = np.exp(-mean / odds * np.log1p(odds * np.median(capture)))
    excess = np.clip(1 - detected / n_cells / (1 - predicted_zeros), 0, _HIGHEST_GATE)
    evidence = n_cells * (1 - predicted_zeros) ** 4 / 2
    gate = (a + evidence * excess) / (a + b + evidence)
    return _Normal(logit(gate), (2 + 2 * evidence * gate * (1 - gate)) ** -0.5)


def _logit_p(
    mean: np.ndarray, molecules: np.ndarray, pairs: np.ndarray, capture: np.ndarray
) -> tuple[_Normal, np.ndarray]:
    """Shrink each gene's own estimate towards the trend with expression, which is returned too."""
    # Pairs of molecules within a cell, over those that chance would give, estimate 1 + dispersion.
    chance_pairs = mean**2 * (capture @ capture)
    dispersion = np.maximum(pairs / chance_pairs - 1, _LEAST_DISPERSION + chance_pairs**-0.5)
    own = np.log(mean * dispersion)
    precision = pairs / (2 + 4 * pairs / len(capture))  # grows with the pairs, up to a quarter of the cells
    determined = (0.01 + precision) / (1 + precision)  # never 0, so that the trend is defined without any pair
    trend = expression_trend(determined * own, determined, molecules)
    shrunk = (trend + precision * own) / (1 + precision)
    return _Normal(shrunk, _NARROWING / np.sqrt(1 + precision)), trend

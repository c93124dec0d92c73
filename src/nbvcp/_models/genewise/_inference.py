"""Fit a `p` for each gene or gates, alternating SVI on the genes with passes that update the cells."""

from typing import Any

import numpy as np
from scipy import stats
from scipy.special import gammaln

from ..._base._fields import spread
from ..._counts import Histogram, Statistics
from ..._math._distribution import CountDistribution, logit_normal_moments
from ..._math._trend import expression_trend
from ..._svi._optimiser import Optimiser
from ..._svi._padding import Axis, padded, padded_size, unpadded
from ..._svi._program import Params
from .._interface import Problem
from .._plan import Plan
from ..shared import _inference as shared
from ..shared._estimate import DepthClasses
from ..shared._totals import Solution, capture_from_totals
from ._cells import place_cells
from ._pooling import repooled
from ._program import PROGRAM, Data, cholesky

_STEPS_IN_A_RUN, _CELLS_PER_STEP = 8, 10_000  # a pass over this many cells costs about as much as one more step
_ROUND_TOLERANCE = 10  # times that for a few steps, since the gain of a whole round is judged
_LEAST_NODES, _LEAST_NODES_WITH_GATES = 16, 24  # what fits tend to end with; adding nodes means compiling again


def fit_genes(statistics: Statistics, problem: Problem) -> tuple[dict[str, Any], np.ndarray | None, np.ndarray | None]:
    """Return the genes' fields of a `Genewise` fit, the prior on capture, and the last round's captures."""
    plan, optimiser, totals, mask = problem.plan, problem.optimiser, statistics.totals, statistics.mask
    seen, filled = mask & (statistics.histogram.gene_sums(len(mask)) > 0), totals > 0
    histogram = statistics.histogram.of_genes(seen)
    first = _with_one_p(histogram, totals, int(seen.sum()), problem)
    prior, capture = first.capture_prior, capture_from_totals(totals, np.zeros_like(totals), first)[0]
    data, level = prepare(histogram, capture[filled], first, plan), np.log(capture[filled]).mean()
    constant, n_latent = data.constant, _ROUND_TOLERANCE * (data.start["loc"].size + int(filled.sum()))
    gains: list[float] = []  # of the genes' steps in each round
    while not optimiser.converged and not optimiser.exhausted:
        if prior is not None:
            genes = CountDistribution(*(spread(values, seen) for values in summarise(data.start, plan)[0]))
            least_nodes = max(len(data.nodes), _LEAST_NODES_WITH_GATES if plan.zero_inflated else _LEAST_NODES)
            cells = place_cells(statistics, genes, prior, capture, for_genes=least_nodes)
            # The counts do not fix the scale of capture, which would otherwise drift from round to round.
            drift = np.log(cells.capture[filled]).mean() - level
            capture = cells.capture / np.exp(drift)
            data = data._replace(
                nodes=cells.grid.nodes - drift,
                cells_at=cells.sums["cells"][0],
                molecules_at=cells.sums["molecules"][seen].T,
                detected_at=cells.sums["detections"][seen].T if plan.zero_inflated else None,
                constant=constant + cells.sums["constant"] - drift * totals.sum(),
            )
        # The cells move less in each round, so a pass is worth putting off for longer.
        first_step, patience = len(optimiser.losses), (1 + len(gains)) * (int(filled.sum()) // _CELLS_PER_STEP)
        data, settled = _improve_genes(data, optimiser, n_latent, _STEPS_IN_A_RUN + patience)
        gains.append(optimiser.losses[first_step] - optimiser.losses[-1])
        # After the first round, gains shrink by a steady factor, so no pass is needed to see that the next is small.
        if settled and len(gains) > 2 and gains[-1] ** 2 < min(gains[:-1]) * optimiser.options.tolerance * n_latent:
            optimiser.converged = True
    fields = {name: spread(values, mask) for name, values in _fields(data.start, seen[mask], totals, plan).items()}
    return fields, prior, None if prior is None else capture


def _improve_genes(data: Data, optimiser: Optimiser, n_latent: int, worth_of_a_pass: int) -> tuple[Data, bool]:
    """Update the genes and their pooling until they settle or a pass would be cheaper, and tell whether they did.

    The fit has converged if the first run, right after the cells were placed, gains next to nothing.
    """
    first_step = len(optimiser.losses)
    while True:
        before, of_pooling = len(optimiser.losses), 0.0
        if data.pooling is not None and before:
            data, of_pooling = repooled(data)
        fitted = optimiser.run(PROGRAM, _padded(data), n_latent, most_steps=_STEPS_IN_A_RUN)
        data = data._replace(start=unpadded(fitted, data.start))
        gain = of_pooling + optimiser.losses[before] - optimiser.losses[-1]
        settled = optimiser.converged and gain < optimiser.options.tolerance * n_latent
        optimiser.converged = settled and before == first_step
        if settled or optimiser.exhausted or len(optimiser.losses) - first_step + _STEPS_IN_A_RUN > worth_of_a_pass:
            return data, settled


def _with_one_p(histogram: Histogram, totals: np.ndarray, n_genes: int, problem: Problem) -> Solution:
    """Return the default model's starting estimate, or its fit if a prior on capture moves the scale from there."""
    data = shared.prepare(histogram, DepthClasses.of(np.zeros_like(totals), totals), (1, n_genes), problem.plan)
    optimiser = Optimiser(problem.plan.svi, problem.optimiser.on_step, problem.rng)
    return shared.summarise(data, shared.optimise(data, optimiser) if problem.plan.priors.capture else data.start)


def _fields(params: Params, seen: np.ndarray, totals: np.ndarray, plan: Plan) -> dict[str, np.ndarray]:
    """Summarise the guide. Genes without a molecule were left out, and get their posterior given the rest."""
    (r, odds, gate), gate_sd, covariance = summary = summarise(params, plan)
    slopes = np.stack([np.ones_like(r), -np.ones_like(r), gate], axis=1)  # of log r
    r_sd, log_odds_sd = r * np.sqrt(np.einsum("gi,gij,gj->g", slopes, covariance, slopes)), covariance[:, 1, 1] ** 0.5
    (shape, rate), (a, b), typical = plan.priors.r, plan.priors.gate, np.median(odds)
    rate += np.log1p(typical * totals / summary[0].mean.sum()).sum()
    unseen_variances = (
        np.log1p(1 / shape),
        np.log(odds).var() + np.median(log_odds_sd) ** 2,
        (1 / a + 1 / b) * gate.any(),
    )
    covariance = spread(covariance, seen, np.diag(unseen_variances))
    p = spread(odds / (1 + odds), seen, typical / (1 + typical))
    fields = {"r": spread(r, seen, shape / rate), "r_sd": spread(r_sd, seen, shape**0.5 / rate), "p": p}
    if plan.zero_inflated:
        fields |= {"gate": spread(gate, seen, a / (a + b)), "gate_sd": spread(gate_sd, seen, stats.beta.std(a, b))}
    return fields | {"p_sd": covariance[:, 1, 1] ** 0.5 * p * (1 - p), "covariance": covariance.reshape(-1, 9)}


def prepare(histogram: Histogram, capture: np.ndarray, first: Solution, plan: Plan) -> Data:
    """Arrange the statistics as they are for constant capture, with the guide started at moment estimates.

    The estimates' constants are rough: they decide how many steps a fit takes, and not where it ends.
    """
    n_genes, priors = len(first.r), plan.priors
    detected, molecules, squares = (histogram.gene_sums(n_genes, power) for power in (0, 1, 2))
    mean, log_odds = molecules / capture.sum(), np.full(n_genes, np.log(first.odds))
    pooling, start, blocks = None, {}, []  # each block is a location and a scale
    if plan.zero_inflated:
        a, b = priors.gate
        predicted = np.exp(-mean / first.odds * np.log1p(first.odds * np.median(capture)))
        # The zeros beyond those predicted, weighed against the prior by how many cells could have shown them.
        excess = np.clip(1 - detected / len(capture) / (1 - predicted), 0, 0.9)
        evidence = len(capture) * (1 - predicted) ** 4 / 2
        gate = (a + evidence * excess) / (a + b + evidence)
        blocks.append((np.log(gate / (1 - gate)), (2 + 2 * evidence * gate * (1 - gate)) ** -0.5))
    if plan.shared_p:
        start = {"p_loc": log_odds[0], "p_log_scale": np.log(first.log_odds_sd / 2)}
    else:
        # Pairs of molecules within a cell, over those that chance would give, estimate 1 + dispersion.
        chance_pairs = mean**2 * (capture @ capture)
        dispersion = np.maximum((squares - molecules) / chance_pairs - 1, 0.1 + chance_pairs**-0.5)
        precision = (squares - molecules) / (2 + (squares - molecules) / len(capture) * 4)
        own = np.log(mean * dispersion)
        determined = (0.01 + precision) / (1 + precision)
        centre = expression_trend(determined * own, determined, molecules)
        log_odds = (centre + precision * own) / (1 + precision)
        pooling = centre, np.array(1.0)
        blocks.append((log_odds, 0.7 / np.sqrt(1 + precision)))
    blocks.append((np.log(mean), 0.7 / np.sqrt(np.minimum(molecules, 10 * detected))))
    loc, scale = np.moveaxis(np.array(blocks), 1, 0)
    start |= {"loc": loc, "log_scale": np.log(scale), "slope": np.zeros((len(loc), *loc.shape))}

    repeated = histogram.value > 1
    return Data(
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


def summarise(params: Params, plan: Plan) -> tuple[CountDistribution, np.ndarray, np.ndarray]:
    """Take the mean count and the gate at their means, `p` at its median, and the `r` that goes with those.

    The gate's deviation and the covariance come second and third.
    """
    n_genes = params["loc"].shape[1]
    factor = cholesky(params, np)
    # Stored in the order log mean, logit p, logit gate.
    present = [2] * plan.zero_inflated + [1] * (not plan.shared_p) + [0]
    loc, covariance = np.zeros((n_genes, 3)), np.zeros((n_genes, 3, 3))
    loc[:, present] = params["loc"].T
    covariance[:, np.array(present)[:, None], present] = np.einsum("ikg,jkg->gij", factor, factor)
    if plan.shared_p:
        loc[:, 1], covariance[:, 1, 1] = params["p_loc"], np.exp(2 * params["p_log_scale"])
    gate = gate_sd = np.zeros(n_genes)
    if plan.zero_inflated:
        gate, gate_sd = logit_normal_moments(loc[:, 2], np.sqrt(covariance[:, 2, 2]))
    r = np.exp(loc[:, 0] + covariance[:, 0, 0] / 2 - loc[:, 1]) / (1 - gate)
    return CountDistribution(r, np.exp(loc[:, 1]), gate), gate_sd, covariance


def _padded(data: Data) -> Data:
    weights = ("gene_weight", "detected", "molecules", "detected_at", "molecules_at")
    genes = Axis(padded_size(len(data.gene_weight), cost=16), weights, ("pooling", *data.start))
    pairs = Axis(padded_size(len(data.pair_gene), cost=2), ("pair_cells",), ("pair_gene", "pair_value"))
    return padded(data, genes, pairs)

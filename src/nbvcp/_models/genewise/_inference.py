"""Fit a `p` for each gene or gates, alternating SVI on the genes with passes that update the cells."""

from typing import NamedTuple

import numpy as np

from ..._base._fields import spread
from ..._counts import Histogram, Statistics
from ..._math._distribution import CountDistribution
from ..._svi._optimiser import Optimiser
from ..._svi._padding import Axis, padded, padded_size, unpadded
from .._interface import Problem
from .._plan import Plan
from ..shared import _inference as shared
from ..shared._estimate import DepthClasses
from ..shared._totals import Solution, capture_from_totals
from ._cells import Placement, place_cells
from ._pooling import repooled
from ._program import PROGRAM, GeneInputs
from ._start import prepare
from ._summary import gene_fields, summarise

_STEPS_IN_A_RUN = 8  # after which the pooling is refitted
_CELLS_PER_STEP = 10_000  # a pass over this many cells costs about as much as one more step
_ROUND_TOLERANCE = 10  # times that for a few steps, since the gain of a whole round is judged
# What fits tend to end with. Adding nodes on the way would mean compiling again.
_LEAST_NODES = 16
_LEAST_NODES_WITH_GATES = 24


class FittedGenes(NamedTuple):
    """The result, from which a last pass places the cells."""

    fields: dict[str, np.ndarray]  # of a `Genewise` fit
    capture_prior: np.ndarray | None
    capture: np.ndarray | None  # as of the last round


def fit_genes(statistics: Statistics, problem: Problem) -> FittedGenes:
    """Run rounds, each of a pass over the cells and some steps of the genes."""
    plan = problem.plan
    optimiser = problem.optimiser
    totals = statistics.totals
    mask = statistics.mask
    seen = mask & (statistics.histogram.gene_sums(len(mask)) > 0)
    filled = totals > 0
    n_filled = int(filled.sum())
    histogram = statistics.histogram.of_genes(seen)

    first = _with_one_p(histogram, totals, int(seen.sum()), problem)
    prior = first.capture_prior
    capture = capture_from_totals(totals, np.zeros_like(totals), first)[0]
    level = np.log(capture[filled]).mean()
    inputs = prepare(histogram, capture[filled], first, plan)
    log_factorials = inputs.constant
    n_latent = _ROUND_TOLERANCE * (inputs.start["loc"].size + n_filled)

    gains: list[float] = []  # of the genes' steps in each round
    while not optimiser.converged and not optimiser.exhausted:
        if prior is not None:
            cells = _place(statistics, inputs, seen, prior, capture, plan)
            # The counts do not fix the scale of capture, which would otherwise drift from round to round.
            drift = np.log(cells.capture[filled]).mean() - level
            capture = cells.capture / np.exp(drift)
            inputs = inputs._replace(
                nodes=cells.grid.nodes - drift,
                cells_at=cells.sums["cells"][0],
                molecules_at=cells.sums["molecules"][seen].T,
                detected_at=cells.sums["detections"][seen].T if plan.zero_inflated else None,
                constant=log_factorials + cells.sums["constant"] - drift * totals.sum(),
            )
        first_step = len(optimiser.losses)
        # The cells move less in each round, so a pass is worth putting off for longer.
        patience = (1 + len(gains)) * (n_filled // _CELLS_PER_STEP)
        inputs, settled = _improve_genes(inputs, optimiser, n_latent, _STEPS_IN_A_RUN + patience)
        gains.append(optimiser.losses[first_step] - optimiser.losses[-1])
        if settled and _next_is_small(gains, optimiser.options.tolerance * n_latent):
            optimiser.converged = True

    of_mask = gene_fields(inputs.start, seen[mask], totals, plan)
    fields = {name: spread(values, mask) for name, values in of_mask.items()}
    return FittedGenes(fields, prior, None if prior is None else capture)


def _with_one_p(histogram: Histogram, totals: np.ndarray, n_genes: int, problem: Problem) -> Solution:
    """Return the default model's starting estimate, or its fit if a prior on capture moves the scale from there."""
    plan = problem.plan
    inputs = shared.prepare(histogram, DepthClasses.of(np.zeros_like(totals), totals), (1, n_genes), plan)
    optimiser = Optimiser(plan.svi, problem.optimiser.on_step, problem.rng)
    params = shared.optimise(inputs, optimiser) if plan.priors.capture else inputs.start
    return shared.summarise(inputs, params)


def _place(
    statistics: Statistics, inputs: GeneInputs, seen: np.ndarray, prior: np.ndarray, guess: np.ndarray, plan: Plan
) -> Placement:
    """Place the cells under the genes' present guide, and gather the genes' statistics."""
    of_seen = summarise(inputs.start, plan).genes
    genes = CountDistribution(*(spread(values, seen) for values in of_seen))
    usual_nodes = _LEAST_NODES_WITH_GATES if plan.zero_inflated else _LEAST_NODES
    return place_cells(statistics, genes, prior, guess, for_genes=max(len(inputs.nodes), usual_nodes))


def _next_is_small(gains: list[float], tolerance: float) -> bool:
    """Foresee the next round's gain. After the first, they shrink by a steady factor, so that takes no pass."""
    return len(gains) > 2 and gains[-1] ** 2 < min(gains[:-1]) * tolerance


def _improve_genes(
    inputs: GeneInputs, optimiser: Optimiser, n_latent: int, worth_of_a_pass: int
) -> tuple[GeneInputs, bool]:
    """Update the genes and their pooling until they settle or a pass would be cheaper, and tell whether they did.

    The fit has converged if the first run, right after the cells were placed, gains next to nothing.
    """
    first_step = len(optimiser.losses)
    while True:
        start_of_run = len(optimiser.losses)
        gain = 0.0
        if inputs.pooling is not None and start_of_run > 0:
            inputs, gain = repooled(inputs, inputs.pooling)
        fitted = optimiser.run(PROGRAM, _padded(inputs), n_latent, most_steps=_STEPS_IN_A_RUN)
        inputs = inputs._replace(start=unpadded(fitted, inputs.start))
        gain += optimiser.losses[start_of_run] - optimiser.losses[-1]
        settled = optimiser.converged and gain < optimiser.options.tolerance * n_latent
        optimiser.converged = settled and start_of_run == first_step
        steps_after_another_run = len(optimiser.losses) - first_step + _STEPS_IN_A_RUN
        if settled or optimiser.exhausted or steps_after_another_run > worth_of_a_pass:
            return inputs, settled


def _padded(inputs: GeneInputs) -> GeneInputs:
    genes = Axis(
        size=padded_size(len(inputs.gene_weight), cost=_LEAST_NODES),
        weights=("gene_weight", "detected", "molecules", "detected_at", "molecules_at"),
        others=("pooling", *inputs.start),
    )
    pairs = Axis(
        size=padded_size(len(inputs.pair_gene), cost=2),  # two log-gamma functions
        weights=("pair_cells",),
        others=("pair_gene", "pair_value"),
    )
    return padded(inputs, genes, pairs)

"""Prepare, run and summarise the fit of a model with one `p` and no gates."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.special import entr, gammaln

from ..._base._fields import spread
from ..._counts import Histogram, Statistics, sums_by
from ..._svi._optimiser import Optimiser
from ..._svi._padding import Axis, padded, padded_size, unpadded
from ..._svi._program import Params
from .._interface import Problem
from .._plan import Plan
from ._estimate import DepthClasses, Pairs, estimate
from ._memberships import assign
from ._program import PROGRAM, SharedInputs
from ._search import SETTLED, first_components
from ._start import start_at_estimate, start_at_priors
from ._totals import Solution


def fit_groups(statistics: Statistics, group: np.ndarray, n_groups: int, problem: Problem) -> Solution:
    """Return the genes' posterior in each known group."""
    histogram = statistics.histogram
    if n_groups > 1:
        histogram, _ = sums_by(statistics, group)
    return _solve(statistics, histogram, DepthClasses.of(group, statistics.totals), n_groups, problem)


def fit_mixture(statistics: Statistics, problem: Problem) -> tuple[Solution, np.ndarray]:
    """Alternate SVI on the genes with passes that update the cells' memberships, and return both."""
    n_components = problem.plan.n_components or 1
    optimiser = problem.optimiser
    filled = statistics.totals > 0

    first = first_components(statistics, n_components, problem.rng)
    histogram, _ = sums_by(statistics, first)
    membership = np.eye(n_components, dtype=np.float32)[first]
    while True:
        cell, component = np.nonzero(membership)
        classes = DepthClasses.of(component, statistics.totals[cell], membership[cell, component])
        solution = _solve(statistics, histogram, classes, n_components, problem, _label_terms(membership[filled]))

        before = membership
        sizes = 1 + classes.sums(1, n_components)  # under a flat Dirichlet prior
        membership, _, histogram = assign(statistics, solution, weights=sizes / sizes.sum())
        # A cell that moves is counted where it left and where it arrived.
        share_moved = np.abs(membership - before)[filled].sum(1).mean() / 2
        if share_moved >= SETTLED:
            optimiser.converged = False
        if optimiser.converged or optimiser.exhausted:
            return solution, membership


def _solve(
    statistics: Statistics,
    histogram: Histogram,
    classes: DepthClasses,
    n_groups: int,
    problem: Problem,
    label_terms: float = 0,
) -> Solution:
    """Fit the genes that have molecules, and give the others their posterior given that fit."""
    seen = statistics.seen
    inputs = prepare(histogram.of_genes(seen), classes, (n_groups, int(seen.sum())), problem.plan)
    inputs = inputs._replace(constant=inputs.constant + label_terms)
    solution = summarise(inputs, optimise(inputs, problem.optimiser))

    # Without a molecule, r keeps its Gamma prior's shape, and each cell adds log(1 + θ) to the rate.
    shape, prior_rate = problem.plan.priors.r
    theta = classes.total / solution.r.sum(0)[classes.group]
    rate = prior_rate + classes.sums(np.log1p(theta), n_groups)
    mask = statistics.mask
    r = spread(solution.r, seen[mask], shape / rate)
    r_sd = spread(solution.r_sd, seen[mask], shape**0.5 / rate)
    return solution._replace(r=spread(r, mask), r_sd=spread(r_sd, mask))


def _label_terms(membership: np.ndarray) -> float:
    """Return the labels' part of the ELBO: their entropy, and their log prior with the weights summed out."""
    n_components = membership.shape[1]
    sizes = membership.sum(0, dtype=float)
    entropy = entr(membership).sum(dtype=float)
    return entropy + gammaln(1 + sizes).sum() + gammaln(n_components) - gammaln(n_components + sizes.sum())


def prepare(histogram: Histogram, classes: DepthClasses, shape: tuple[int, int], plan: Plan) -> SharedInputs:
    """Arrange the statistics for the model, with the guide started at the Dirichlet-multinomial estimate."""
    n_groups, n_genes = shape
    if not plan.variable_capture:
        classes = classes.pooled(n_groups)
    pairs = Pairs.of(histogram, shape)
    repeated = pairs.above_one()
    first = estimate(pairs, classes, plan.priors.r, shared_theta=not plan.variable_capture)
    start, capture_prior = start_at_estimate(first, classes, plan)
    return SharedInputs(
        gene_weight=np.ones(n_genes),
        detected=pairs.table(pairs.cells),
        pair_slot=repeated.slot.astype(np.int64),
        pair_value=repeated.value.astype(float),
        pair_cells=repeated.cells,
        group=classes.group.astype(np.int64),
        total=classes.total,
        cells=classes.cells,
        constant=-histogram.cells @ gammaln(histogram.value + 1.0),
        r_prior=np.array(plan.priors.r),
        p_prior=np.array(plan.priors.p),
        capture_prior=capture_prior,
        start=start,
        ridge=first.ridge,
        ridge_precision=first.ridge_precision,
    )


def optimise(inputs: SharedInputs, optimiser: Optimiser) -> Params:
    """Return the guide's fitted parameters."""
    options = optimiser.options
    n_groups = len(inputs.detected)
    n_latent = inputs.detected.size + len(inputs.total)
    ready = inputs
    if options.start == "prior":
        ready = ready._replace(start=start_at_priors(inputs))
    if not options.textbook:  # which would draw the padding too, at more cost than it saves
        ready = _padded(ready)
    epoch = partial(_epoch, ready, optimiser.rng, options.batch_size or 0)
    program = PROGRAM._replace(brief=n_groups == 1)  # groups multiply the work of a step
    params = optimiser.run(program, ready, n_latent, epoch=epoch)
    return unpadded(params, inputs.start)


def summarise(inputs: SharedInputs, params: Params) -> Solution:
    """Take moments of the guide, adding the uncertainty along the ridge that all `r` share."""
    ridge_variance = 1 / inputs.ridge_precision
    if inputs.capture_prior is None:  # the groups' totals tie their ridges together
        ridge_variance = np.full_like(ridge_variance, 1 / inputs.ridge_precision.sum())
    r = np.exp(params["r_loc"])
    log_r_variance = np.exp(-params["r_log_precision"]) + inputs.ridge**2 * ridge_variance[:, None]
    group_share = np.bincount(inputs.group, inputs.cells, len(r)) / inputs.cells.sum()
    log_odds_variance = np.exp(-params["p_log_precision"]) + group_share**2 @ ridge_variance
    return Solution(
        r=r.T,
        r_sd=(r * np.sqrt(log_r_variance)).T,
        odds=float(np.exp(params["p_loc"])),
        log_odds_sd=float(np.sqrt(log_odds_variance)),
        capture_prior=inputs.capture_prior,
    )


def _epoch(inputs: SharedInputs, rng: np.random.Generator, batch_size: int) -> Iterator[dict[str, np.ndarray]]:
    """Deal the cells into mini-batches, each of which stands for all of them in the sum over cells."""
    class_sizes = np.ceil(inputs.cells).astype(int)  # a mixture's classes hold fractions of cells
    n_classes = len(class_sizes)
    class_of_cell = np.repeat(np.arange(n_classes), class_sizes)  # in order of depth
    n_cells = len(class_of_cell)
    n_batches = math.ceil(n_cells / batch_size)
    # Each mini-batch takes one cell from each run of like depth, which leaves far less noise than a plain shuffle.
    run = np.arange(n_cells) // n_batches
    shuffled = class_of_cell[np.argsort(run + rng.random(n_cells))]
    for first in range(n_batches):
        drawn = np.bincount(shuffled[first::n_batches], minlength=n_classes)
        yield {"cells": n_batches * inputs.cells * drawn / np.maximum(class_sizes, 1)}


def _padded(inputs: SharedInputs) -> SharedInputs:
    n_groups, n_genes = inputs.detected.shape
    genes = Axis(
        size=padded_size(n_genes, cost=n_groups),
        weights=("gene_weight", "detected", "ridge"),
        others=("r_loc", "r_log_precision"),
    )
    pairs = Axis(size=padded_size(len(inputs.pair_slot)), weights=("pair_cells",), others=("pair_slot", "pair_value"))
    classes = Axis(
        size=padded_size(len(inputs.total)),
        weights=("cells",),
        others=("group", "total", "capture_loc", "capture_log_precision"),
    )
    group, gene = np.divmod(inputs.pair_slot, n_genes)
    return padded(inputs._replace(pair_slot=group * genes.size + gene), genes, pairs, classes)

"""Prepare, run and summarise the fit of a model with one `p` and no gates."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.special import entr, gammaln, logit

from ..._base._fields import spread
from ..._counts import Histogram, Statistics, sums_by
from ..._svi._optimiser import Optimiser
from ..._svi._padding import Axis, padded, padded_size, unpadded
from ..._svi._program import Params
from .._interface import Problem
from .._plan import Plan
from ._estimate import DepthClasses, estimate
from ._memberships import assign
from ._program import PROGRAM, Data
from ._search import SETTLED, first_components
from ._totals import Solution

# Without a prior from the user, the fit puts the deepest cell here, far from 1, under a prior this weak.
_DEEPEST_CAPTURE, _WEAK_SHAPE = 0.01, 0.1
_HIGHEST_START = 0.95  # of capture, under a prior that would push cells past 1


def fit_groups(
    statistics: Statistics, group: np.ndarray, n_groups: int, problem: Problem
) -> tuple[Solution, np.ndarray]:
    """Return the genes' posterior, and the groups' weights."""
    histogram = sums_by(statistics, group)[0] if n_groups > 1 else statistics.histogram
    return _solve(statistics, histogram, DepthClasses.of(group, statistics.totals), n_groups, problem)


def fit_mixture(statistics: Statistics, problem: Problem) -> tuple[Solution, np.ndarray, np.ndarray]:
    """Alternate SVI on the genes with passes that update the memberships, which are returned last."""
    n_components, totals, optimiser = problem.plan.n_components or 1, statistics.totals, problem.optimiser
    first = first_components(statistics, n_components, problem.rng)
    histogram, membership = sums_by(statistics, first)[0], np.eye(n_components, dtype="f")[first]
    while True:
        cell, component = np.nonzero(membership)
        classes = DepthClasses.of(component, totals[cell], membership[cell, component])
        of_labels = _label_terms(membership[totals > 0])
        solution, weights = _solve(statistics, histogram, classes, n_components, problem, of_labels)
        before = membership
        membership, _, histogram = assign(statistics, solution, weights)
        optimiser.converged &= np.abs(membership - before)[totals > 0].sum(1).mean() / 2 < SETTLED
        if optimiser.converged or optimiser.exhausted:
            return solution, weights, membership


def _solve(
    statistics: Statistics, histogram: Histogram, classes: DepthClasses, n: int, problem: Problem, constant: float = 0
) -> tuple[Solution, np.ndarray]:
    """Fit the genes that have molecules, in `n` groups, and give the others their posterior given that fit."""
    mask, (shape, rate) = statistics.mask, problem.plan.priors.r
    seen = mask & (statistics.histogram.gene_sums(len(mask)) > 0)
    data = prepare(histogram.of_genes(seen), classes, (n, int(seen.sum())), problem.plan)
    solution = summarise(data, optimise(data._replace(constant=data.constant + constant), problem.optimiser))
    rates = rate + classes.sums(np.log1p(classes.total / solution.r.sum(0)[classes.group]), n)
    r, r_sd = spread(solution.r, seen[mask], shape / rates), spread(solution.r_sd, seen[mask], shape**0.5 / rates)
    sizes = 1 + classes.sums(1, n)  # under a flat Dirichlet prior
    return solution._replace(r=spread(r, mask), r_sd=spread(r_sd, mask)), sizes / sizes.sum()


def _label_terms(membership: np.ndarray) -> float:
    """Return the labels' part of the ELBO: their entropy, and their log prior with the weights summed out."""
    sizes, n = membership.sum(0, dtype=float), membership.shape[1]
    return entr(membership).sum(dtype=float) + gammaln(1 + sizes).sum() + gammaln(n) - gammaln(n + sizes.sum())


def prepare(histogram: Histogram, classes: DepthClasses, shape: tuple[int, int], plan: Plan) -> Data:
    """Arrange the statistics for the model, with the guide started at the Dirichlet-multinomial estimate."""
    priors, variable_capture = plan.priors, plan.variable_capture
    if not variable_capture:
        classes = classes.pooled(shape[0])
    first = estimate(histogram, classes, shape, priors.r, shared_theta=not variable_capture)
    r_total = first.r.sum(1)[classes.group]
    theta = classes.total / r_total
    information = classes.total / (1 + theta)  # Fisher's, on log θ
    odds, capture_prior = np.average(theta, weights=classes.cells), None
    start = {"r_loc": np.log(first.r), "r_log_precision": np.log(first.precision)}
    if variable_capture:
        weak_mean = _DEEPEST_CAPTURE * odds / theta.max()
        a, b = capture_prior = np.array(priors.capture or (_WEAK_SHAPE, _WEAK_SHAPE * (1 / weak_mean - 1)))
        odds *= (a + b) / a
        capture = np.minimum((information * theta / odds + a) / (information + a + b * theta / odds), _HIGHEST_START)
        precision = information * (1 - capture) ** 2 + (a + b) * capture * (1 - capture)
        start |= {"capture_loc": logit(capture), "capture_log_precision": np.log(precision)}
    start |= {"p_loc": np.log(odds), "p_log_precision": np.log(1 + classes.cells @ information)}

    slot, repeated = histogram.group * shape[1] + histogram.gene, histogram.value > 1
    return Data(
        gene_weight=np.ones(shape[1]),
        detected=np.bincount(slot, histogram.cells, shape[0] * shape[1]).reshape(shape),
        pair_slot=slot[repeated].astype(np.int64),
        pair_value=histogram.value[repeated].astype(float),
        pair_cells=histogram.cells[repeated],
        group=classes.group.astype(np.int64),
        total=classes.total,
        cells=classes.cells,
        constant=-histogram.cells @ gammaln(histogram.value + 1.0),
        r_prior=np.array(priors.r),
        p_prior=np.array(priors.p),
        capture_prior=capture_prior,
        start=start,
        ridge=first.ridge,
        ridge_precision=first.ridge_precision,
    )


def optimise(data: Data, optimiser: Optimiser) -> Params:
    """Return the guide's fitted parameters."""
    options = optimiser.options
    started = data._replace(start=_at_priors(data)) if options.start == "prior" else data
    ready = started if options.textbook else _padded(started)  # drawing the padding would cost more than it saves
    epoch = partial(_epoch, ready, optimiser.rng, options.batch_size or 0)
    program = PROGRAM._replace(brief=len(data.detected) == 1)  # groups multiply the work of a step
    params = optimiser.run(program, ready, data.detected.size + len(data.total), epoch=epoch)
    return unpadded(params, data.start)


def summarise(data: Data, params: Params) -> Solution:
    """Take moments of the guide, adding the uncertainty along the ridge that all `r` share."""
    ridge_variance = 1 / data.ridge_precision
    if data.capture_prior is None:  # the groups' totals tie their ridges together
        ridge_variance = np.full_like(ridge_variance, 1 / data.ridge_precision.sum())
    r = np.exp(params["r_loc"])
    r_sd = r * np.sqrt(np.exp(-params["r_log_precision"]) + data.ridge**2 * ridge_variance[:, None])
    group_share = np.bincount(data.group, data.cells, len(r)) / data.cells.sum()
    log_odds_sd = np.sqrt(np.exp(-params["p_log_precision"]) + group_share**2 @ ridge_variance)
    return Solution(r.T, r_sd.T, float(np.exp(params["p_loc"])), float(log_odds_sd), data.capture_prior)


def _at_priors(data: Data) -> Params:
    values = {"r_loc": np.log(data.r_prior[0] / data.r_prior[1]), "r_log_precision": np.log(data.r_prior[0])}
    for name, prior in (("p", data.p_prior), ("capture", data.capture_prior)):
        if prior is not None:
            a, b = prior
            values |= {f"{name}_loc": np.log(a / b), f"{name}_log_precision": np.log(a * b / (a + b))}
    return {name: np.full_like(data.start[name], value) for name, value in values.items()}


def _epoch(data: Data, rng: np.random.Generator, batch_size: int) -> Iterator[dict[str, np.ndarray]]:
    """Deal the cells into batches, each of which stands for all of them in the sum over cells."""
    members = np.ceil(data.cells).astype(int)  # a mixture's classes hold fractions of cells
    by_depth = np.repeat(np.arange(len(members)), members)
    n_batches = -(-len(by_depth) // batch_size)
    # Each batch takes one cell from each run of like depth, which leaves far less noise than a plain shuffle.
    order = by_depth[np.argsort(np.arange(len(by_depth)) // n_batches + rng.random(len(by_depth)))]
    for batch in (order[first::n_batches] for first in range(n_batches)):
        yield {"cells": n_batches * data.cells * np.bincount(batch, minlength=len(members)) / np.maximum(members, 1)}


def _padded(data: Data) -> Data:
    n_groups, n_genes = data.detected.shape
    genes = Axis(
        padded_size(n_genes, cost=n_groups), ("gene_weight", "detected", "ridge"), ("r_loc", "r_log_precision")
    )
    pairs = Axis(padded_size(len(data.pair_slot)), ("pair_cells",), ("pair_slot", "pair_value"))
    classes = Axis(padded_size(len(data.total)), ("cells",), ("group", "total", "capture_loc", "capture_log_precision"))
    group, gene = np.divmod(data.pair_slot, n_genes)
    return padded(data._replace(pair_slot=group * genes.size + gene), genes, pairs, classes)

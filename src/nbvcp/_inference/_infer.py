"""Choose and run the steps that a variant needs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import entr, gammaln
from tqdm import tqdm

from .._counts import Counts
from .._fit import Cells, Genes
from .._options import Priors, SVIOptions, Variant
from .._statistics import Histogram, Statistics
from ._capture import place_by_totals, place_genewise
from ._estimate import DepthClasses
from ._genewise_fit import fit_genewise
from ._memberships import assign, group_histogram
from ._search import first_components
from ._shared import Data
from ._shared_fit import Solution, fit_shared, prepare, summarise
from ._svi import Optimisation

_SETTLED = 0.005  # a mixture has converged when a round moves less than this share of the cells


class Inference(NamedTuple):
    """The posterior, at the scale of the prior on capture."""

    genes: Genes
    cells: Cells
    group_weights: np.ndarray
    capture_prior: np.ndarray | None
    elbo: np.ndarray
    converged: bool


def infer(
    counts: Counts,
    statistics: Statistics,
    mask: np.ndarray,
    variant: Variant,
    *,
    group: np.ndarray,
    priors: Priors,
    options: SVIOptions,
    rng: np.random.Generator,
    progress: bool,
) -> Inference:
    """Fit the genes in `mask`. `group` numbers each cell's known group, from 0."""
    totals = statistics.totals
    seen = mask & (statistics.histogram.gene_sums(len(mask)) > 0)
    n_groups = variant.n_components or int(group.max()) + 1

    def data_of(histogram: Histogram, classes: DepthClasses) -> Data:
        shape = n_groups, int(seen.sum())
        return prepare(histogram.of_genes(seen), classes, shape, priors, variable_capture=variant.variable_capture)

    if variant.n_components:
        group = first_components(counts, totals, seen, n_groups, rng)
    histogram = group_histogram(counts, statistics, group, n_groups) if n_groups > 1 else statistics.histogram
    classes = DepthClasses.of(group, totals)
    data = data_of(histogram, classes)
    membership = None
    with tqdm(desc="nbvcp", unit=" steps", delay=5, mininterval=1, leave=False, disable=not progress) as bar:
        optimisation = Optimisation(options, bar)
        if variant.genewise:
            # Only a prior from the user moves the scale away from that of the first estimate.
            first = fit_shared(data, Optimisation(options, bar), rng) if priors.capture else summarise(data, data.start)
            solution = fit_genewise(counts, statistics, seen, first, variant, priors, optimisation)
        elif variant.n_components:
            membership = np.eye(n_groups, dtype=np.float32)[group]
            while True:
                label_terms = _label_terms(membership[totals > 0])
                solution = fit_shared(data._replace(constant=data.constant + label_terms), optimisation, rng)
                genes = _with_unseen(solution, mask, seen, classes, priors)
                before, weights = membership, _weights(classes, n_groups)
                membership, _, histogram = assign(counts, statistics, genes, solution.capture_prior, weights)
                optimisation.converged &= np.abs(membership - before)[totals > 0].sum(1).mean() / 2 < _SETTLED
                if optimisation.converged or optimisation.exhausted:
                    break
                cell, component = np.nonzero(membership)
                classes = DepthClasses.of(component, totals[cell], membership[cell, component])
                data = data_of(histogram, classes)
            group = membership.argmax(1)
        else:
            solution = fit_shared(data, optimisation, rng)

    genes, prior = _with_unseen(solution, mask, seen, classes, priors), solution.capture_prior
    if variant.genewise:
        cells = place_genewise(counts, statistics, genes, prior).cells
    else:
        cells = replace(place_by_totals(totals, group, genes, prior), membership=membership)
    elbo = -np.array(optimisation.losses)
    return Inference(genes, cells, _weights(classes, n_groups), prior, elbo, bool(optimisation.converged))


def _weights(classes: DepthClasses, n_groups: int) -> np.ndarray:
    """Return the posterior mean of the groups' weights under a flat Dirichlet prior."""
    sizes = 1 + classes.sums(1, n_groups)
    return sizes / sizes.sum()


def _label_terms(membership: np.ndarray) -> float:
    """Return the labels' part of the ELBO: their entropy, and their log prior with the weights summed out."""
    sizes, n = membership.sum(0, dtype=float), membership.shape[1]
    return entr(membership).sum(dtype=float) + gammaln(1 + sizes).sum() + gammaln(n) - gammaln(n + sizes.sum())


def _with_unseen(
    solution: Solution, mask: np.ndarray, seen: np.ndarray, classes: DepthClasses, priors: Priors
) -> Genes:
    """Give genes without a molecule, which were left out of the likelihood, their posterior given the rest."""
    genes = solution.genes
    n_groups = genes.r.shape[1]
    odds, gated = np.median(genes.theta), np.array(genes.gate.any())
    expected = ((1 - genes.gate) * genes.theta) @ genes.r
    rate = priors.r[1] + classes.sums(np.log1p(odds * classes.total / expected[classes.group]), n_groups)
    shape, (a, b) = priors.r[0], priors.gate
    log_odds_sd = np.hypot(np.log(genes.theta).std(), np.median(genes.log_theta_sd))
    unseen = Genes(
        r=shape / rate,
        r_sd=np.sqrt(shape) / rate,
        theta=odds,
        log_theta_sd=log_odds_sd,
        gate=gated * a / (a + b),
        gate_sd=gated * np.sqrt(a * b / (a + b + 1)) / (a + b),
        covariance=np.diag([np.log1p(1 / shape), log_odds_sd**2, gated * (1 / a + 1 / b)]),
    )
    return genes.spread(seen[mask], unseen).spread(mask)

"""Variational EM on a subsample of cells: genes, cells and priors in turn."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._counts import even_slices, in_threads, with_values
from ..._math._clusters import group_means, seeded_clusters
from ..._math._distribution import log_coefficient
from ..._svi import History
from ._likelihood import curvature_from, expected_log_likelihood
from ._priors import LoadingPrior
from ._state import WORKING_R, Gaussian, Predictor
from ._steps import CellSteps, GeneSteps

_ANCHORS = 32  # clusters of cells that share a Hessian; more save no round
_SLAB = 2**18  # entries worked on at once, whose few arrays stay in the cache
_VECTOR = 16  # floats that a processor handles at once; products are fastest on a multiple of so many rows
_LEAST_VECTORS = 4
_PSEUDO_COUNT = 0.1  # keeps the mean of an unseen gene above 0
_CATCH_UP_STEPS = 2  # of the genes, before any cell moves from the start
# Rounds end when one gains this little, in nats a cell for each unit of `tolerance`. Later ones change no neighbours.
_ROUND_TOLERANCE = 5e4
_OVERSHOOT = 1.4  # alternating steps fall short, and moving the cells this much further saves a round
_ROUNDING = 1e-6  # the relative error of an ELBO that is summed in float32


class State(NamedTuple):
    """The subsample's posterior, and the prior that goes with it."""

    z: Gaussian
    w: Gaussian  # genes × (1 + factors), with the intercept first
    prior: LoadingPrior
    signal: np.ndarray  # each factor's signal over noise in the average cell


class Subsample:
    """The cells that the loadings are fitted on, sorted by their anchor."""

    def __init__(self, block: sparse.csr_array, log_size: np.ndarray, anchor: np.ndarray) -> None:
        self.log_size = log_size
        self.anchor = anchor
        as_floats = with_values(block, block.data.astype(np.float32))
        self.by_cell, self.by_gene = in_threads(lambda order: as_floats.toarray(order), ["C", "F"])
        values, repeats = np.unique(block.data, return_counts=True)
        self.log_coefficients = repeats @ log_coefficient(values, np.array(WORKING_R))
        self.curvature = with_values(block, curvature_from(block.data)).mean(0)  # each gene's, in the average cell

    def step_genes(self, state: State) -> Gaussian:
        steps = GeneSteps.of(state.z, self.log_size, self.anchor)
        prior_sd = state.prior.sd

        def step(rows: slice) -> Gaussian:
            return steps.take(self.by_gene.T[rows], state.w.at(rows), prior_sd[rows]).posterior

        return Gaussian.stacked(list(in_threads(step, slabs(*self.by_gene.T.shape))))

    def step_cells(self, state: State) -> tuple[Gaussian, float]:
        """Also return the ELBO before the step, which shares its products."""
        steps = CellSteps.of(state.w, group_means(self.anchor, state.z.mean))
        cells = Predictor.of_cells(state.z, self.log_size)
        r = np.full(self.by_cell.shape[1], WORKING_R, np.float32)

        def step(rows: slice) -> tuple[Gaussian, float]:
            counts = self.by_cell[rows]
            log_mean = cells.mean[rows] @ steps.design.predictor.mean.T
            var = cells.var[rows] @ steps.design.predictor.var.T
            expected = expected_log_likelihood(counts, log_mean, var, r).sum()
            return steps.take(counts, log_mean, var, state.z.mean[rows], self.anchor[rows], 1).posterior, expected

        posteriors, expected = zip(*in_threads(step, slabs(*self.by_cell.shape)), strict=True)
        penalty = divergence(state.z, 1).sum() + divergence(state.w, state.prior.sd).sum()
        return Gaussian.stacked(list(posteriors)), float(sum(expected) + self.log_coefficients - penalty)


def slabs(n_rows: int, n_columns: int) -> list[slice]:
    """Cut rows into slabs, with enough in each to repay reading the other side."""
    n_vectors = max(_SLAB // n_columns // _VECTOR, _LEAST_VECTORS)
    return even_slices(n_rows, n_vectors * _VECTOR)


def divergence(q: Gaussian, prior_sd: np.ndarray | float) -> np.ndarray:
    """Return each row's Kullback-Leibler divergence from a normal prior around 0."""
    ratio = q.var / prior_sd**2
    return ((q.mean / prior_sd) ** 2 + ratio - 1 - np.log(ratio)).sum(1, dtype=float) / 2


def fit_subsample(
    block: sparse.csr_array, log_size: np.ndarray, scores: np.ndarray, history: History, rng: np.random.Generator
) -> State:
    """Fit the factors of these cells and the loadings of these genes, starting from the cells' `scores`."""
    n_factors = scores.shape[1]
    anchor = seeded_clusters(scores, _ANCHORS, rng)
    order = np.argsort(anchor, kind="stable")
    subsample = Subsample(block[order], log_size[order], anchor[order])
    z = Gaussian.known(scores[order] / (scores.std(0) + np.float32(1e-4)))
    w = flat_genes(block.sum(0), log_size, n_factors)
    state = State(z, w, LoadingPrior.first(block.shape[1], n_factors), np.ones(n_factors, np.float32))
    for _ in range(_CATCH_UP_STEPS):
        state = state._replace(w=subsample.step_genes(state))
    state = state._replace(z=z._replace(var=z.var + np.float32(1e-8)))  # a known z would have an ELBO of -∞
    state = _climb(subsample, state, history)
    return state._replace(z=state.z.at(np.argsort(order)))


def flat_genes(molecules: np.ndarray, log_size: np.ndarray, n_factors: int) -> Gaussian:
    """Return genes with their mean rate and no loadings."""
    w = np.zeros((len(molecules), 1 + n_factors), np.float32)
    w[:, 0] = np.log((molecules + _PSEUDO_COUNT) / np.exp(log_size).sum())
    return Gaussian.known(w)


def _climb(subsample: Subsample, state: State, history: History) -> State:
    """Run rounds until one gains little. One that loses is undone, and tried again at half the length."""
    least_gain = _ROUND_TOLERANCE * history.options.tolerance * len(subsample.anchor)
    z, best = subsample.step_cells(state)
    history.record(-best)
    length = 1.0
    while not history.converged and not history.exhausted:
        proposal = state._replace(z=_towards(state.z, z, length))
        if length >= 1:  # turning drops covariances, which can itself lower the ELBO
            proposal = _rotated(_centred(proposal), subsample.curvature)
        proposal = proposal._replace(prior=proposal.prior.updated(proposal.w))
        proposal = proposal._replace(w=_towards(proposal.w, subsample.step_genes(proposal), min(length, 1)))
        next_z, elbo = subsample.step_cells(proposal)
        if elbo >= best - _ROUNDING * abs(best):
            history.converged = elbo - best < least_gain * min(length, 1)
            state = proposal
            z = next_z
            best = elbo
            length = min(2 * length, _OVERSHOOT)
        else:
            length /= 2
        history.record(-best)
    return state


def _towards(old: Gaussian, new: Gaussian, length: float) -> Gaussian:
    """Go this share of the way. A variance goes no further than all of it, so that it stays positive."""
    return Gaussian(old.mean + length * (new.mean - old.mean), old.var + min(length, 1) * (new.var - old.var))


def _centred(state: State) -> State:
    """Move the factors' mean into the intercepts. No count's mean changes, so steps would crawl along this line."""
    centre = state.z.mean.mean(0)
    w = state.w.mean.copy()
    w[:, 0] += w[:, 1:] @ centre
    return state._replace(z=state.z._replace(mean=state.z.mean - centre), w=state.w._replace(mean=w))


def _rotated(state: State, curvature: np.ndarray) -> State:
    """Make E[z zᵀ] the identity and the average cell's Hessian diagonal, so that independent normals fit well."""
    z = state.z
    loadings = state.w.without_intercept()
    second_moment = z.mean.T @ z.mean.astype(float) / len(z.mean) + np.diag(z.var.mean(0))
    root = np.linalg.cholesky(second_moment)
    white = loadings.mean @ root
    signal, vectors = np.linalg.eigh(white.T * curvature @ white)
    forward = root @ vectors[:, ::-1]
    turned = loadings.mean @ forward
    skew = (turned * turned * turned).sum(0)
    forward *= np.where(skew < 0, -1, 1)  # the longer tail of loadings is positive
    backward = np.linalg.inv(forward).T.astype(np.float32)
    forward = forward.astype(np.float32)
    w = Gaussian(state.w.mean.copy(), state.w.var.copy())
    w.mean[:, 1:] = loadings.mean @ forward
    w.var[:, 1:] = loadings.var @ forward**2
    z = Gaussian(z.mean @ backward, z.var @ backward**2)
    return state._replace(z=z, w=w, signal=np.maximum(signal[::-1], 0).astype(np.float32))

"""Cells' factors and coordinates, given the genes. No cell's result depends on another's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._embedding import Embedding
from ._program import Data
from ._slabs import GeneSlabs, by_cells, step_cells
from ._state import Cells, Gaussian, Genes

_MOST_STEPS = 8
_SETTLED = 5.0  # nats: a Newton step that gains less leaves far less than the posterior's width to go
_BIAS_ROUNDS = 4


def posterior(cells: Cells, genes: Genes, embedding: Embedding) -> Gaussian:
    """Step each cell, from the anchor that suits it best, until it has settled."""
    z = Gaussian(*embedding.anchors[:, by_cells(_best_anchor, cells, None, genes, embedding.anchors[0])])
    moving = np.arange(len(cells.batch))
    for _ in range(_MOST_STEPS):
        some = cells if len(moving) == len(cells.batch) else cells.at(moving)
        (z.mean[moving], z.var[moving]), gain, _ = step_cells(some, z.at(moving), genes)
        if not len(moving := moving[gain > _SETTLED]):
            break
    return z


def describe(cells: Cells, z: Gaussian, genes: Genes, embedding: Embedding) -> tuple[np.ndarray, ...]:
    """Return the coordinates, their uncertainty, and the sum of these genes' expected rates given the counts."""
    return by_cells(_describe, cells, z, genes, embedding)


def bound(cells: Cells, z: Gaussian, genes: Genes) -> np.ndarray:
    """Return each cell's ELBO under the dispersions of `genes`, without the negative binomial coefficients."""
    terms: Any = step_cells(cells, step_cells(cells, z, genes).posterior, genes, score=True).elbo
    return terms["counts"] + terms["z"]


def fit_new_batches(cells: Cells, genes: Genes, embedding: Embedding) -> tuple[np.ndarray, np.ndarray]:
    """Return the biases and the shifts of batches that the fit has not seen. Their biases in `genes` start at 0."""
    z, slabs = posterior(cells, genes, embedding), GeneSlabs(cells)
    for _ in range(_BIAS_ROUNDS):
        genes = slabs.step("b", z, genes)[0]
        z = step_cells(cells, z, genes).posterior
    assert genes.b is not None
    factors, shifts = embedding.unshrunk(z, np), np.zeros((genes.b.mean.shape[1], z.mean.shape[1]), "f")
    for code in np.unique(cells.batch):
        shifts[code] = embedding.shift_for(factors[cells.batch == code])
    return genes.b.mean, shifts


@jax.jit
def _best_anchor(data: Data, anchors: jax.Array) -> jax.Array:
    """Return the anchor under which each cell's counts are likeliest, as a multinomial."""
    (counts, _, batch), (w, _), b = data.cells, data.genes.w, data.genes.b
    log_rate = w[:, 1:] @ anchors.T + w[:, :1]
    total = jnp.exp(log_rate).sum(0) if b is None else jnp.exp(b.mean.T[batch]) @ jnp.exp(log_rate)
    return jnp.argmax(counts @ log_rate - counts.sum(1, keepdims=True) * jnp.log(total), axis=1)


@jax.jit
def _describe(data: Data, embedding: Embedding) -> tuple[jax.Array, ...]:
    (counts, log_size, batch), (w, _), b, r = data.cells, data.genes.w, data.genes.b, data.genes.r
    log_odds = data.z.mean @ w[:, 1:].T + w[:, 0] + log_size[:, None] - jnp.log(r)
    rates = (r + counts) * jax.nn.sigmoid(log_odds if b is None else log_odds + b.mean.T[batch])
    return *embedding.coordinates(data.z, batch, jnp), rates.sum(1)

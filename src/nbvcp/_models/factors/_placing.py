"""Cells' factors, given the genes. No cell's result depends on another's."""

import numba
import numpy as np
from scipy import sparse

from ..._counts import even_slices, with_values
from ..._math._predictor import log_rates
from ._inference import divergence
from ._likelihood import expected_log_likelihood
from ._state import Gaussian, Predictor
from ._steps import CellSteps, Step

_CELLS = 96  # in a slab, whose few arrays then stay in the cache
_ROUGH_STEPS = 2  # that leave out the predictor's variance, and so take half as long
_MOST_STEPS_AT_ONCE = 3
_MOST_ROUNDS = 10  # hardly any cell needs four
_SETTLED = 1.5  # nats: after a step that gains less, far less than the posterior's width is left to go


class Placer:
    """Finds the posterior of any cell's factors. Blocks have all genes, of which `columns` are the embedding's."""

    def __init__(self, w: Gaussian, anchors: np.ndarray, columns: np.ndarray) -> None:
        self._anchors = anchors
        self._steps = CellSteps.of(w, anchors)
        self._rough_steps = self._steps.rough()
        self._genes = self._steps.design.predictor
        self._position = np.where(columns, np.cumsum(columns) - 1, len(w.mean)).astype(np.uint32)
        log_rate = log_rates(anchors, w.mean)
        log_share = log_rate - np.log(np.exp(log_rate).sum(1, keepdims=True))
        self._log_share = np.ascontiguousarray(log_share.T)

    def posterior(self, block: sparse.csr_array, log_size: np.ndarray) -> Gaussian:
        """Step each cell, from the anchor under which its counts are likeliest, until it has settled."""
        chosen = self._chosen_counts(block)
        anchor = np.argmax(chosen @ self._log_share, axis=1)
        z = Gaussian.known(self._anchors[anchor])
        moving = np.arange(len(anchor))
        for number in range(_MOST_ROUNDS):
            gain = np.empty(len(moving))
            for slab in even_slices(len(moving), _CELLS):
                rows = moving[slab]
                counts = _dense_rows(chosen.data, chosen.indices, chosen.indptr, rows, chosen.shape[1])
                step = self._step(counts, log_size[rows], z.at(rows), anchor[rows], number)
                z.mean[rows], z.var[rows] = step.posterior
                gain[slab] = step.gain
            if number:
                moving = moving[gain > _SETTLED]
        return z

    def _step(self, counts: np.ndarray, log_size: np.ndarray, z: Gaussian, anchor: np.ndarray, number: int) -> Step:
        cells = Predictor.of_cells(z, log_size)
        log_mean = cells.mean @ self._genes.mean.T
        if number == 0:
            return self._rough_steps.take(counts, log_mean, None, z.mean, anchor, _ROUGH_STEPS)
        # Most cells settle in one exact step. The rest take more at a time, which share the predictor's variance.
        n_steps = min(number, _MOST_STEPS_AT_ONCE)
        return self._steps.take(counts, log_mean, cells.var @ self._genes.var.T, z.mean, anchor, n_steps)

    def _chosen_counts(self, block: sparse.csr_array) -> sparse.csr_array:
        n_genes = len(self._log_share)
        parts = _keep_columns(block.data, block.indices, block.indptr, self._position, n_genes)
        return sparse.csr_array(parts, shape=(block.shape[0], n_genes))


def cell_elbo(block: sparse.csr_array, log_size: np.ndarray, z: Gaussian, w: Gaussian, r: np.ndarray) -> np.ndarray:
    """Return each cell's ELBO for genes with these shapes `r`, without the negative binomial coefficients."""
    cells = Predictor.of_cells(z, log_size)
    genes = Predictor.of_genes(w)
    counts = with_values(block, block.data.astype(np.float32))
    expected = [
        expected_log_likelihood(
            counts[rows].toarray(), cells.mean[rows] @ genes.mean.T, cells.var[rows] @ genes.var.T, r.astype(np.float32)
        )
        for rows in even_slices(len(log_size), _CELLS)
    ]
    return np.concatenate(expected) - divergence(z, 1)


@numba.njit(nogil=True, cache=True)
def _keep_columns(
    data: np.ndarray, genes: np.ndarray, indptr: np.ndarray, position: np.ndarray, n_kept: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Renumber the columns, and drop those whose `position` is `n_kept`. SciPy takes several times as long."""
    values = np.empty(len(data) + 1, np.float32)
    columns = np.empty(len(data) + 1, np.int32)
    ends = np.zeros(len(indptr), np.int32)
    end = np.uint64(0)
    for row in range(len(indptr) - 1):
        for entry in range(np.uint32(indptr[row]), np.uint32(indptr[row + 1])):
            column = position[np.uint32(genes[entry])]
            values[end] = data[entry]
            columns[end] = column
            end += np.uint64(column < n_kept)  # without a branch, which could not be predicted
        ends[row + 1] = end
    return values[:end], columns[:end], ends


@numba.njit(nogil=True, cache=True)
def _dense_rows(data: np.ndarray, genes: np.ndarray, indptr: np.ndarray, rows: np.ndarray, n_genes: int) -> np.ndarray:
    dense = np.zeros((len(rows), n_genes), np.float32)
    for i in range(len(rows)):
        for entry in range(np.uint32(indptr[rows[i]]), np.uint32(indptr[rows[i] + 1])):
            dense[i, np.uint32(genes[entry])] = data[entry]
    return dense

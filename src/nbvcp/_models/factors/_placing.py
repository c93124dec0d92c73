"""Cells' factors, given the genes. No cell's result depends on another's."""

import numba
import numpy as np
from scipy import sparse

from ..._counts import even_slices, with_values
from ..._math._predictor import cell_terms, log_rates
from ._inference import divergence
from ._likelihood import expected_log_likelihood
from ._state import Gaussian, Predictor
from ._steps import CellSteps, Step

_CELLS = 160  # in a slab, whose few arrays then stay in the cache
_ROUGH_STEPS = 2  # that leave out the predictor's variance, and so take half as long
# In each round. Most cells settle in the first. The rest take more at a time, which share the predictor's variance.
_EXACT_STEPS = (1, 2, 3, 3, 3, 3, 3, 3)
_EVENING = 0.5  # as a power of the missing depth: both 0 and 1 let more of it into the embedding
_SETTLED = 1.5  # nats: after a step that gains less, far less than the posterior's width is left to go


class Placer:
    """Finds the posterior of any cell's factors. Blocks have all genes, of which `columns` are the embedding's."""

    def __init__(self, w: Gaussian, anchors: np.ndarray, columns: np.ndarray) -> None:
        self._anchors = anchors
        self._steps = CellSteps.of(w, anchors)
        self._rough_steps = self._steps.rough()
        self._information = np.vecdot(self._steps.vectors**2, self._steps.values[:, None])  # the Hessians' diagonals
        self._genes = self._steps.design.predictor
        self._position = np.where(columns, np.cumsum(columns) - 1, len(w.mean)).astype(np.uint32)
        self._log_totals = np.log(np.exp(log_rates(anchors, w.mean)).sum(1))

    def posterior(self, block: sparse.csr_array, log_size: np.ndarray) -> Gaussian:
        """Step each cell, from the anchor under which its counts are likeliest, until it has settled."""
        n_cells = len(log_size)
        n_genes = len(self._genes.mean)
        entries = _keep_columns(block.data, block.indices, block.indptr, self._position, n_genes)
        z = Gaussian.known(np.empty((n_cells, self._anchors.shape[1]), np.float32))
        anchor = np.empty(n_cells, np.intp)
        moving = np.arange(n_cells)
        for number, n_steps in enumerate(_EXACT_STEPS):
            gain = np.empty(len(moving))
            for slab in even_slices(len(moving), _CELLS):
                rows = moving[slab]
                counts = _dense_rows(*entries, rows, n_genes)
                if number == 0:
                    anchor[rows] = self._likeliest_anchor(counts)
                    z.mean[rows], z.var[rows] = self._rough(counts, log_size[rows], anchor[rows])
                step = self._exact(counts, log_size[rows], z.at(rows), anchor[rows], n_steps)
                z.mean[rows], z.var[rows] = step.posterior
                gain[slab] = step.gain
            moving = moving[gain > _SETTLED]
        return z

    def _likeliest_anchor(self, counts: np.ndarray) -> np.ndarray:
        """Score the counts as a multinomial, in which an anchor's log total takes the place of the cell's size."""
        return np.argmax(counts @ self._genes.mean @ cell_terms(self._anchors, -self._log_totals).T, axis=1)

    def _rough(self, counts: np.ndarray, log_size: np.ndarray, anchor: np.ndarray) -> Gaussian:
        start = self._anchors[anchor]
        log_mean = cell_terms(start, log_size) @ self._genes.mean.T
        mean, var = self._rough_steps.take(counts, log_mean, None, start, anchor, _ROUGH_STEPS).posterior
        # That one variance would bias the next step by depth, so the information is shared out as the anchor's is.
        return Gaussian(mean, 1 / (1 + (1 / var - 1) * self._information[anchor]))

    def _exact(self, counts: np.ndarray, log_size: np.ndarray, z: Gaussian, anchor: np.ndarray, n_steps: int) -> Step:
        # A wide posterior raises the expected counts, and the mean moves to make up for it. That would tell shallow
        # cells from deep ones, so they are given part of the information that they lack.
        information = (1 / z.var - 1) * np.exp(_EVENING * np.maximum(-log_size, 0))[:, None]
        cells = Predictor.of_cells(z._replace(var=1 / (1 + information)), log_size)
        log_mean = cells.mean @ self._genes.mean.T
        return self._steps.take(counts, log_mean, cells.var @ self._genes.var.T, z.mean, anchor, n_steps)


def cell_elbo(block: sparse.csr_array, log_size: np.ndarray, z: Gaussian, w: Gaussian, r: np.ndarray) -> np.ndarray:
    """Return each cell's ELBO for genes with these shapes `r`, without the negative binomial coefficients."""
    cells = Predictor.of_cells(z, log_size)
    genes = Predictor.of_genes(w)
    counts = with_values(block, block.data.astype(np.float32))
    r = r.astype(np.float32)
    expected = []
    for rows in even_slices(len(log_size), _CELLS):
        log_mean = cells.mean[rows] @ genes.mean.T
        var = cells.var[rows] @ genes.var.T
        expected.append(expected_log_likelihood(counts[rows].toarray(), log_mean, var, r))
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

"""Newton steps on the ELBO, for a slab of cells or of genes.

Given the genes, each cell is a small regression of its own, and given the cells, so is each gene. Their exact Hessians
would cost most of the fit. So the direction of a step comes from Hessians that similar cells share, through their
anchor, and only its length comes from the exact curvature.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._counts import even_slices, in_threads
from ..._math._elementary import dot, f32, vectorised
from ..._math._predictor import log_rates
from ._likelihood import differentiate, move
from ._state import Gaussian, Predictor

_ANCHORS_IN_TASK = 16  # enough to repay handing them to a thread
_CONJUGATE_STEPS = 8  # for a gene's direction; more change no fit


class Step(NamedTuple):
    """The result, with a row for each cell or gene."""

    posterior: Gaussian
    gain: np.ndarray  # of the last step, in nats


class Design(NamedTuple):
    """The side that is held fixed, in the forms that the steps multiply by."""

    predictor: Predictor
    mean: np.ndarray  # of what multiplies the coefficients that move
    moments: np.ndarray  # its variances, and then its squared means

    @classmethod
    def of(cls, predictor: Predictor, regressors: Gaussian) -> Design:
        return cls(predictor, np.ascontiguousarray(regressors.mean), np.hstack([regressors.var, regressors.mean**2]))


class Curvature(NamedTuple):
    """What is known exactly of the Hessians."""

    of_counts: np.ndarray  # for each entry of the slab
    diagonal: np.ndarray  # what those add to each coefficient's
    precision: np.ndarray  # what the prior and the other side's uncertainty add to it


type Direction = Callable[[np.ndarray, Curvature], np.ndarray]


def newton_steps(
    counts: np.ndarray,
    log_mean: np.ndarray,
    var: np.ndarray | None,
    start: np.ndarray,
    prior_precision: np.ndarray | float,
    design: Design,
    direction_for: Direction,
    n_steps: int = 1,
) -> Step:
    """Improve each row's coefficients from `start`. `log_mean` and `var` are the predictor's there; the first moves."""
    slope = np.empty_like(counts)
    of_counts = np.empty_like(counts)
    differentiate(counts, log_mean, var, slope, of_counts)
    from_uncertainty, diagonal = np.hsplit(of_counts @ design.moments, 2)
    curvature = Curvature(of_counts, diagonal, prior_precision + from_uncertainty)
    mean = start
    for step in range(n_steps):
        if step:
            differentiate(counts, log_mean, var, slope, of_counts)
        gradient = slope @ design.mean - curvature.precision * mean
        direction = direction_for(gradient, curvature)
        rise = np.vecdot(gradient, direction)
        change = np.matmul(direction, design.mean.T, out=slope)
        length = move(log_mean, change, of_counts, rise, np.vecdot(curvature.precision * direction, direction))
        mean = mean + length[:, None] * direction
    return Step(Gaussian(mean, 1 / (curvature.precision + diagonal)), length * rise / 2)


class CellSteps(NamedTuple):
    """What moves cells, given the genes."""

    design: Design
    values: np.ndarray  # anchors × factors: the eigenvalues of each anchor's Hessian, over their mean
    vectors: np.ndarray

    @classmethod
    def of(cls, w: Gaussian, anchors: np.ndarray) -> CellSteps:
        design = Design.of(Predictor.of_genes(w), w.without_intercept())
        log_mean = log_rates(anchors, w.mean)
        curvature = np.empty_like(log_mean)
        differentiate(np.exp(log_mean), log_mean, None, np.empty_like(log_mean), curvature)
        transposed = design.mean.T.copy()

        def decompose(rows: slice) -> tuple[np.ndarray, np.ndarray]:
            return np.linalg.eigh([transposed * weights @ design.mean for weights in curvature[rows]])

        parts = in_threads(decompose, even_slices(len(anchors), _ANCHORS_IN_TASK))
        values, vectors = map(np.concatenate, zip(*parts, strict=True))
        values = np.maximum(values, 1e-12)
        return cls(design, values / values.mean(1, keepdims=True), vectors)

    def rough(self) -> CellSteps:
        """Return steps that give all of a cell's factors one variance, which saves a fifth of the work."""
        means = [part.mean(1) for part in np.hsplit(self.design.moments, 2)]
        return self._replace(design=self.design._replace(moments=np.column_stack(means)))

    def take(
        self,
        counts: np.ndarray,
        log_mean: np.ndarray,
        var: np.ndarray | None,
        z: np.ndarray,
        anchor: np.ndarray,
        n_steps: int,
    ) -> Step:
        """Take steps for a slab of cells."""

        def direction_for(gradient: np.ndarray, curvature: Curvature) -> np.ndarray:
            values = self.values[anchor] * curvature.diagonal.mean(1, keepdims=True)
            values += curvature.precision.mean(1, keepdims=True)
            return _divide_along(gradient, self.vectors, anchor, values)

        return newton_steps(counts, log_mean, var, z, 1.0, self.design, direction_for, n_steps)


class GeneSteps(NamedTuple):
    """What moves genes, given cells that are sorted by their anchor."""

    design: Design
    firsts: np.ndarray  # the first cell of each anchor
    products: np.ndarray  # anchors × flattened matrix: the mean outer product of the anchor's regressors

    @classmethod
    def of(cls, z: Gaussian, log_size: np.ndarray, anchor: np.ndarray) -> GeneSteps:
        design = Design.of(Predictor.of_cells(z, log_size), z.with_constant())
        firsts = np.flatnonzero(np.diff(anchor, prepend=-1))
        regressors = np.split(design.mean, firsts[1:])
        sizes = np.split(np.exp(log_size), firsts[1:])
        products = []
        for members, size in zip(regressors, sizes, strict=True):
            products.append((members.T * size @ members).ravel() / size.sum())
        return cls(design, firsts, np.array(products))

    def take(self, counts: np.ndarray, w: Gaussian, prior_sd: np.ndarray) -> Step:
        """Take a step for a slab of genes, whose `counts` are genes × cells."""

        def direction_for(gradient: np.ndarray, curvature: Curvature) -> np.ndarray:
            hessians = np.add.reduceat(curvature.of_counts, self.firsts, axis=1) @ self.products
            hessians = hessians.reshape(*gradient.shape, -1)
            return _solve(hessians, np.ascontiguousarray(curvature.diagonal), curvature.precision, gradient)

        genes = Predictor.of_genes(w)
        log_mean = genes.mean @ self.design.predictor.mean.T
        var = genes.var @ self.design.predictor.var.T
        return newton_steps(counts, log_mean, var, w.mean, prior_sd**-2, self.design, direction_for)


@vectorised
def _divide_along(gradients: np.ndarray, vectors: np.ndarray, anchor: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Divide each gradient's component along each of its anchor's eigenvectors by the cell's own eigenvalue."""
    size = gradients.shape[1]
    directions = np.empty_like(gradients)
    components = np.empty(size, np.float32)
    for cell in range(len(gradients)):
        basis = vectors[anchor[cell]]
        components[:] = 0
        for i in range(size):
            for k in range(size):
                components[k] += gradients[cell, i] * basis[i, k]
        for k in range(size):
            components[k] /= values[cell, k]
        for i in range(size):
            directions[cell, i] = dot(basis[i], components)
    return directions


@vectorised
def _solve(hessians: np.ndarray, diagonal: np.ndarray, precision: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Scale each Hessian to its exact `diagonal`, add `precision`, and solve by preconditioned conjugate gradients."""
    size = gradients.shape[1]
    solutions = np.zeros_like(gradients)
    scale = np.empty(size, np.float32)
    residual = np.empty(size, np.float32)
    search = np.empty(size, np.float32)
    scaled = np.empty(size, np.float32)
    product = np.empty(size, np.float32)
    for gene in range(len(gradients)):
        for i in range(size):
            scale[i] = np.sqrt(diagonal[gene, i] / (hessians[gene, i, i] + f32(1e-20)))
            residual[i] = gradients[gene, i]
            search[i] = 0
        previous = f32(1)
        for _ in range(_CONJUGATE_STEPS):
            for i in range(size):
                scaled[i] = residual[i] / (diagonal[gene, i] + precision[gene, i])
            remaining = dot(residual, scaled)
            if remaining < f32(1e-12):
                break
            for i in range(size):
                search[i] = scaled[i] + remaining / previous * search[i]
                scaled[i] = scale[i] * search[i]
            for i in range(size):
                product[i] = precision[gene, i] * search[i]
            for i in range(size):
                product[i] += scale[i] * dot(hessians[gene, i], scaled)
            length = remaining / dot(search, product)
            for i in range(size):
                solutions[gene, i] += length * search[i]
                residual[i] -= length * product[i]
            previous = remaining
    return solutions

"""The arrays that the fit, the placing of cells and the stored model pass among them. All are float32."""

from typing import Any, NamedTuple

import numpy as np

# The dispersion while factors are fitted. A gene's own would swallow signals that few genes carry, such as a donor's.
WORKING_DISPERSION = 0.05


class Gaussian(NamedTuple):
    """Independent normal variables."""

    mean: Any
    var: Any

    def at(self, *index: Any) -> "Gaussian":
        return Gaussian(self.mean[index], self.var[index])


class Cells(NamedTuple):
    """What is observed of some cells."""

    counts: np.ndarray  # dense, for the genes that have loadings
    log_size: np.ndarray  # log relative capture
    batch: np.ndarray

    def at(self, rows: Any) -> "Cells":
        return Cells(*(values[rows] for values in self))


class Genes(NamedTuple):
    """The posterior and the prior of the genes that have loadings."""

    w: Gaussian  # genes × (1 + factors); the first column is the intercept
    b: Gaussian | None  # genes × batches
    r: np.ndarray
    w_prior_sd: np.ndarray
    b_prior_sd: Any

    @classmethod
    def known(cls, w: Gaussian, b: np.ndarray | None, b_prior_sd: float = 1.0) -> "Genes":
        """Describe fitted genes, for placing cells."""
        bias = None if b is None else Gaussian(b, np.full_like(b, TINY))
        return cls(w, bias, np.full(len(w.mean), 1 / WORKING_DISPERSION, "f"), np.ones_like(w.mean), b_prior_sd)


TINY = np.float32(1e-8)  # the variance of what is known

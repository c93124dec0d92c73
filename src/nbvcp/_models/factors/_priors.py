"""The prior of the genes' coefficients, whose scales are estimated."""

from typing import NamedTuple

import numpy as np

from ._state import Gaussian

_INTERCEPT_SD = 10.0  # wider than any range of expression
_FIRST_SD = 0.5  # of a loading, until the first estimate
_GENE_FREEDOM = 2  # degrees of freedom of a gene's scale: so heavy a tail lets a marker have large loadings


class LoadingPrior(NamedTuple):
    """A loading's variance is its gene's scale times its factor's, so spare factors fade."""

    gene_scale: np.ndarray
    factor_scale: np.ndarray

    @classmethod
    def first(cls, n_genes: int, n_factors: int) -> LoadingPrior:
        return cls(np.ones(n_genes), np.full(n_factors, _FIRST_SD**2))

    @property
    def sd(self) -> np.ndarray:
        """Genes × (1 + factors), with the intercept first."""
        of_loadings = np.sqrt(np.outer(self.gene_scale, self.factor_scale))
        return np.insert(of_loadings, 0, _INTERCEPT_SD, axis=1).astype(np.float32)

    def updated(self, w: Gaussian) -> LoadingPrior:
        """Estimate the factors' scales, and then the genes'."""
        factor_scale = (_squares(w) / self.gene_scale[:, None]).mean(0)
        return self._replace(factor_scale=factor_scale).with_genes_of(w)

    def with_genes_of(self, w: Gaussian) -> LoadingPrior:
        """Estimate the genes' scales alone."""
        evidence = (_squares(w) / self.factor_scale).sum(1)
        return self._replace(gene_scale=(_GENE_FREEDOM + evidence) / (_GENE_FREEDOM + len(self.factor_scale)))


def _squares(w: Gaussian) -> np.ndarray:
    loadings = w.without_intercept()
    return loadings.mean**2 + loadings.var

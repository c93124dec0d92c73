"""The fitted model with a `p` or a gate for each gene."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import stats
from scipy.special import expit

from ..._base._fields import reported, stored
from ..._counts import PairIndex, Statistics, Summary
from ..._math._distribution import CountDistribution, beta_with, log_coefficient, logit_normal_location
from .._dispersion import Own, own_parameters
from .._interface import Labels, Marginal, Problem
from .._proportional import Proportional
from ._cells import place_cells
from ._covariance import LOG_MEAN, LOGIT_GATE, LOGIT_P

_MEASURED_LOGIT_VARIANCE = 0.1  # a gate's odds are then known within a factor of two


@dataclass(frozen=True, kw_only=True)
class Genewise(Proportional):
    """Counts are zero with probability gate[gene], and otherwise NB(r[gene], θ[cell, gene])."""

    p: np.ndarray = stored("var")
    p_sd: np.ndarray = stored("var")
    gate: np.ndarray = stored("var", optional=True)
    gate_sd: np.ndarray = stored("var", optional=True)
    covariance: np.ndarray = stored("varm")  # 3 × 3, flattened

    @reported("uns", "p")
    def typical_p(self) -> float:
        return float(np.nanmedian(self.p))

    @reported("uns", "p_sd")
    def typical_p_sd(self) -> float:
        return float(np.nanmedian(self.p_sd) if self.params["shared_p"] else np.nanstd(self.p))

    @reported("var", optional=True)
    def gate_identified(self) -> np.ndarray | None:
        if self.gate is None:
            return None
        narrowed = self.gate_sd < stats.beta.std(*self.params["priors"]["gate"]) / 2
        # A large gate counts as measured by its odds, although its own spread is wide.
        odds_known = self._covariance[:, LOGIT_GATE, LOGIT_GATE] < _MEASURED_LOGIT_VARIANCE
        return narrowed | odds_known

    @property
    def _covariance(self) -> np.ndarray:
        return self.covariance.reshape(-1, 3, 3)

    @classmethod
    def fit(cls, problem: Problem) -> Self:
        from ._inference import fit_genes  # it imports JAX, which a stored fit does not need

        statistics = problem.statistics.with_remainder(problem.totals)
        fields, prior, guess = fit_genes(statistics, problem)
        fit = cls(capture_prior=prior, mean_capture=1.0, prior_scale=1.0).changed(**fields)
        genes = fit._genes()
        cells = place_cells(statistics, genes, prior, guess)
        fit = fit.with_capture(cells.capture, cells.cv).changed(
            mass=cells.mass,
            r_total=float(np.nansum(fit.r)),
            expected_total=np.nansum(genes.mean, keepdims=True),
        )
        fit = fit.subset(genes=slice(len(problem.statistics.mask)))  # without the remainder

        by_group = own_parameters(problem.statistics, problem.totals, cells.capture, problem.above_floor)
        own = Own(*(table[:, 0] for table in by_group))
        if problem.plan.zero_inflated and not problem.plan.shared_p:  # then `r` is the gene's own, beside its gate
            own = own._replace(dispersion=1 / fit.r, dispersion_sd=fit.r_sd / fit.r**2)
        return fit.changed(**own._asdict())

    def _genes(self) -> CountDistribution:
        """Return each gene's distribution at a capture of 1 on the prior's scale."""
        gate = np.zeros_like(self.r) if self.gate is None else self.gate
        return CountDistribution(self.r, self.theta / self.prior_scale, gate)

    def place(self, statistics: Statistics, totals: np.ndarray, labels: Labels) -> Self:
        cells = place_cells(statistics, self._genes(), self.capture_prior)
        mass = cells.mass / np.nansum(self.share)  # scaled up for the genes that the new cells lack
        return self.with_capture(cells.capture / self.prior_scale, cells.cv).changed(mass=mass)

    def distribution(self, cell: np.ndarray, gene: np.ndarray) -> CountDistribution:
        counts = CountDistribution(self.r[gene], self.relative_capture[cell] * self.theta[gene])
        return counts if self.gate is None else counts._replace(gate=self.gate[gene])

    def rates(self) -> CountDistribution:
        rates = super().rates()
        return rates if self.gate is None else CountDistribution(rates.r, rates.theta / (1 - self.gate), self.gate)

    def log_predictive(self, statistics: Statistics, labels: Labels) -> np.ndarray:
        genes = self._genes()
        # The terms that do not depend on capture are tabulated for each pair of a gene and a count.
        pairs = PairIndex(statistics.histogram, len(self.r))
        r, odds, gate = (values[pairs.gene] for values in genes)
        table = np.nan_to_num(log_coefficient(pairs.value, r) + pairs.value * np.log(odds) + np.log1p(-gate))
        of_pairs = statistics.reduce(lambda block: Summary({"sum": pairs.indicators(block) @ table}, {})).cells["sum"]
        prior = self.population_prior()
        cells = place_cells(statistics, genes, None if prior is None else prior[:, 0])
        return of_pairs + cells.log_evidence

    def draws(self, n_draws: int, rng: np.random.Generator) -> Iterator[Self]:
        covariance = self._covariance
        cholesky = np.linalg.cholesky(covariance + 1e-14 * np.eye(3))  # an absent gate has no variance
        median_of_mean = self._genes().mean * self.prior_scale * np.exp(-covariance[:, LOG_MEAN, LOG_MEAN] / 2)
        if self.gate is not None:
            logit_gate = logit_normal_location(self.gate, np.sqrt(covariance[:, LOGIT_GATE, LOGIT_GATE]))
        for _ in range(n_draws):
            noise = rng.standard_normal((len(self.r), 3))
            if self.params["shared_p"]:
                noise[:, LOGIT_P] = noise[0, LOGIT_P]
            deviation = np.einsum("gij,gj->ig", cholesky, noise)
            theta = self.theta * np.exp(deviation[LOGIT_P])
            r = median_of_mean * np.exp(deviation[LOG_MEAN]) / theta
            gate = None
            if self.gate is not None:
                gate = expit(logit_gate + deviation[LOGIT_GATE])
                r /= 1 - gate
            yield self.with_drawn_capture(rng).changed(r=r, p=theta / (theta + self.mean_capture), gate=gate)

    def n_parameters(self) -> int:
        n_genes = int(self.fitted.sum())
        n_p = 1 if self.params["shared_p"] else n_genes
        n_gates = 0 if self.gate is None else n_genes
        of_capture = 0 if self.capture_prior is None else 1
        return n_genes + n_p + n_gates + of_capture

    def compositions(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        genes = self._genes()
        fraction = genes.mean * self.prior_scale / self.expected_total[0]
        concentration = genes.r * (1 - genes.gate) / (1 + genes.gate * genes.r)  # of a Gamma with the same variance
        return {"": (fraction, concentration)}

    def variables(self) -> dict[str, tuple[Any, dict[str, Any]]]:
        variables = super().variables()
        if self.gate is not None:
            variables["gate"] = (self.gate, {"gene": None})
        if self.params["shared_p"]:
            variables["p"] = (self.p[0], {})
        return variables

    def marginals(self) -> Iterator[Marginal]:
        if self.params["shared_p"]:
            yield self.marginal_of_shared_p()
        for gene, (r, sd) in enumerate(zip(self.r, self.r_sd, strict=True)):
            yield self.marginal_of_r(gene, {"": stats.lognorm(sd / r, scale=r)})
            if not self.params["shared_p"]:
                yield Marginal("p", {"": beta_with(self.p[gene], self.p_sd[gene])}, None, gene=gene)
            if self.gate is not None:
                prior = stats.beta(*self.params["priors"]["gate"])
                yield Marginal("gate", {"": beta_with(self.gate[gene], self.gate_sd[gene])}, prior.pdf, gene=gene)
        yield from self.marginals_of_capture()

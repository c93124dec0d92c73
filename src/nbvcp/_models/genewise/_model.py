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

_MEASURED_LOGIT_VARIANCE = 0.1  # a gate's odds are then known within a factor of two


@dataclass(frozen=True, kw_only=True)
class Genewise(Proportional):
    """Counts are zero with probability gate[gene], and otherwise NB(r[gene], θ[cell, gene])."""

    p: Any = stored("var")
    p_sd: Any = stored("var")
    gate: np.ndarray = stored("var", optional=True)
    gate_sd: np.ndarray = stored("var", optional=True)
    covariance: np.ndarray = stored("varm")  # 3 × 3, flattened: of log mean, logit p and logit gate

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
        # On the logit scale too, so that a large gate counts as measured although its spread is wide.
        narrowed = self.gate_sd < stats.beta.std(*self.params["priors"]["gate"]) / 2
        return narrowed | (self.covariance[:, -1] < _MEASURED_LOGIT_VARIANCE)

    @classmethod
    def fit(cls, problem: Problem) -> Self:
        from ._inference import fit_genes

        statistics = problem.statistics.with_remainder(problem.totals)
        genes, prior, guess = fit_genes(statistics, problem)
        fit = cls(**genes, capture_prior=prior, mean_capture=1.0, prior_scale=1.0)
        cells, mean = place_cells(statistics, fit._genes(), prior, guess), fit._genes().mean
        fit = fit.with_capture(cells.capture, cells.cv).changed(
            mass=cells.mass,
            r_total=float(np.nansum(fit.r)),
            expected_total=np.nansum(mean, keepdims=True),
        )
        fit = fit.subset(genes=slice(len(problem.statistics.mask)))
        own = Own(
            *(table[:, 0] for table in own_parameters(problem.statistics, problem.totals, cells.capture, problem.real))
        )
        if problem.plan.zero_inflated and not problem.plan.shared_p:  # then `r` is the gene's own, beside its gate
            own = own._replace(dispersion=1 / fit.r, dispersion_sd=fit.r_sd / fit.r**2)
        return fit.changed(**own._asdict())

    def _genes(self) -> CountDistribution:
        """Return each gene's distribution at a capture of 1 on the prior's scale."""
        return CountDistribution(self.r, self.theta / self.prior_scale, 0 * self.r if self.gate is None else self.gate)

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
        genes, pairs, prior = self._genes(), PairIndex(statistics.histogram, len(self.r)), self.population_prior()
        r, odds, gate = (values[pairs.gene] for values in genes)
        table = np.nan_to_num(log_coefficient(pairs.value, r) + pairs.value * np.log(odds) + np.log1p(-gate))
        of_pairs = statistics.reduce(lambda block: Summary({"sum": pairs.indicators(block) @ table}, {})).cells["sum"]
        return of_pairs + place_cells(statistics, genes, None if prior is None else prior[:, 0]).log_evidence

    def draws(self, n_draws: int, rng: np.random.Generator) -> Iterator[Self]:
        covariance = self.covariance.reshape(-1, 3, 3)
        cholesky = np.linalg.cholesky(covariance + 1e-14 * np.eye(3))  # an absent gate has no variance
        median = self._genes().mean * self.prior_scale * np.exp(-covariance[:, 0, 0] / 2)
        location = None if self.gate is None else logit_normal_location(self.gate, np.sqrt(covariance[:, 2, 2]))
        for _ in range(n_draws):
            noise = rng.standard_normal((len(self.r), 3))
            noise[:, 1] = noise[0, 1] if self.params["shared_p"] else noise[:, 1]
            of_mean, of_odds, of_gate = np.einsum("gij,gj->ig", cholesky, noise)
            theta, gate = self.theta * np.exp(of_odds), None if location is None else expit(location + of_gate)
            r = median * np.exp(of_mean) / theta / (1 if gate is None else 1 - gate)
            yield self.with_drawn_capture(rng).changed(r=r, p=theta / (theta + self.mean_capture), gate=gate)

    def n_parameters(self) -> int:
        shared_p, per_gene = self.params["shared_p"], 2 + (self.gate is not None)
        return int((per_gene - shared_p) * self.fitted.sum() + shared_p + (self.capture_prior is not None))

    def compositions(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        r, _, gate = genes = self._genes()
        return {"": (genes.mean * self.prior_scale / self.expected_total[0], r * (1 - gate) / (1 + gate * r))}

    def variables(self) -> dict[str, tuple[Any, dict[str, Any]]]:
        gate = {} if self.gate is None else {"gate": (self.gate, {"gene": None})}
        return super().variables() | gate | ({"p": (self.p[0], {})} if self.params["shared_p"] else {})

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
        yield from super().marginals()

"""The default model, and the same with an `r` for each known or latent group."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import stats

from ..._base import _messages as messages
from ..._base._fields import stored
from ..._base._memory import require_memory
from ..._counts import Statistics
from ..._math._distribution import CountDistribution
from .._dispersion import Own, own_parameters
from .._interface import Labels, Marginal, Problem
from .._proportional import Proportional
from ._memberships import assign
from ._totals import Solution, capture_from_totals

_BYTES_PER_PARAMETER = 300  # of `r` in one group, while fitting
_LEAST_OWN_SHARE = 0.01  # of the variance of `r`, where rounding would give all of it to the shared factor


@dataclass(frozen=True, kw_only=True)
class SharedP(Proportional):
    """The default model: counts are NB(r[gene], θ[cell])."""

    group_weights: np.ndarray = stored("uns")  # the groups' shares of the cells
    group_capture: np.ndarray = stored("uns")  # their mean relative capture

    @classmethod
    def fit(cls, problem: Problem) -> Self:
        from ._inference import fit_groups

        codes, names = problem.labels
        require_memory(
            _BYTES_PER_PARAMETER * len(names) * problem.statistics.mask.sum(), "The fit", "Use fewer groups."
        )
        solution, _ = fit_groups(problem.statistics.with_remainder(problem.totals), codes, len(names), problem)
        weights = np.bincount(codes[problem.real], minlength=len(names)) / problem.real.sum()
        return cls._from(problem, solution, weights, problem.labels)

    @classmethod
    def _from(cls, problem: Problem, solution: Solution, weights: np.ndarray, labels: Labels) -> Self:
        (statistics, totals, real), codes, n_groups = problem[:3], labels.codes, len(weights)
        odds, r_total, n_genes = solution.odds, np.nansum(solution.r, 0), len(statistics.mask)
        capture, cv = capture_from_totals(totals, codes, solution)
        counted = real | (np.bincount(codes, real) == 0)[codes]  # a group of barcodes is described by those
        group_capture = np.bincount(codes[counted], capture[counted], n_groups) / np.bincount(codes[counted])
        fit = cls(
            p=odds / (1 + odds),
            p_sd=solution.log_odds_sd * odds / (1 + odds) ** 2,
            r_total=r_total,
            expected_total=odds * r_total,
            group_weights=weights,
            group_capture=group_capture / capture[real].mean(),
            capture_prior=solution.capture_prior,
            mean_capture=1.0,
            prior_scale=1.0,
        )
        fit = fit._with_r(solution.r[:n_genes], solution.r_sd[:n_genes])._with_cells(capture, cv, totals, labels)
        return fit._with_own(
            own_parameters(statistics, totals, capture, counted, codes), np.bincount(codes, real) / real.sum()
        )

    def _with_r(self, r: np.ndarray, r_sd: np.ndarray) -> Self:
        """Take genes × groups tables, and average them over the groups by their real cells."""
        return self.changed(r=r @ self.group_weights, r_sd=np.sqrt(r_sd**2 @ self.group_weights**2))

    def _with_own(self, own: Own, shares: np.ndarray) -> Self:
        """Likewise. A group's dispersion counts by its molecules, since it matters where the gene is expressed."""
        weights = (own.mean + 1e-12) * shares
        weights /= weights.sum(1, keepdims=True)
        dispersion = np.exp((weights * np.log(own.dispersion)).sum(1))
        sd = dispersion * np.linalg.norm(weights * own.dispersion_sd / own.dispersion, axis=1)
        return self.changed(mean=own.mean @ shares, dispersion=dispersion, dispersion_sd=sd)

    def _with_cells(self, capture: np.ndarray, cv: np.ndarray, totals: np.ndarray, labels: Labels) -> Self:
        """Take capture at the scale of its prior."""
        fit = self.with_capture(capture / self.prior_scale, cv)
        theta, r_total = fit.relative_capture * self.theta, np.atleast_1d(self.r_total)
        mass = (r_total[labels.codes] + totals) * theta / (1 + theta)
        return fit.changed(mass=mass, r_total=r_total if len(r_total) > 1 else float(r_total[0]))

    def _tables(self) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """Return `r` and its deviation as genes × groups, and the groups' names."""
        return self.r[:, None], self.r_sd[:, None], [""]

    def _solution(self) -> Solution:
        log_odds_sd = self.p_sd / (self.p * (1 - self.p))
        return Solution(*self._tables()[:2], self.theta / self.prior_scale, log_odds_sd, self.capture_prior)

    def place(self, statistics: Statistics, totals: np.ndarray, labels: Labels) -> Self:
        return self._with_cells(*capture_from_totals(statistics.totals, labels.codes, self._solution()), totals, labels)

    def distribution(self, cell: np.ndarray, gene: np.ndarray) -> CountDistribution:
        return CountDistribution(self.r[gene], self.relative_capture[cell] * self.theta)

    def log_predictive(self, statistics: Statistics, labels: Labels) -> np.ndarray:
        solution = self._solution()._replace(capture_prior=self.population_prior(len(self.group_weights)))
        return assign(statistics, solution, self.group_weights).log_predictive

    def draws(self, n_draws: int, rng: np.random.Generator) -> Iterator[Self]:
        # All r share one uncertain factor, and fall as θ rises. The rest of each r's variance is its own.
        r, r_sd, _, log_odds_sd, _ = self._solution()
        own = np.maximum((r_sd / r) ** 2 - log_odds_sd**2, _LEAST_OWN_SHARE * (r_sd / r) ** 2)
        for factor in rng.lognormal(0, log_odds_sd, n_draws):
            drawn = self._with_r(rng.gamma(1 / own, r * own) / factor, r_sd).with_drawn_capture(rng)
            yield drawn.changed(p=self.p * factor / (1 - self.p + self.p * factor))

    def n_parameters(self) -> int:
        return len(self.group_weights) * (int(self.fitted.sum()) + 1 + (self.capture_prior is not None))

    def compositions(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        r, _, names = self._tables()
        return {name: (r[:, k] * self.theta / self.expected_total[k], r[:, k]) for k, name in enumerate(names)}

    def marginals(self) -> Iterator[Marginal]:
        yield self.marginal_of_shared_p()
        r, r_sd, names = self._tables()
        for gene in range(len(r)):
            of_groups = zip(names, r[gene], r_sd[gene], strict=True)
            yield self.marginal_of_r(gene, {k: stats.gamma((r / sd) ** 2, scale=sd**2 / r) for k, r, sd in of_groups})
        yield from super().marginals()


@dataclass(frozen=True, kw_only=True)
class Groups(SharedP):
    """Each known group has its own `r`."""

    group: pd.Categorical = stored("obs", among="groups")
    groups: np.ndarray = stored("uns")
    group_r: np.ndarray = stored("varm", "{key}_r")
    group_r_sd: np.ndarray = stored("varm", "{key}_r_sd")
    group_mean: np.ndarray = stored("varm", "{key}_mean")
    group_dispersion: np.ndarray = stored("varm", "{key}_dispersion")
    group_dispersion_sd: np.ndarray = stored("varm", "{key}_dispersion_sd")

    @property
    def kinds(self) -> np.ndarray:
        return self.group.codes.astype(np.int64)

    def _with_r(self, r: np.ndarray, r_sd: np.ndarray) -> Self:
        return super()._with_r(r, r_sd).changed(group_r=r, group_r_sd=r_sd)

    def _with_own(self, own: Own, shares: np.ndarray) -> Self:
        return (
            super()._with_own(own, shares).changed(**{f"group_{name}": table for name, table in own._asdict().items()})
        )

    def rates(self) -> CountDistribution:
        kinds, odds = self.kinds, self.group_mean * self.group_dispersion / self.group_capture
        return CountDistribution(1 / self.group_dispersion.T[kinds], self.relative_capture[:, None] * odds.T[kinds])

    def _with_cells(self, capture: np.ndarray, cv: np.ndarray, totals: np.ndarray, labels: Labels) -> Self:
        group, groups = pd.Categorical.from_codes(*labels), np.array(labels.names, dtype=object)
        return super()._with_cells(capture, cv, totals, labels).changed(group=group, groups=groups)

    def _tables(self) -> tuple[np.ndarray, np.ndarray, list[str]]:
        return self.group_r, self.group_r_sd, list(self.groups)

    def place(self, statistics: Statistics, totals: np.ndarray, labels: Labels) -> Self:
        if labels.names == [""]:
            raise KeyError(
                f"The new cells need the column `obs[{self.params['groupby']!r}]`, by which the fit is grouped."
            )
        return super().place(statistics, totals, Labels(labels.among(self.groups, "groups"), list(self.groups)))

    def distribution(self, cell: np.ndarray, gene: np.ndarray) -> CountDistribution:
        return super().distribution(cell, gene)._replace(r=self.group_r[gene, self.kinds[cell]])

    def variables(self) -> dict[str, tuple[Any, dict[str, Any]]]:
        return super().variables() | {"r": (self.group_r, {"gene": None, "group": list(self.groups)})}


@dataclass(frozen=True, kw_only=True)
class Mixture(Groups):
    """The groups are latent. Each cell is described by its most probable one."""

    group: pd.Categorical = stored("obs", "{key}_component", among="groups")
    membership: np.ndarray = stored("obsm")

    @classmethod
    def fit(cls, problem: Problem) -> Self:
        from ._inference import fit_mixture

        statistics, real = problem.statistics.with_remainder(problem.totals), problem.real
        solution, weights, membership = fit_mixture(statistics, problem)
        # Dropping a component can move a few cells, and so empty another.
        kept = np.ones(len(weights), dtype=bool)
        while True:
            solution = solution._replace(r=solution.r[:, kept], r_sd=solution.r_sd[:, kept])
            weights = (sizes := membership[real][:, kept].sum(0, dtype=float) + 1e-9) / sizes.sum()
            membership = assign(statistics, solution, weights).membership
            if (kept := np.isin(np.arange(len(weights)), membership[real].argmax(1))).all():
                break
        if len(weights) < (problem.plan.n_components or 1):
            messages.info(
                f"    {len(weights)} of the {problem.plan.n_components} components are left; the others were empty"
            )
        labels = Labels(membership.argmax(1), [str(k) for k in range(len(weights))])
        return cls._from(problem, solution, weights, labels).changed(membership=membership)

    def place(self, statistics: Statistics, totals: np.ndarray, labels: Labels) -> Self:
        membership = assign(statistics, self._solution(), self.group_weights).membership
        labels = Labels(membership.argmax(1), list(self.groups))
        return super().place(statistics, totals, labels).changed(membership=membership)

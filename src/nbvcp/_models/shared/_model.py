"""The default model, and the same with an `r` for each known or latent group."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import stats
from scipy.stats.distributions import rv_frozen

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
_LEAST_OWN_SHARE = 0.01  # of the variance of `r`, where rounding would give all of it to the odds of `p`
_TRACE = 1e-12  # of a molecule, so that a gene that has none weighs its groups by their cells
_TRACE_OF_A_CELL = 1e-9  # so that an empty component's weight has a logarithm


class _RTables(NamedTuple):
    """The posterior of `r` in each group."""

    r: np.ndarray  # genes × groups
    r_sd: np.ndarray
    names: list[str]  # of the groups


@dataclass(frozen=True, kw_only=True)
class SharedP(Proportional):
    """The default model: counts are NB(r[gene], θ[cell])."""

    group_weights: np.ndarray = stored("uns")  # the groups' shares of the cells
    group_capture: np.ndarray = stored("uns")  # their mean relative capture

    @classmethod
    def fit(cls, problem: Problem) -> Self:
        from ._inference import fit_groups

        codes, names = problem.labels
        n_parameters = len(names) * problem.statistics.mask.sum()
        require_memory(_BYTES_PER_PARAMETER * n_parameters, "The fit", "Use fewer groups.")
        solution = fit_groups(problem.statistics.with_remainder(problem.totals), codes, len(names), problem)
        weights = np.bincount(codes[problem.above_floor], minlength=len(names)) / problem.above_floor.sum()
        return cls._from(problem, solution, weights, problem.labels)

    @classmethod
    def _from(cls, problem: Problem, solution: Solution, weights: np.ndarray, labels: Labels) -> Self:
        """Complete the genes' posterior with the cells' capture, and with the genes' own dispersions."""
        group = labels.codes
        above_floor = problem.above_floor
        group_sizes = np.bincount(group, above_floor)
        counted = above_floor | (group_sizes == 0)[group]  # a group of barcodes is described by those
        capture, cv = capture_from_totals(problem.totals, group, solution)
        group_capture = np.bincount(group[counted], capture[counted], len(weights)) / np.bincount(group[counted])

        odds = solution.odds
        fit = cls(
            p=odds / (1 + odds),
            p_sd=solution.log_odds_sd * odds / (1 + odds) ** 2,
            r_total=solution.r_total,
            expected_total=odds * solution.r_total,
            group_weights=weights,
            group_capture=group_capture / capture[above_floor].mean(),
            capture_prior=solution.capture_prior,
            mean_capture=1.0,
            prior_scale=1.0,
        )
        n_genes = len(problem.statistics.mask)  # without the remainder
        fit = fit._with_r(solution.r[:n_genes], solution.r_sd[:n_genes])
        fit = fit._with_cells(capture, cv, problem.totals, labels)
        own = own_parameters(problem.statistics, problem.totals, capture, counted, group)
        return fit._with_own(own, shares=group_sizes / above_floor.sum())

    def _with_r(self, r: np.ndarray, r_sd: np.ndarray) -> Self:
        """Take genes × groups tables, and average them over the groups by their cells above the floor."""
        return self.changed(r=r @ self.group_weights, r_sd=np.sqrt(r_sd**2 @ self.group_weights**2))

    def _with_own(self, own: Own, shares: np.ndarray) -> Self:
        """Likewise. A group's dispersion counts by its molecules, since it matters where the gene is expressed."""
        weights = (own.mean + _TRACE) * shares
        weights /= weights.sum(1, keepdims=True)
        dispersion = np.exp((weights * np.log(own.dispersion)).sum(1))
        relative_sd = np.linalg.norm(weights * own.dispersion_sd / own.dispersion, axis=1)
        return self.changed(mean=own.mean @ shares, dispersion=dispersion, dispersion_sd=dispersion * relative_sd)

    def _with_cells(self, capture: np.ndarray, cv: np.ndarray, totals: np.ndarray, labels: Labels) -> Self:
        """Take capture at the scale of its prior."""
        fit = self.with_capture(capture / self.prior_scale, cv)
        theta = fit.relative_capture * self.theta
        r_total = np.atleast_1d(self.r_total)
        mass = (r_total[labels.codes] + totals) * theta / (1 + theta)
        return fit.changed(mass=mass, r_total=r_total if len(r_total) > 1 else float(r_total[0]))

    def _tables(self) -> _RTables:
        return _RTables(self.r[:, None], self.r_sd[:, None], [""])

    def _solution(self) -> Solution:
        r, r_sd, _ = self._tables()
        log_odds_sd = self.p_sd / (self.p * (1 - self.p))
        return Solution(r, r_sd, self.theta / self.prior_scale, log_odds_sd, self.capture_prior)

    def place(self, statistics: Statistics, totals: np.ndarray, labels: Labels) -> Self:
        capture, cv = capture_from_totals(statistics.totals, labels.codes, self._solution())
        return self._with_cells(capture, cv, totals, labels)

    def distribution(self, cell: np.ndarray, gene: np.ndarray) -> CountDistribution:
        return CountDistribution(self.r[gene], self.relative_capture[cell] * self.theta)

    def log_predictive(self, statistics: Statistics, labels: Labels) -> np.ndarray:
        prior = self.population_prior(len(self.group_weights))
        solution = self._solution()._replace(capture_prior=prior)
        return assign(statistics, solution, self.group_weights).log_predictive

    def draws(self, n_draws: int, rng: np.random.Generator) -> Iterator[Self]:
        # All r fall together as the odds of p rise. The rest of each r's variance is its own.
        r, r_sd, _, log_odds_sd, _ = self._solution()
        squared_cv = (r_sd / r) ** 2
        own_squared_cv = np.maximum(squared_cv - log_odds_sd**2, _LEAST_OWN_SHARE * squared_cv)
        for odds_ratio in rng.lognormal(0, log_odds_sd, n_draws):
            drawn_r = rng.gamma(1 / own_squared_cv, r * own_squared_cv) / odds_ratio
            drawn_p = self.p * odds_ratio / (1 - self.p + self.p * odds_ratio)
            yield self._with_r(drawn_r, r_sd).with_drawn_capture(rng).changed(p=drawn_p)

    def n_parameters(self) -> int:
        per_group = int(self.fitted.sum()) + 1  # each gene's r, and the mean total
        if self.capture_prior is not None:
            per_group += 1  # the spread of capture
        return len(self.group_weights) * per_group

    def compositions(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        r, _, names = self._tables()
        mean_fraction = r * self.theta / self.expected_total
        return {name: (mean_fraction[:, k], r[:, k]) for k, name in enumerate(names)}

    def marginals(self) -> Iterator[Marginal]:
        yield self.marginal_of_shared_p()
        r, r_sd, names = self._tables()
        for gene in range(len(r)):
            posteriors = {name: _gamma_with(r[gene, k], r_sd[gene, k]) for k, name in enumerate(names)}
            yield self.marginal_of_r(gene, posteriors)
        yield from self.marginals_of_capture()


def _gamma_with(mean: float, sd: float) -> rv_frozen:
    return stats.gamma((mean / sd) ** 2, scale=sd**2 / mean)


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
        fit = super()._with_own(own, shares)
        return fit.changed(group_mean=own.mean, group_dispersion=own.dispersion, group_dispersion_sd=own.dispersion_sd)

    def rates(self) -> CountDistribution:
        kinds = self.kinds
        odds = self.group_mean * self.group_dispersion / self.group_capture  # genes × groups
        return CountDistribution(1 / self.group_dispersion.T[kinds], self.relative_capture[:, None] * odds.T[kinds])

    def _with_cells(self, capture: np.ndarray, cv: np.ndarray, totals: np.ndarray, labels: Labels) -> Self:
        fit = super()._with_cells(capture, cv, totals, labels)
        group = pd.Categorical.from_codes(labels.codes, labels.names)
        return fit.changed(group=group, groups=np.array(labels.names, dtype=object))

    def _tables(self) -> _RTables:
        return _RTables(self.group_r, self.group_r_sd, list(self.groups))

    def place(self, statistics: Statistics, totals: np.ndarray, labels: Labels) -> Self:
        if labels.names == [""]:
            raise KeyError(
                f"The new cells need the column `obs[{self.params['groupby']!r}]`, by which the fit is grouped."
            )
        among_fitted = Labels(labels.among(self.groups, "groups"), list(self.groups))
        return super().place(statistics, totals, among_fitted)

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

        statistics = problem.statistics.with_remainder(problem.totals)
        above_floor = problem.above_floor
        solution, membership = fit_mixture(statistics, problem)
        n_asked = membership.shape[1]

        # Drop the components that are no cell's most probable. That can move a few cells, and so empty another.
        kept = np.ones(n_asked, dtype=bool)
        while True:
            solution = solution._replace(r=solution.r[:, kept], r_sd=solution.r_sd[:, kept])
            sizes = membership[above_floor][:, kept].sum(0, dtype=float) + _TRACE_OF_A_CELL
            weights = sizes / sizes.sum()
            membership = assign(statistics, solution, weights).membership
            kept = np.isin(np.arange(len(weights)), membership[above_floor].argmax(1))
            if kept.all():
                break
        n_left = len(weights)
        if n_left < n_asked:
            messages.info(f"    {n_left} of the {n_asked} components are left; the others were empty")
        labels = Labels(membership.argmax(1), [str(k) for k in range(n_left)])
        return cls._from(problem, solution, weights, labels).changed(membership=membership)

    def place(self, statistics: Statistics, totals: np.ndarray, labels: Labels) -> Self:
        membership = assign(statistics, self._solution(), self.group_weights).membership
        labels = Labels(membership.argmax(1), list(self.groups))
        return super().place(statistics, totals, labels).changed(membership=membership)

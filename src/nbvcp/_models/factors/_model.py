"""The fitted factor model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse, stats

from ..._base import _messages as messages
from ..._base._fields import reported, spread, stored
from ..._counts import Statistics, Summary, even_slices, per_entry, rounded_up, with_values
from ..._math._chebyshev import Chebyshev
from ..._math._distribution import CountDistribution, log_coefficient
from ..._svi import import_jax
from .._dispersion import own_parameters
from .._interface import Fit, Labels, Marginal, Problem, StandIns
from .._proportional import interpolated
from ._embedding import Embedding
from ._selection import select
from ._state import Cells, Gaussian, Genes

_SAMPLE, _PER_BATCH = 10_000, 40  # cells that the loadings are fitted on
_PSEUDO_COUNT = 0.1  # keeps the capture of an empty cell, and the mean of an unseen gene, above 0
_CELLS_AT_ONCE = 2048  # whose dense counts are held


@dataclass(frozen=True, kw_only=True)
class Factors(Fit):
    """Counts are negative binomial, with the mean capture × exp(intercept + factors · loadings + bias)."""

    coordinates: np.ndarray = stored("obsm", "X_{key}")
    uncertainty: np.ndarray = stored("obs")
    factors: np.ndarray = stored("obsm")
    factors_sd: np.ndarray = stored("obsm")
    batch: pd.Categorical = stored("obs", optional=True, among="batches")
    intercept: np.ndarray = stored("var")
    intercept_sd: np.ndarray = stored("var")
    loadings: np.ndarray = stored("varm")
    loadings_sd: np.ndarray = stored("varm")
    batch_bias: np.ndarray | None = stored("varm", optional=True)
    batches: np.ndarray | None = stored("uns", optional=True)
    bias_sd: float = stored("uns")  # of the prior on a batch's bias
    strength: np.ndarray = stored("uns")  # the variance of each coordinate
    mean_total: float = stored("uns")
    embedding: dict[str, np.ndarray] = stored("uns")

    @reported("var")
    def has_loadings(self) -> np.ndarray:
        return self.loadings_sd[:, 0] > 0

    @classmethod
    def fit(cls, problem: Problem) -> Self:
        from ._inference import fit_sample, unexplained_dispersions

        statistics, totals, real, (codes, names), plan, optimiser, rng = problem
        mean_total = float(totals[real].mean() + _PSEUDO_COUNT)
        size = (totals + _PSEUDO_COUNT) / mean_total
        mean, dispersion, dispersion_sd = (table[:, 0] for table in own_parameters(statistics, totals, size, real))
        rows, columns = select(statistics.counts, size, real, mean, _SAMPLE + _PER_BATCH * (len(names) - 1), rng)
        n_factors = _affordable(plan.n_factors or 1, len(rows), len(columns))
        block = rounded_up(statistics.counts.take(rows, columns))
        cells = _cells(block, size[rows], codes[rows])
        z, genes, signal = solution = fit_sample(block, cells, totals[rows], (n_factors, len(names)), optimiser)
        _, dispersion[columns], dispersion_sd[columns] = unexplained_dispersions(block, cells, solution)

        def of_all_genes(values: np.ndarray) -> np.ndarray:
            loaded = np.isin(np.arange(len(mean)), columns)
            return spread(spread(values, loaded[statistics.mask], 0), statistics.mask)

        (w, w_sd), molecules = (
            map(of_all_genes, (genes.w.mean, np.sqrt(genes.w.var))),
            mean * real.sum() + _PSEUDO_COUNT,
        )
        intercept = np.where(w_sd[:, 0] > 0, w[:, 0], np.log(molecules / real.sum()))
        intercept_sd = np.where(w_sd[:, 0] > 0, w_sd[:, 0], np.sqrt(1 / molecules + dispersion / real.sum()))
        fit = cls(
            r=1 / dispersion,
            r_sd=dispersion_sd / dispersion**2,
            mean=mean,
            dispersion=dispersion,
            dispersion_sd=dispersion_sd,
            share=mean / mean_total,
            intercept=intercept,
            intercept_sd=intercept_sd,
            loadings=w[:, 1:],
            loadings_sd=w_sd[:, 1:],
            batch_bias=None if genes.b is None else of_all_genes(genes.b.mean),
            batches=None if plan.batch_key is None else np.array(names, dtype=object),
            bias_sd=genes.b_prior_sd,
            embedding=Embedding.of(z, genes.w.mean, signal, cells.batch, len(names), rng)._asdict(),
            mean_total=mean_total,
            mean_capture=1.0,
        )
        return fit._placed(statistics, totals, codes, optimiser.on_step)._by_strength(real)

    def _by_strength(self, real: np.ndarray) -> Self:
        strength = self.coordinates[real].var(0, dtype=float)
        order, names = (
            np.argsort(-strength, kind="stable"),
            ("coordinates", "factors", "factors_sd", "loadings", "loadings_sd"),
        )
        reordered = {name: np.ascontiguousarray(getattr(self, name)[:, order]) for name in names}
        return self.changed(**reordered, strength=strength[order], embedding=self._map.reordered(order)._asdict())

    @property
    def _map(self) -> Embedding:
        return Embedding(**self.embedding)

    def _genes(self, *, own_dispersions: bool = False) -> Genes:
        loaded = self.has_loadings
        columns = (self.intercept, self.loadings), (self.intercept_sd**2, self.loadings_sd**2)
        w = Gaussian(*(np.column_stack([first[loaded], rest[loaded]]).astype("f") for first, rest in columns))
        genes = Genes.known(w, None if self.batch_bias is None else self.batch_bias[loaded], self.bias_sd)
        return genes._replace(r=self.r[loaded].astype("f")) if own_dispersions else genes

    def place(self, statistics: Statistics, totals: np.ndarray, labels: Labels) -> Self:
        fit, codes = self._with_batches(statistics, totals, labels)
        return fit._placed(statistics, totals, codes)

    def _with_batches(self, statistics: Statistics, totals: np.ndarray, labels: Labels) -> tuple[Self, np.ndarray]:
        """Add those of the cells' batches that are new, and return each cell's batch."""
        import_jax()
        from ._placing import fit_new_batches

        if not self.has_loadings.any():
            raise ValueError("These cells share none of the genes that have loadings.")
        if self.batches is None and labels.names == [""]:
            return self, labels.codes
        known = ["(reference)"] if self.batches is None else list(self.batches)
        labels = labels._replace(names=[name or f"(batch {len(known) + 1})" for name in labels.names])
        batches = np.array([*known, *(name for name in labels.names if name not in known)], dtype=object)
        codes, n_new, rng = labels.among(batches, "batches"), len(batches) - len(known), np.random.default_rng(0)
        if not n_new:
            return self, codes
        bias = np.zeros((len(self.r), 1), "f") if self.batch_bias is None else self.batch_bias
        bias, shifts = np.pad(bias, ((0, 0), (0, n_new))), np.pad(self._map.shifts, ((0, n_new), (0, 0)))
        candidates = np.flatnonzero((codes >= len(known)) & (totals >= self.depth_floor))
        if len(rows := rng.permutation(candidates)[: _SAMPLE // 5 + _PER_BATCH * n_new]):
            block = rounded_up(statistics.counts.take(rows, np.flatnonzero(self.has_loadings)))
            cells = _cells(block, (totals[rows] + _PSEUDO_COUNT) / self.mean_total, codes[rows] - len(known))
            genes = self.changed(batch_bias=bias[:, -n_new:])._genes()
            bias[self.has_loadings, -n_new:], shifts[-n_new:] = fit_new_batches(cells, genes, self._map)
        return self.changed(batches=batches, batch_bias=bias, embedding=self.embedding | {"shifts": shifts}), codes

    def _placed(self, statistics: Statistics, totals: np.ndarray, codes: np.ndarray, on_block: Any = None) -> Self:
        size, fit = (totals + _PSEUDO_COUNT) / self.mean_total, self.subset(cells=slice(0))
        found = statistics.counts.reduce(partial(_in_pieces, fit._place_block), size, codes, on_block=on_block).cells
        mass = (found.pop("mass") + self._over_plain_genes(size, lambda r, odds: r * odds / (1 + odds))) / self._seen
        batch = None if self.batches is None else pd.Categorical.from_codes(codes, list(self.batches))
        return self.changed(**found, mass=mass, batch=batch).with_capture(size, (totals + 1.0) ** -0.5)

    @property
    def _seen(self) -> float:
        """The share of a cell's molecules that the genes at hand hold."""
        return float(np.nansum(self.mean) / (self.mean_total - _PSEUDO_COUNT))

    def _place_block(self, block: sparse.csr_array, size: np.ndarray, batch: np.ndarray) -> dict[str, np.ndarray]:
        import_jax()
        from ._placing import describe, posterior

        cells = _cells(block[:, self.has_loadings], size, batch)
        z = posterior(cells, self._genes(), self._map)
        coordinates, uncertainty, mass = describe(cells, z, self._genes(own_dispersions=True), self._map)
        plain = self.fitted & ~self.has_loadings
        odds = per_entry(block, size) * np.where(plain, np.exp(self.intercept) / self.r, 0)[block.indices]
        mass = mass + with_values(block, block.data * odds / (1 + odds)) @ np.ones(len(plain))
        return {
            "coordinates": coordinates,
            "uncertainty": uncertainty,
            "factors": z.mean,
            "factors_sd": z.var**0.5,
            "mass": mass,
        }

    def _over_plain_genes(self, size: np.ndarray, term: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """Sum `term(r, θ)`, which is about proportional to a cell's size, over the genes without loadings."""
        plain, x = self.fitted & ~self.has_loadings, np.log(size)
        grid, r = Chebyshev.spanning(x), self.r[plain]
        sums = term(r, np.exp(grid.nodes[:, None] + self.intercept[plain]) / r).sum(1) / np.exp(grid.nodes)
        return size * grid.interpolant(sums[None])(x)

    def distribution(self, cell: np.ndarray, gene: np.ndarray) -> CountDistribution:
        loaded = self.has_loadings
        effects = self.factors @ self.loadings[loaded].T
        if self.batch_bias is not None:
            effects += self.batch_bias[loaded].T[self.batch.codes]
        elif self.batches is not None and len(self.batches) > 1:
            raise ValueError("The fit has lost its batches' biases, in `varm`: run `nv.tl.nbvcp` again.")
        # Genes without loadings all read one more column, of ones.
        folds, column = np.exp(np.pad(effects, ((0, 0), (0, 1)))), np.where(loaded, np.cumsum(loaded) - 1, -1)
        odds = self.relative_capture[cell] * (np.exp(self.intercept) / self.r)[gene] * folds[cell, column[gene]]
        return CountDistribution(self.r[gene], odds)

    def representatives(self) -> Iterator[StandIns]:
        """Interpolate the genes without loadings. For the others, each cell stands for itself."""
        loaded = self.has_loadings
        for stand_ins in interpolated(self.subset(genes=~loaded), np.zeros(len(self.mass))):
            yield stand_ins._replace(genes=~loaded)
        for stand_ins in Fit.representatives(self.subset(genes=loaded)):
            yield stand_ins._replace(genes=loaded)

    scores_are_bounds = True

    def log_predictive(self, statistics: Statistics, labels: Labels) -> np.ndarray:
        """Return the ELBO. Log capture is normal around that of the total, under the fitted cells' distribution."""
        totals = statistics.totals
        (fit, codes), size = self._with_batches(statistics, totals, labels), (totals + _PSEUDO_COUNT) / self.mean_total
        of_counts = statistics.counts.reduce(partial(_in_pieces, fit._score_block), size, codes).cells["score"]
        of_zeros = self._over_plain_genes(size, lambda r, odds: -r * np.log1p(odds))
        logs, variance = np.log(self.relative_capture), 1 / (totals + 1)
        prior = stats.norm(logs.mean(), np.sqrt(logs.var() + variance.mean()))
        # The entropy's 1/2 cancels the most that capture's uncertainty can cost the counts.
        of_capture = prior.logpdf(np.log(size)) - variance / (2 * prior.var()) + np.log(2 * np.pi * variance) / 2
        return of_counts + of_zeros + of_capture

    def _score_block(self, block: sparse.csr_array, size: np.ndarray, batch: np.ndarray) -> dict[str, np.ndarray]:
        from ._placing import bound, posterior

        cells, gene = _cells(block[:, self.has_loadings], size, batch), block.indices
        of_loaded = bound(cells, posterior(cells, self._genes(), self._map), self._genes(own_dispersions=True))
        odds = per_entry(block, size) * (np.exp(self.intercept) / self.r)[gene]
        terms = log_coefficient(block.data, self.r[gene]) - block.data * np.log1p(1 / odds) * ~self.has_loadings[gene]
        return {"score": of_loaded + with_values(block, terms) @ np.ones(len(self.r))}

    def draws(self, n_draws: int, rng: np.random.Generator) -> Iterator[Self]:
        names = "intercept", "loadings", "factors"
        for _ in range(n_draws):
            drawn = {name: rng.normal(getattr(self, name), getattr(self, f"{name}_sd")) for name in names}
            r, capture = rng.lognormal(np.log(self.r), self.r_sd / self.r), rng.lognormal(0, self.capture_cv)
            yield self.changed(**drawn, r=r, relative_capture=self.relative_capture * capture)

    def n_parameters(self) -> int:
        per_gene = self.loadings.shape[1] + (0 if self.batch_bias is None else self.batch_bias.shape[1] - 1)
        return int(2 * self.fitted.sum() + per_gene * self.has_loadings.sum() + 2)

    def compositions(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Add the spread of a gene's fitted rates, over some cells that are not shallow, to its own dispersion."""
        some = self.subset(np.argsort(self.relative_capture < 0.1, kind="stable")[:_CELLS_AT_ONCE], self.has_loadings)
        rates = some.of_all_counts().mean / some.relative_capture[:, None]
        explained = spread(rates.var(0) / rates.mean(0) ** 2, self.has_loadings, 0)
        mean = (self.mean + 1e-12) / self.mean_total
        return {"": (mean, 1 / ((1 + self.dispersion) * (1 + explained) - 1))}

    def variables(self) -> dict[str, tuple[Any, dict[str, Any]]]:
        factor = {"factor": list(range(self.loadings.shape[1]))}
        added = {
            "factors": (self.factors, {"cell": None} | factor),
            "loadings": (self.loadings, {"gene": None} | factor),
        }
        return super().variables() | added

    def marginals(self) -> Iterator[Marginal]:
        for gene, (r, sd) in enumerate(zip(self.r, self.r_sd, strict=True)):
            yield Marginal("r", {"": stats.lognorm(sd / r, scale=r)}, None, gene=gene)
        for cell, (mean, sd) in enumerate(zip(self.factors[:, 0], self.factors_sd[:, 0], strict=True)):
            yield Marginal("first factor", {"": stats.norm(mean, sd)}, stats.norm.pdf, cell=cell)

    def latent_space(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.coordinates, self.loadings, self.strength


def _cells(block: sparse.csr_array, size: np.ndarray, batch: np.ndarray) -> Cells:
    return Cells(block.astype("f").toarray(), np.log(size).astype("f"), batch.astype(np.int32))


def _in_pieces(function: Callable[..., dict[str, np.ndarray]], block: sparse.csr_array, *per_cell: Any) -> Summary:
    """Apply `function` to a few cells at a time, since a Dask chunk may be large."""
    pieces = even_slices(block.shape[0], _CELLS_AT_ONCE)
    parts = [function(block[rows], *(values[rows] for values in per_cell)) for rows in pieces]
    return Summary({name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, {})


def _affordable(n_factors: int, n_cells: int, n_genes: int) -> int:
    most = min(n_cells, n_genes) - 1
    if most < 1:
        raise ValueError(
            f"Factors need two cells and two genes that they express, but there are {n_cells} and {n_genes}."
        )
    if most < n_factors:
        messages.info(f"    fitting {most} factors, which is all that {n_cells:,} cells and {n_genes:,} genes allow")
    return min(most, n_factors)

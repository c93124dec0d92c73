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
from ..._base._options import SVIOptions
from ..._counts import Statistics, Summary, even_slices, in_threads, merge, with_values
from ..._integration import remarks
from ..._math._distribution import CountDistribution, log_coefficient
from ..._math._predictor import cell_terms, gene_terms
from ..._svi import History
from .._interface import Fit, Labels, Marginal, Problem, StandIns
from ._fitting import fit_genes
from ._layout import Cells, Layout
from ._placing import Placer, cell_elbo
from ._state import Gaussian
from ._sums import Mass, bands, means_at, saturated_sums

_PSEUDO_COUNT = 0.1  # keeps the capture of an empty cell above 0
_CELLS_AT_ONCE = 2048  # that are worked on together, since a Dask chunk may be large
_BLOCK_SCALE = 0.25  # placing takes long for each count, so smaller blocks keep all threads busy on small data
_BANDS = 64  # of a gene's means, over which expectations are summed
_GENES_IN_CACHE = 512  # whose bands' distributions are held at once
_CELLS_FOR_SPREAD = 20_000  # random ones, among which the spread of a gene's rates is measured
_SHALLOW = 0.1  # relative capture, below which a cell's factors say little
_REFERENCE = "(reference)"  # the one batch of a fit without batches


@dataclass(frozen=True, kw_only=True)
class Factors(Fit):
    """Counts are negative binomial, with the mean capture × exp(intercept + factors · loadings)."""

    coordinates: np.ndarray = stored("obsm", "X_{key}")
    uncertainty: np.ndarray = stored("obs")
    factors: np.ndarray = stored("obsm")
    factors_sd: np.ndarray = stored("obsm")
    batch: pd.Categorical | None = stored("obs", optional=True, among="batches")
    in_embedding: np.ndarray = stored("var")
    intercept: np.ndarray = stored("var")
    intercept_sd: np.ndarray = stored("var")
    loadings: np.ndarray = stored("varm")
    loadings_sd: np.ndarray = stored("varm")
    batch_bias: np.ndarray | None = stored("varm", optional=True)  # genes × batches; only format 2 fitted one
    batches: np.ndarray | None = stored("uns", optional=True)
    strength: np.ndarray = stored("uns")  # the variance of each coordinate
    n_above_noise: int | None = stored("uns", optional=True)  # factors; format 2 did not count them
    mean_total: float = stored("uns")
    anchors: np.ndarray = stored("uns")  # factors from which cells start
    embedding: dict[str, np.ndarray] = stored("uns")
    batch_map: dict[str, np.ndarray] = stored("uns")

    @reported("var")
    def has_loadings(self) -> np.ndarray:
        return self.loadings_sd[:, 0] > 0

    @property
    def layout(self) -> Layout:
        return Layout.read(self.embedding, self.batch_map)

    @property
    def z(self) -> Gaussian:
        return Gaussian(self.factors, self.factors_sd**2)

    @property
    def coefficients(self) -> np.ndarray:
        """Each gene's intercept, and then its loadings."""
        return np.column_stack([self.intercept, self.loadings])

    def cells_above_floor(self) -> np.ndarray:
        """Tell which cells are not near-empty barcodes. If all are shallow, the deeper half counts."""
        totals = np.round(self.relative_capture * self.mean_total)
        return totals >= min(self.depth_floor, np.median(totals) if len(totals) else 0)

    def translated_coordinates(self) -> np.ndarray:
        """Return the coordinates before the local moves."""
        coordinates, _ = self.layout.uncorrected(self.z, self.batch_map["shift"][self.batch_codes])
        return coordinates

    @property
    def batch_codes(self) -> np.ndarray:
        return np.zeros(len(self.mass), dtype=int) if self.batch is None else self.batch.codes

    @staticmethod
    def new_history(options: SVIOptions, on_step: Callable[[], object], rng: np.random.Generator) -> History:
        return History(options, on_step)

    @classmethod
    def fit(cls, problem: Problem) -> Self:
        mask = problem.statistics.mask
        mean_total = float(problem.totals[problem.above_floor].mean() + _PSEUDO_COUNT)
        genes = fit_genes(problem, (problem.totals + _PSEUDO_COUNT) / mean_total)
        if not genes.n_above_noise:
            messages.warn(
                "No factor rises above noise: these cells seem to differ in little but depth. Clustering would still "
                "cut them into groups, and tests would find those groups' markers, as they do for pure noise."
            )
        w = genes.w.mean
        w_sd = np.sqrt(genes.w.var)
        fit = cls(
            r=1 / genes.dispersion,
            r_sd=genes.dispersion_sd / genes.dispersion**2,
            mean=genes.mean,
            dispersion=genes.dispersion,
            dispersion_sd=genes.dispersion_sd,
            in_embedding=genes.in_embedding,
            intercept=w[:, 0],
            intercept_sd=w_sd[:, 0],
            loadings=w[:, 1:],
            loadings_sd=w_sd[:, 1:],
            anchors=genes.anchors,
            n_above_noise=genes.n_above_noise,
            mean_total=mean_total,
            mean_capture=1.0,
        ).spread(mask)
        fit = fit._with_factors(problem.statistics, problem.totals, problem.history.on_step)

        names = problem.labels.names
        cells = Cells(fit.z, problem.labels.codes, problem.above_floor)
        layout = Layout.of(cells, genes.state, genes.subsample, problem.hints.parent_coordinates, problem.rng)
        for remark in remarks(layout.batch_map, names):
            messages.warn(remark)
        fit = fit._laid_out(layout, cells, names if problem.plan.label_columns else None)
        return fit._by_strength(problem.above_floor)

    def place(self, statistics: Statistics, totals: np.ndarray, labels: Labels) -> Self:
        self._check_embedding_genes()
        fit = self._with_factors(statistics, totals)
        layout = self.layout
        rng = np.random.default_rng(0)
        known = [_REFERENCE] if self.batches is None else list(self.batches)
        cells = Cells(fit.z, labels.codes, fit.cells_above_floor())
        if self.batches is None and labels.names == [""] and layout.holds(cells, rng):
            return fit._laid_out(layout, cells, None)

        labels = labels._replace(names=[name or f"(batch {len(known) + 1})" for name in labels.names])
        names = list(dict.fromkeys([*known, *labels.names]))
        cells = cells._replace(batch=labels.among(names, "batches"))
        if len(names) > len(known):
            layout = layout.with_new_batches(cells, len(names), rng)
            for remark in remarks(layout.batch_map, names, first=len(known)):
                messages.warn(remark)
        return fit._laid_out(layout, cells, names)

    def _check_embedding_genes(self) -> None:
        if not (self.in_embedding == 1).any():
            raise ValueError("These cells share none of the genes that the embedding is made from.")

    def _with_factors(
        self, statistics: Statistics, totals: np.ndarray, on_block: Callable[[], object] | None = None
    ) -> Self:
        """Replace the cells by these, as yet without coordinates."""
        size = (totals + _PSEUDO_COUNT) / self.mean_total
        in_embedding = self.in_embedding == 1  # an outer join leaves NaN for the genes that it adds
        fit = self.subset(cells=slice(0)).changed(batch_bias=None)
        placer = Placer(fit._w.at(in_embedding), self.anchors, in_embedding)
        work = partial(_place_block, placer=placer, mass=Mass(fit._w.mean, self.dispersion))
        log_size = np.log(size).astype(np.float32)
        found = statistics.counts.reduce(work, log_size, enlarge=_BLOCK_SCALE, on_block=on_block).cells
        # The genes that are gone held their share of the mass too.
        seen = np.nansum(self.mean) / (self.mean_total - _PSEUDO_COUNT)
        fit = fit.changed(factors=found["factors"], factors_sd=found["factors_sd"], mass=found["mass"] / seen)
        return fit.with_capture(size, (totals + 1.0) ** -0.5)

    def _laid_out(self, layout: Layout, cells: Cells, names: list[str] | None) -> Self:
        coordinates, uncertainty = layout.coordinates(cells.z, cells.batch)
        return self.changed(
            coordinates=coordinates,
            uncertainty=uncertainty,
            batch=None if names is None else pd.Categorical.from_codes(cells.batch, names),
            batches=None if names is None else np.array(names, dtype=object),
            **layout.stored(),
        )

    def _by_strength(self, above_floor: np.ndarray) -> Self:
        strength = self.coordinates.var(0, dtype=float, where=above_floor[:, None])
        order = np.argsort(-strength, kind="stable")
        by_factor = "coordinates", "factors", "factors_sd", "loadings", "loadings_sd", "anchors"
        reordered = {name: getattr(self, name).take(order, axis=1) for name in by_factor}
        return self.changed(**reordered, strength=strength[order], **self.layout.reordered(order).stored())

    @property
    def _w(self) -> Gaussian:
        mean = self.coefficients.astype(np.float32)
        sd = np.column_stack([self.intercept_sd, self.loadings_sd]).astype(np.float32)
        return Gaussian(mean, sd**2)

    def terms(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the cells' and the genes' terms of the linear predictor."""
        factors = self.factors
        coefficients = self.coefficients
        if self.batch is not None and self.batch_bias is not None:  # a bias is the loading on being in its batch
            factors = np.hstack([factors, self.batch.codes[:, None] == np.arange(self.batch_bias.shape[1])])
            coefficients = np.hstack([coefficients, self.batch_bias])
        return cell_terms(factors, np.log(self.relative_capture)), gene_terms(coefficients)

    def of_all_counts(self) -> CountDistribution:
        cells, genes = self.terms()
        return CountDistribution(self.r, np.exp(cells @ genes.T) / self.r)

    def distribution(self, cell: np.ndarray, gene: np.ndarray) -> CountDistribution:
        cell, gene = np.broadcast_arrays(cell, gene)
        means = means_at(cell.flatten(), gene.flatten(), *self.terms()).reshape(cell.shape)
        r = self.r[gene]
        return CountDistribution(r, means / r)

    def stand_ins(self) -> Iterator[StandIns]:
        """Let bands of each gene's own means stand for the cells."""
        found = bands(*self.terms(), _BANDS, self.capture_cv**2)
        odds = np.maximum(found.means, 1e-12) / self.r[:, None]  # an empty band has no weight, but must be finite
        for genes in even_slices(len(self.r), _GENES_IN_CACHE):
            distribution = CountDistribution(self.r[genes], odds[genes].T)
            yield StandIns(distribution, found.cells[genes].T, found.weights[genes].T, genes)

    def zero_residuals(self, genes: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        of_cell, of_gene = self.terms()

        def add_up(rows: slice) -> Summary:
            of_cells, of_genes = saturated_sums(of_cell[rows], of_gene, self.dispersion, genes, cells[rows])
            return Summary({"sums": of_cells}, {"sums": of_genes})

        found = merge(in_threads(add_up, even_slices(len(of_cell), _CELLS_AT_ONCE)))
        return found.cells["sums"], found.sums["sums"]

    scores_are_bounds = True

    def log_predictive(self, statistics: Statistics, labels: Labels) -> np.ndarray:
        """Return the ELBO. Log capture is normal around that of the total, under the fitted cells' distribution."""
        totals = statistics.totals
        placed = self._with_factors(statistics, totals)
        of_counts = statistics.counts.reduce(*placed.by_block(_score_block)).cells["score"]
        logs = np.log(self.relative_capture)
        variance = 1 / (totals + 1)
        prior = stats.norm(logs.mean(), np.sqrt(logs.var() + variance.mean()))
        # The entropy's 1/2 cancels the most that capture's uncertainty can cost the counts.
        entropy = np.log(2 * np.pi * variance) / 2
        expected_log_prior = prior.logpdf(np.log(placed.relative_capture)) - variance / (2 * prior.var())
        return of_counts + expected_log_prior + entropy

    def draws(self, n_draws: int, rng: np.random.Generator) -> Iterator[Self]:
        names = "intercept", "loadings", "factors"
        for _ in range(n_draws):
            drawn = {name: rng.normal(getattr(self, name), getattr(self, f"{name}_sd")) for name in names}
            r = rng.lognormal(np.log(self.r), self.r_sd / self.r)
            capture = self.relative_capture * rng.lognormal(0, self.capture_cv)
            yield self.changed(**drawn, r=r, relative_capture=capture)

    def n_parameters(self) -> int:
        intercepts_and_dispersions = 2 * self.fitted.sum()
        loadings = self.loadings.shape[1] * self.has_loadings.sum()
        of_capture = 2  # the mean and the variance of its log
        return int(intercepts_and_dispersions + loadings + of_capture)

    def compositions(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Add the spread of a gene's fitted rates, over cells that are not shallow, to its own dispersion."""
        deep = np.flatnonzero(self.relative_capture >= min(_SHALLOW, self.relative_capture.max()))
        some = self.subset(np.random.default_rng(0).permutation(deep)[:_CELLS_FOR_SPREAD], self.fitted)
        at_one_depth = some.with_capture(np.ones(len(some.mass)), 0)
        found = bands(*at_one_depth.terms(), _BANDS)
        second_moment = np.vecdot(found.sums, found.means) * len(some.mass) / found.sums.sum(1) ** 2
        mean = (self.mean + 1e-12) / self.mean_total
        squared_cv = (1 + self.dispersion) * spread(second_moment, self.fitted) - 1
        return {"": (mean, 1 / squared_cv)}

    def variables(self) -> dict[str, tuple[Any, dict[str, Any]]]:
        factor = {"factor": list(range(self.loadings.shape[1]))}
        added = {
            "factors": (self.factors, {"cell": None} | factor),
            "loadings": (self.loadings, {"gene": None} | factor),
        }
        return super().variables() | added

    def marginals(self) -> Iterator[Marginal]:
        yield from self.marginals_of_r()
        for cell, (mean, sd) in enumerate(zip(self.factors[:, 0], self.factors_sd[:, 0], strict=True)):
            yield Marginal("first factor", {"": stats.norm(mean, sd)}, stats.norm.pdf, cell=cell)


def _place_block(block: sparse.csr_array, log_size: np.ndarray, *, placer: Placer, mass: Mass) -> Summary:
    parts = []
    for rows in even_slices(len(log_size), _CELLS_AT_ONCE):
        piece = block if len(log_size) <= _CELLS_AT_ONCE else block[rows]
        z = placer.posterior(piece, log_size[rows])
        cells = {"factors": z.mean, "factors_sd": z.var**0.5, "mass": mass.of(piece, z.mean, log_size[rows])}
        parts.append(Summary(cells, {}))
    return merge(parts)


def _score_block(block: sparse.csr_array, fit: Factors) -> Summary:
    """Only the embedding's genes have a say in a cell's factors, so the bound is not the tightest."""
    coefficients = with_values(block, log_coefficient(block.data, fit.r[block.indices])).sum(1)
    log_size = np.log(fit.relative_capture)
    return Summary({"score": coefficients + cell_elbo(block, log_size, fit.z, fit._w, fit.r)}, {})

"""What every model is given, and what it must answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast
from zlib import crc32

import numpy as np
from scipy import sparse, stats

from .._base._fields import Columns, Record, private, reported, stored
from .._base._options import SVIOptions
from .._counts import Statistics, even_slices
from .._math._distribution import CountDistribution
from .._svi import History, import_jax
from ._capture import capture_beta
from ._plan import Plan

if TYPE_CHECKING:
    from scipy.stats.distributions import rv_frozen

    from .._svi._optimiser import Optimiser


_CELLS_IN_CACHE = 32  # whose counts' distributions fit into the processor's cache


class Labels(NamedTuple):
    """A column of `obs`, as each cell's position in a list of names."""

    codes: np.ndarray
    names: list[str]

    def among(self, names: Sequence[str] | np.ndarray, what: str) -> np.ndarray:
        """Return each cell's position in a fit's list of names."""
        # A number that was a float when it was fitted is the same label, but an exact match comes first.
        position = {name.removesuffix(".0"): k for k, name in enumerate(names)}
        position |= {name: k for k, name in enumerate(names)}
        unknown = sorted(set(self.names) - position.keys())
        if unknown:
            raise ValueError(f"The fit has no {what} named {unknown}; it has {list(names)}.")
        return np.array([position[name] for name in self.names], dtype=np.int64)[self.codes]

    def of(self, cells: np.ndarray) -> Labels:
        """Keep these cells, and the names that they bear."""
        used, codes = np.unique(self.codes[cells], return_inverse=True)
        return Labels(codes, [self.names[k] for k in used])


class Hints(NamedTuple):
    """What an embedding is told besides the counts."""

    allowed_genes: np.ndarray | None = None  # that it may be made from, if not all
    parent_coordinates: np.ndarray | None = None  # of these cells, if they are a slice of a fit with these batches


class Problem(NamedTuple):
    """Everything that a fit works from."""

    statistics: Statistics
    totals: np.ndarray  # the cells' depths, which include genes that have since been dropped
    above_floor: np.ndarray  # marks the cells that are not near-empty barcodes
    labels: Labels  # from the column that `plan.label_columns` name; otherwise all alike
    plan: Plan
    history: History
    rng: np.random.Generator
    hints: Hints

    @property
    def optimiser(self) -> Optimiser:
        """The history of a model that is fitted by SVI."""
        return cast("Optimiser", self.history)


class Marginal(NamedTuple):
    """The posterior of one parameter of a gene, a cell or neither, for plotting."""

    parameter: str
    posteriors: dict[str, rv_frozen]  # by group
    prior: Callable[[np.ndarray], np.ndarray] | None
    gene: int | None = None
    cell: int | None = None


class Representatives(NamedTuple):
    """A few cells, observed or made up, of which each of many cells is a weighted sum."""

    cells: np.ndarray
    weights: np.ndarray  # cells × representatives
    distribution: CountDistribution  # representatives × genes


class StandIns(NamedTuple):
    """A few distributions of each of some genes, that stand for all its counts in sums over the cells."""

    distribution: CountDistribution  # stand-ins × genes
    cells: np.ndarray  # how many each stands for; one column may serve all genes
    capture_variance: np.ndarray  # their summed squared coefficients of variation, likewise
    genes: slice = slice(None)


@dataclass(frozen=True, kw_only=True)
class Fit(Record, ABC):
    """A fitted model as plain arrays, which are the fields that are stored. Features outside the fit are NaN."""

    # The model's own `fit` gives these.
    relative_capture: np.ndarray = stored("obs")  # from depth, so with size; 1 in the average cell, and never capped
    capture_sd: np.ndarray = stored("obs")
    mass: np.ndarray = private("obs")  # the sum over all genes of the cell's expected rates, given its counts
    r: np.ndarray = stored("var")
    r_sd: np.ndarray = stored("var")
    mean: np.ndarray = stored("var")
    dispersion: np.ndarray = stored("var")  # the gene's own, whatever the model makes of `r`
    dispersion_sd: np.ndarray = stored("var")
    mean_capture: float = stored("uns")

    # `fit_model` and `tl.nbvcp` add these, whatever the model.
    share: np.ndarray = stored("var")
    capture_scale: str = stored("uns")
    fit_id: int = stored("uns")  # tells apart cells of different fits in a concatenated object
    depth_floor: float = stored("uns")
    n_cells: int = stored("uns")
    elbo: np.ndarray = stored("uns")
    converged: bool = stored("uns")
    params: dict[str, Any] = stored("uns")

    # Spike-ins add these. They measure capture apart from size; the counts still rest on `relative_capture`.
    spike_capture: np.ndarray | None = private("obs", optional=True)
    depth_cv: np.ndarray | None = private("obs", optional=True)  # `capture_cv`, once `capture_sd` is the spike-ins'
    molecules: np.ndarray | None = stored("obs", optional=True)
    spike_trend: dict[str, float] | None = stored("uns", optional=True)

    scores_are_bounds = False  # whether `log_predictive` is only a lower bound

    @staticmethod
    def new_history(options: SVIOptions, on_step: Callable[[], object], rng: np.random.Generator) -> History:
        """Return what keeps a fit's losses. By default that is the optimiser of SVI, which loads JAX."""
        import_jax()
        from .._svi._optimiser import Optimiser
        from .._svi._textbook import TextbookOptimiser

        optimiser = TextbookOptimiser if options.textbook else Optimiser
        return optimiser(options, on_step, rng)

    # What a model must answer.

    @classmethod
    @abstractmethod
    def fit(cls, problem: Problem) -> Self:
        """Fit the genes in `statistics.mask`, and set `history.converged`.

        The result is at the scale of the prior on capture; `fit_model` completes it.
        """

    @abstractmethod
    def place(self, statistics: Statistics, totals: np.ndarray, labels: Labels) -> Self:
        """Replace the cells by new ones.

        This fit has been matched to their genes: it lacks those that they lack, and is NaN for those that it never saw.
        Their `totals` are scaled up to all the genes that were fitted.
        """

    @abstractmethod
    def distribution(self, cell: np.ndarray, gene: np.ndarray) -> CountDistribution:
        """Return the distribution of the counts at these indices, which broadcast as in `counts[cell, gene]`."""

    @abstractmethod
    def log_predictive(self, statistics: Statistics, labels: Labels) -> np.ndarray:
        """Return the log probability of each new cell's counts, with all that is its own integrated out."""

    @abstractmethod
    def draws(self, n_draws: int, rng: np.random.Generator) -> Iterator[Self]:
        """Yield copies whose parameters are drawn from the posterior. All genes must be fitted."""

    # What a model may answer better, or faster.

    def n_parameters(self) -> int:
        """Return how many parameters all cells share. By default they are those among the `variables`."""
        shared = [values for values, axes in self.variables().values() if "cell" not in axes]
        return sum(int(np.isfinite(values).sum()) for values in shared)

    def compositions(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return each gene's mean fraction and its concentration, by population. A single one is named ""."""
        return {"": (self.share, 1 / self.dispersion)}

    def rates(self) -> CountDistribution:
        """Return the distribution of all the counts under each gene's own dispersion, which is what denoising needs."""
        return self.of_all_counts()

    def representatives(self) -> Iterator[Representatives]:
        """Cover every cell once. By default each stands for itself."""
        for rows in even_slices(len(self.mass), _CELLS_IN_CACHE):
            cells = np.arange(rows.start, rows.stop)
            yield Representatives(cells, np.eye(len(cells)), self.subset(cells).of_all_counts())

    def stand_ins(self) -> Iterator[StandIns]:
        """Cover every count once."""
        variance = self.capture_cv**2
        for cells, weights, distribution in self.representatives():
            n_cells = weights.sum(0)
            summed_variance = variance[cells] @ weights
            yield StandIns(distribution, n_cells[:, None], summed_variance[:, None])

    def zero_residuals(self, genes: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sum the squared residuals of zeros: each cell's over the mask of `genes`, and each gene's over `cells`."""
        of_cells = np.zeros(len(cells))
        of_genes = np.zeros(len(genes))
        for members, weights, distribution in self.representatives():
            squares = distribution.mean**2 / distribution.variance
            of_cells[members] = weights @ (squares @ genes)
            of_genes += cells[members] @ weights @ squares
        return of_cells, of_genes

    def variables(self) -> dict[str, tuple[Any, dict[str, Any]]]:
        """Return each parameter's values, with its axes. Those other than "cell" and "gene" come with labels."""
        return {"r": (self.r, {"gene": None}), "capture": (self.capture, {"cell": None})}

    def prior_of_capture(self) -> rv_frozen | None:
        """Return the prior on each cell's capture, at the stored scale, if there is one."""
        return None

    def marginals(self) -> Iterator[Marginal]:
        """Yield the posteriors that `pl.posterior` draws."""
        yield from self.marginals_of_r()
        yield from self.marginals_of_capture()

    # What is the same for all models.

    def marginals_of_r(self) -> Iterator[Marginal]:
        for gene, (r, sd) in enumerate(zip(self.r, self.r_sd, strict=True)):
            yield Marginal("r", {"": stats.lognorm(sd / r, scale=r)}, None, gene=gene)

    def marginals_of_capture(self) -> Iterator[Marginal]:
        prior = self.prior_of_capture()
        if prior is None and self.spike_capture is None:  # capture is not a parameter
            return
        density = None if prior is None else prior.pdf
        for cell, (a, b) in enumerate(zip(*self._capture_shapes(), strict=True)):
            yield Marginal("capture", {"": stats.beta(a, b)}, density, cell=cell)

    @reported("obs")
    def capture(self) -> np.ndarray:
        return self.capture_from_depth if self.spike_capture is None else self.spike_capture

    @property
    def capture_from_depth(self) -> np.ndarray:
        """What capture would be if all cells had the same size."""
        return np.minimum(self.relative_capture * self.mean_capture, 1)

    @property
    def capture_cv(self) -> np.ndarray:
        """The coefficient of variation of `relative_capture`."""
        return self.capture_sd / self.capture if self.depth_cv is None else self.depth_cv

    @property
    def fitted(self) -> np.ndarray:
        """The features that are in the fit."""
        return ~np.isnan(self.r)

    def of_all_counts(self) -> CountDistribution:
        """Return the distribution of the counts, cells × genes."""
        cells = np.arange(len(self.mass))
        genes = np.arange(len(self.r))
        return self.distribution(cells[:, None], genes)

    def capture_posterior(self) -> rv_frozen:
        return stats.beta(*self._capture_shapes())

    def _capture_shapes(self) -> tuple[np.ndarray, np.ndarray]:
        return capture_beta(self.capture, self.capture_sd / self.capture)

    def with_drawn_spike_capture(self, rng: np.random.Generator) -> Self:
        """Complete one of `draws`, which vary only what the counts' distributions rest on."""
        if self.spike_capture is None:
            return self
        return self.changed(spike_capture=rng.beta(*self._capture_shapes()))

    def with_capture(self, relative: np.ndarray, cv: np.ndarray | float) -> Self:
        """Take other cells' capture, as their depth shows it."""
        sd = np.minimum(relative * self.mean_capture, 1) * cv
        return self.changed(relative_capture=relative, capture_sd=sd, spike_capture=None, depth_cv=None, molecules=None)

    def rescaled(self, unit: float, mean_capture: float) -> Self:
        """Call a relative capture of `unit` 1, and make it `mean_capture`. No count's distribution may change.

        So a model must extend this, unless its `fit` gives the cells above the floor a mean relative capture of 1.
        """
        return self.changed(mean_capture=mean_capture).with_capture(self.relative_capture / unit, self.capture_cv)

    def digest(self, *others: np.ndarray | int) -> int:
        """Hash the `others` and all that the fit holds besides its cells and arguments, to a number that R can read."""
        hashed = {name: getattr(self, name) for name, place in self.places() if not place.has_rows_of("obs")}
        hashed["params"] = None
        for position, other in enumerate(others):
            hashed[str(position)] = other
        return _checksum(hashed) % 2**31

    def by_block[Result](self, function: Callable[..., Result]) -> tuple[Callable[..., Result], Columns]:
        """Prepare `function(block, fit, ...)` for a pass, in which the genes travel once and the cells by block."""
        without_cells = self.subset(cells=slice(0))
        return partial(_with_cells, function, without_cells), self.columns("obs")


def _checksum(value: Any) -> int:
    if isinstance(value, dict):
        value = [_checksum(value[name]) for name in sorted(value)]
    array = np.asarray(value)
    if array.dtype == object:  # its bytes would be addresses
        array = array.astype(str)
    return crc32(array.tobytes())


def _with_cells[Result](
    function: Callable[..., Result], fit: Fit, block: sparse.csr_array, cells: Columns, *per_cell: np.ndarray
) -> Result:
    return function(block, fit.changed(**cells.named), *per_cell)

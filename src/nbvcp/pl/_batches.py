"""The plot of what was done to the batches."""

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._analysis._batches import BatchReport, batch_report, populations
from .._anndata import _reading as read
from .._anndata._subsample import Subsample
from .._base._docs import documented
from .._models import Labels
from . import _style as style

_MOST_BATCHES = 40  # rows; of more, the least mixed are shown
_MOST_POPULATIONS = 40  # columns, whose labels must stay legible
_LEAST_EXPECTED = 5  # cells that a batch would have of a population, for their absence to mean something
_LACKING = 0.1  # of those; doublets and mislabelled cells can account for fewer


@documented
def batches(
    adata: AnnData, *, groupby: str | None = None, key: str = "nbvcp", show: bool | None = None
) -> Figure | None:
    """Plot each batch's mixing before and after, how far it was moved, and the populations that it holds.

    *Mixing* is the share of a cell's neighbours that come from other batches, over what shuffling would give. A batch
    with cell types of its own rightly stays below 1. A cross marks a population that a batch lacks.

    Parameters
    ----------
    adata
        An object that was fitted with `n_factors` and `batch_key`.
    groupby
        A column of `obs` with the populations. By default they are clusters of the embedding, named by their markers.
    {key, show}

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.datasets.pbmc()
    >>> adata.obs["sample"] = ["a", "b"] * 350
    >>> nv.tl.nbvcp(adata, n_factors=10, batch_key="sample")
    >>> figure = nv.pl.batches(adata, groupby="label", show=False)
    """
    subsample = Subsample(adata, key)
    fit = subsample.factors
    if fit.batch is None:
        raise ValueError('This fit has no batches: run `nv.tl.nbvcp(adata, n_factors=30, batch_key="sample")` first.')
    if groupby is None:
        kinds = populations(fit, read.names(adata, "var"))
    else:
        kinds = read.group_labels(adata, groupby, most=_MOST_POPULATIONS).of(subsample.rows)
    report = batch_report(fit)
    least_mixed_first = np.argsort(report.mixing_after, kind="stable")
    shown = np.sort(least_mixed_first[:_MOST_BATCHES])

    figure, axes = style.panels(3, 3, (4.6, 2.6 + 0.2 * len(shown)))
    widths = [2, 1.5, max(2.5, len(kinds.names) / 5)]
    axes[0].get_gridspec().set_width_ratios(widths)  # type: ignore[union-attr]
    _draw_mixing(report, shown, axes[0])
    _draw_moves(report, shown, axes[1])
    _draw_populations(report, shown, kinds, axes[2])
    for ax in axes:
        ax.set_ylim(len(shown) - 0.5, -0.5)
        ax.set_yticks(range(len(shown)), [""] * len(shown))
    axes[0].set_yticks(range(len(shown)), [_caption(report, row) for row in shown], fontsize="small", **style.PLAIN)
    axes[0].set_ylabel("batch")
    n_batches = len(report.names)
    title = "Batches" if len(shown) == n_batches else f"The {len(shown)} least mixed of {n_batches:,} batches"
    figure.suptitle(title + style.parent_note(adata, fit))
    return style.finish(figure, show)


def _caption(report: BatchReport, batch: int) -> str:
    note = report.notes[batch]
    return f"{report.names[batch]} ({note})" if note else report.names[batch]


def _draw_mixing(report: BatchReport, shown: np.ndarray, ax: Axes) -> None:
    rows = np.arange(len(shown))
    before = report.mixing_before[shown]
    after = report.mixing_after[shown]
    ax.axvline(1, color=style.GREY, linewidth=0.8, linestyle="--")
    ax.hlines(rows, before, after, color=style.PALE_BLUE, linewidth=2)
    ax.plot(before, rows, "o", color=style.GREY, markerfacecolor="white", markersize=8, label="before")
    ax.plot(after, rows, "o", color=style.BLUE, markersize=5, label="after")
    ax.set(xlabel="mixing (1 = as if shuffled)", xlim=(-0.05, max(1.1, after.max() + 0.05)))
    ax.set_title("Mixing", loc="left")
    style.legend(ax, loc="lower right", bbox_to_anchor=(1, 1), ncols=2, markerscale=1, borderaxespad=0)


def _draw_moves(report: BatchReport, shown: np.ndarray, ax: Axes) -> None:
    ax.barh(np.arange(len(shown)), report.moved[shown], color=style.BLUE, height=0.6)
    ax.set(xlabel="median move, in distances\nbetween neighbours", xlim=(0, max(1, 1.05 * report.moved[shown].max())))
    ax.set_title("Correction", loc="left")


def _draw_populations(report: BatchReport, shown: np.ndarray, kinds: Labels, ax: Axes) -> None:
    cells = np.zeros((len(report.names), len(kinds.names)))
    np.add.at(cells, (report.codes, kinds.codes), 1)
    share = cells / cells.sum(1, keepdims=True)
    # What the batch would hold at the share that a typical cell of the population has in its own.
    typical_share = (cells * share).sum(0) / cells.sum(0)
    expected = np.outer(cells.sum(1), typical_share)
    lacking = (expected >= _LEAST_EXPECTED) & (cells < _LACKING * expected)
    image = ax.imshow(100 * share[shown], cmap="Blues", aspect="auto", vmin=0)
    rows, columns = np.nonzero(lacking[shown])
    ax.plot(columns, rows, "x", color=style.VERMILION, markersize=5)
    ax.set_xticks(range(len(kinds.names)), kinds.names, rotation=90, fontsize="small", **style.PLAIN)
    ax.set_xlabel("population")
    ax.set_title("Populations (× = lacking)", loc="left")
    ax.grid(False)
    ax.figure.colorbar(image, ax=ax, label="% of the batch's cells")

"""Plots of the inference itself."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .._anndata import _reading as read
from .._anndata._sample import MOST_PANELS, CellSample, is_far_off, times
from .._anndata._store import read_fit
from .._base._docs import documented
from .._models import Fit
from . import _style as style

_MOST_MARKED = 100  # steps; more markers merge into a band
_FDR = 0.05


@documented
def elbo(adata: AnnData, *, key: str = "nbvcp", ax: Axes | None = None, show: bool | None = None) -> Axes | None:
    """Plot the loss by step, and say whether the fit converged.

    The inset shows how much each step changed it. Some models are fitted in rounds, each of which can start higher.

    Parameters
    ----------
    {adata, key, ax, show}

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.tl.nbvcp(nv.datasets.pbmc(), copy=True)
    >>> ax = nv.pl.elbo(adata, show=False)
    """
    ax = draw_elbo(fit := read_fit(adata, key)[0], ax)
    ax.set_title(ax.get_title() + style.parent_note(adata, fit), wrap=True)
    return style.finish(ax, show)


@documented
def posterior(
    adata: AnnData,
    genes: read.Selection = None,
    cells: read.Selection = None,
    *,
    layer: str | None = None,
    key: str = "nbvcp",
    show: bool | None = None,
) -> Figure | None:
    """Plot the prior and posterior densities of `p`, of genes' `r` (and gates), and of cells' capture.

    Each density is scaled to its highest point in view, since the priors are far wider than the posteriors. A posterior
    takes the model as true, so the title says where a gene's counts contradict it.

    Parameters
    ----------
    {adata}
    genes
        By default three, from high to modest expression.
    cells
        By default the shallowest and the deepest above the depth floor.
    {layer, key, show}

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.tl.nbvcp(nv.datasets.pbmc(), copy=True)
    >>> figure = nv.pl.posterior(adata, ["LYZ"], show=False)
    """
    sample = CellSample(adata, key, layer)
    columns = sample.typical(3) if genes is None else sample.chosen(genes)
    rows = read.positions(adata, "obs", cells)
    if cells is None:
        rows = np.unique(sample.rows[[sample.depth.total.argmin(), sample.depth.total.argmax()]])
    if len(rows) > MOST_PANELS:
        raise ValueError(f"{len(rows)} cells are too many to draw; choose at most {MOST_PANELS}.")
    gene_names = sample.names(columns)
    cell_names = read.names(adata, "obs")[rows]
    notes = _notes_on_misfit(sample, columns)
    marginals = list(sample.whole_fit.subset(rows, columns).marginals())
    axes_of = {"capture": style.capture_axis(sample.fit)}
    if sample.fit.capture_scale == "assumed":
        axes_of["p"] = 1, "p (at an assumed scale)"
    figure, axes = style.panels(len(marginals), 3, (3.4, 2.5))
    for ax, (parameter, posteriors, prior, gene, cell) in zip(axes, marginals, strict=True):
        unit, axis_label = axes_of.get(parameter, (1, parameter))
        _draw_densities(ax, list(posteriors.values()), prior, unit)
        ax.set(xlabel=axis_label, ylabel="relative density")
        title = gene_names[gene] if gene is not None else "all genes" if cell is None else cell_names[cell]
        ax.set_title(title, **style.PLAIN)
        if gene is not None and notes[gene]:
            ax.set_title(title + notes[gene], color=style.VERMILION, fontsize="medium", **style.PLAIN)
    style.legend(axes[0], loc="upper center", ncols=2)
    for ax, marginal in zip(axes, marginals, strict=True):
        if len(groups := list(marginal.posteriors)) > 1:
            outside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": "x-small"}
            style.legend(axes[min(2, len(axes) - 1)], ax.lines[: len(groups)], groups, **outside)
            break
    return style.finish(figure, show)


@documented
def compare(table: pd.DataFrame, *, ax: Axes | None = None, show: bool | None = None) -> Axes | None:
    """Plot how far each model falls short of the best on held-out cells, with two standard errors.

    Parameters
    ----------
    table
        The result of :func:`nbvcp.tl.compare`.
    {ax, show}

    Examples
    --------
    >>> import nbvcp as nv
    >>> table = nv.tl.compare(nv.datasets.pbmc(), {"default": {}, "own p": {"shared_p": False}})
    >>> ax = nv.pl.compare(table, show=False)
    """
    if not isinstance(table, pd.DataFrame) or not {"difference", "difference_se", "chosen"} <= set(table):
        raise TypeError("Pass the table that `nv.tl.compare(adata, models)` returns.")
    ax, y = style.axes(ax), np.arange(len(table))
    ax.axvline(0, color=style.GREY, linewidth=0.8)
    for rows, colour, marker, label in (
        (table["chosen"], style.BLUE, "D", "chosen"),
        (~table["chosen"], style.GREY, "o", "others"),
    ):
        part = table[rows]
        ax.errorbar(
            part["difference"],
            y[rows],
            xerr=2 * part["difference_se"],
            fmt=marker,
            color=colour,
            capsize=3,
            label=label,
        )
    ax.set_yticks(y, list(map(str, table.index)), **style.PLAIN)
    ax.set(xlabel="held-out log-likelihood less the best (nats a cell)", ylabel="model", ylim=(len(table) - 0.5, -0.5))
    style.legend(ax, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, markerscale=1)
    return style.finish(ax, show)


def draw_elbo(fit: Fit, ax: Axes | None) -> Axes:
    """Draw :func:`elbo`."""
    ax = style.axes(ax)
    loss = -fit.elbo
    steps = np.arange(1, len(loss) + 1)
    ax.plot(steps, loss, marker="." if len(steps) < _MOST_MARKED else "", color=style.BLUE)
    title = f"{'Converged' if fit.converged else 'Not converged'} after {len(steps):,} steps"
    ax.set(xlabel="step", ylabel="loss (nats)", title=title)
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    ax.yaxis.set_major_formatter("{x:,.10g}")

    # The first steps dwarf the last, which show only on a logarithmic scale. A step that was undone changes nothing.
    change = np.abs(np.diff(loss))
    if change.any():
        inset = ax.inset_axes((0.55, 0.55, 0.42, 0.35), xlim=ax.get_xlim(), yscale="log")
        style.dots(inset, steps[1:][change > 0], change[change > 0], style.BLUE)
        inset.set_title("change in each step", fontsize="x-small", pad=3)
        inset.tick_params(which="both", labelsize="x-small")
        inset.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    return ax


def _notes_on_misfit(sample: CellSample, columns: np.ndarray) -> list[str]:
    """Return a line for each gene's title, which is empty if the model describes the gene."""
    try:
        table = sample.goodness.loc[columns]
    except ValueError:
        if sample.layer is not None:
            raise
        return ["\nfit not checked: no counts"] * len(columns)  # the posteriors themselves need none
    ratio = table["residual_variance"]
    # The ratio of a gene that few cells show may be off by chance.
    sure = table.index.isin(sample.misfits.index) | (table["misfit_fdr"] < _FDR)
    return [
        f"\nmisfit (variance × {times(value)}): do not trust" if misfits else ""
        for value, misfits in zip(ratio, is_far_off(ratio) & sure, strict=True)
    ]


def _draw_densities(
    ax: Axes, posteriors: list[Any], prior: Callable[[np.ndarray], np.ndarray] | None, unit: float
) -> None:
    grids = [np.linspace(posterior.ppf(1e-4), posterior.isf(1e-4), 201)[1:-1] for posterior in posteriors]
    for k, (posterior, x) in enumerate(zip(posteriors, grids, strict=True)):
        ax.plot(x / unit, _peaked(posterior.pdf(x)), label="posterior" if k == 0 else None, **style.series_style(k))
    if prior is not None:
        x = np.linspace(np.min(grids), np.max(grids), 200)
        ax.plot(x / unit, _peaked(prior(x)), "--", color="black", linewidth=1, label="prior")
    ax.set(ylim=(0, 1.3), yticks=[0, 0.5, 1])
    ax.xaxis.set_major_locator(MaxNLocator(3))
    ax.ticklabel_format(axis="x", useOffset=False)


def _peaked(density: np.ndarray) -> np.ndarray:
    return density / max(np.nan_to_num(density, posinf=0).max(), 1e-300)

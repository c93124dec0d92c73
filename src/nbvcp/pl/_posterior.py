"""The plot of single parameters' priors and posteriors."""

from collections.abc import Callable
from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .._anndata import _reading as read
from .._anndata._subsample import MOST_PANELS, Subsample, format_ratio, is_far_off
from .._base._docs import documented
from .._models import Fit
from . import _style as style

_FDR = 0.05  # the usual level
_N_COLUMNS = 3
_TAIL = 1e-4  # of a posterior, left out at each end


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
    subsample = Subsample(adata, key, layer)
    columns = subsample.typical(3) if genes is None else subsample.chosen(genes)
    rows = _chosen_cells(subsample, cells)
    gene_names = subsample.names(columns)
    cell_names = read.names(adata, "obs")[rows]
    notes = _notes_on_misfit(subsample, columns)
    marginals = list(subsample.whole_fit.subset(rows, columns).marginals())

    figure, axes = style.panels(len(marginals), _N_COLUMNS, (3.4, 2.5))
    for ax, marginal in zip(axes, marginals, strict=True):
        unit, axis_label = _axis(marginal.parameter, subsample.fit)
        _draw_densities(ax, marginal.posteriors, marginal.prior, unit)
        ax.set_xlabel(axis_label)
        if marginal.gene is not None:
            _title_gene(ax, gene_names[marginal.gene], notes[marginal.gene])
        elif marginal.cell is not None:
            ax.set_title(cell_names[marginal.cell], **style.PLAIN)
        else:
            ax.set_title("all genes", **style.PLAIN)
    style.legend(axes[0], loc="upper center", ncols=2)
    _name_groups(axes, [list(marginal.posteriors) for marginal in marginals])
    return style.finish(figure, show)


def _chosen_cells(subsample: Subsample, cells: read.Selection) -> np.ndarray:
    if cells is None:
        totals = subsample.depth.total
        return np.unique(subsample.rows[[totals.argmin(), totals.argmax()]])
    rows = read.positions(subsample.adata, "obs", cells)
    if len(rows) > MOST_PANELS:
        raise ValueError(f"{len(rows)} cells are too many to draw; choose at most {MOST_PANELS}.")
    return rows


def _notes_on_misfit(subsample: Subsample, columns: np.ndarray) -> list[str]:
    """Return a line for each gene's title, which is empty if the model describes the gene."""
    try:
        table = subsample.goodness.loc[columns]
    except ValueError:
        if subsample.layer is not None:
            raise
        return ["fit not checked: no counts"] * len(columns)  # the posteriors themselves need none
    ratio = table["residual_variance"]
    # The ratio of a gene that few cells show may be off by chance.
    sure = table.index.isin(subsample.misfits.index) | (table["misfit_fdr"] < _FDR)
    return [
        f"misfit (variance × {format_ratio(value)}): do not trust" if misfits else ""
        for value, misfits in zip(ratio, is_far_off(ratio) & sure, strict=True)
    ]


def _title_gene(ax: Axes, name: str, note: str) -> None:
    if note:
        ax.set_title(f"{name}\n{note}", color=style.VERMILION, fontsize="medium", **style.PLAIN)
    else:
        ax.set_title(name, **style.PLAIN)


def _name_groups(axes: list[Axes], groups_of_panels: list[list[str]]) -> None:
    """If any parameter has a posterior for each group, name those beside the first row."""
    end_of_row = axes[:_N_COLUMNS][-1]
    for ax, groups in zip(axes, groups_of_panels, strict=True):
        if len(groups) > 1:
            style.legend(end_of_row, ax.lines[: len(groups)], groups, fontsize="x-small", **style.BESIDE)
            return


def _axis(parameter: str, fit: Fit) -> tuple[float, str]:
    """Return what to divide the parameter by, and the axis' label."""
    if parameter == "capture":
        return style.capture_axis(fit)
    if parameter == "p" and fit.capture_scale == "assumed":
        return 1, "p (at an assumed scale)"
    return 1, parameter


def _draw_densities(
    ax: Axes, posteriors: dict[str, Any], prior: Callable[[np.ndarray], np.ndarray] | None, unit: float
) -> None:
    """`posteriors` are SciPy's distributions, by group, and `prior` is a density."""
    grids = []
    for k, distribution in enumerate(posteriors.values()):
        x = np.linspace(distribution.ppf(_TAIL), distribution.isf(_TAIL), 201)[1:-1]
        label = "posterior" if k == 0 else None
        ax.plot(x / unit, _peaked(distribution.pdf(x)), label=label, **style.series_style(k))
        grids.append(x)
    if prior is not None:
        x = np.linspace(np.min(grids), np.max(grids), 200)
        ax.plot(x / unit, _peaked(prior(x)), "--", color="black", linewidth=1, label="prior")
    ax.set(ylabel="relative density", ylim=(0, 1.3), yticks=[0, 0.5, 1])
    ax.xaxis.set_major_locator(MaxNLocator(3))
    ax.ticklabel_format(axis="x", useOffset=False)


def _peaked(density: np.ndarray) -> np.ndarray:
    highest = np.nan_to_num(density, posinf=0).max()
    return density / max(highest, 1e-300)

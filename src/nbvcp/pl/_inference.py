"""Plots of whole fits: how one converged, and how several compare."""

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .._anndata._store import read_fit
from .._base._docs import documented
from .._models import Fit
from . import _style as style

_MOST_MARKED = 100  # steps; more markers merge into a band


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
    fit, _ = read_fit(adata, key)
    ax = draw_elbo(fit, ax)
    ax.set_title(ax.get_title() + style.parent_note(adata, fit), wrap=True)
    return style.finish(ax, show)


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
    ax = style.axes(ax)
    y = np.arange(len(table))
    ax.axvline(0, color=style.GREY, linewidth=0.8)

    def draw(rows: pd.Series, colour: str, marker: str, label: str) -> None:
        part = table[rows]
        errors = 2 * part["difference_se"]
        ax.errorbar(part["difference"], y[rows], xerr=errors, fmt=marker, color=colour, capsize=3, label=label)

    draw(table["chosen"], style.BLUE, "D", "chosen")
    draw(~table["chosen"], style.GREY, "o", "others")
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

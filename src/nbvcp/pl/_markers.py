"""The plot of a marker test: a volcano, and each sample's value of chosen genes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special

from .._anndata._marker_names import Selection, as_list
from .._anndata._marker_samples import sample_values
from .._anndata._marker_tables import as_table, chosen_comparisons, read_entry
from .._base._checks import positive
from .._base._docs import documented
from . import _style as style

_MOST_GENES = 23  # with the volcano, six rows of panels
_NAMED_HITS = 6  # in each direction
_LABEL_SPACING = 0.065  # of the axes' height
_LABEL_ROOM = 1.7  # the x axis reaches this many times the largest change
_SPREAD = 0.15  # of a side's points, to the left and to the right


@documented
def markers(
    adata: AnnData,
    group: Selection | None = None,
    *,
    within: Selection | None = None,
    genes: str | Sequence[str] | None = None,
    pval_cutoff: float = 0.05,
    key: str = "nbvcp_markers",
    show: bool | None = None,
) -> Figure | None:
    """Plot one comparison of :func:`~nbvcp.tl.markers` as a volcano, and each sample's value of chosen genes.

    A sample's value is its mean count at the comparison's equal depth. The comparison's offset is taken out, and
    covariates are not. Pairs are joined, and a cross marks a sample that the test left out.

    Parameters
    ----------
    adata
        An object whose markers have been tested.
    group, within
        The comparison's group and cell type. Either is needed only if several were tested.
    genes
        Genes to name in the volcano, in place of the strongest hits. If the test had `sample`, each also gets a panel.
    pval_cutoff
        The adjusted p-value below which a gene is coloured as a hit.
    key
        The key in `uns`.
    {show}

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.tl.markers(nv.datasets.pbmc(), "label", copy=True)
    >>> figure = nv.pl.markers(adata, "CD19+ B", show=False)
    """
    pval_cutoff = positive(pval_cutoff, "pval_cutoff", 1)
    entry = read_entry(adata, key)
    comparison = _one_comparison(chosen_comparisons(entry, group, within))
    table = as_table(entry, comparison)
    chosen = _chosen_genes(table, genes)
    values = sample_values(entry, comparison.index[0], chosen["names"].tolist())
    group_name = comparison["group"].iloc[0]
    reference_name = str(entry["params"]["reference"])

    figure, axes = style.panels(1 + len(values), 4, (3.6, 3.3) if values else (5.0, 4.2))
    _volcano(axes[0], table, chosen, pval_cutoff)
    cell_type = f"{comparison['within'].iloc[0]}: " if "within" in comparison else ""
    axes[0].set_title(f"{cell_type}{group_name} against {reference_name}", **style.PLAIN)
    for ax, of_gene, (_, result) in zip(axes[1:], values, chosen.iterrows(), strict=False):
        _by_sample(ax, of_gene, (reference_name, group_name))
        ax.set_title(_summary(result), **style.PLAIN)
    return style.finish(figure, show)


def _one_comparison(labels: pd.DataFrame) -> pd.DataFrame:
    for column in labels:
        choices = labels[column].unique().tolist()
        if len(choices) > 1:
            raise ValueError(f"The plot shows one comparison: pass one of {choices} as `{column}`.")
    return labels[:1]


def _chosen_genes(table: pd.DataFrame, genes: str | Sequence[str] | None) -> pd.DataFrame:
    wanted = as_list(genes)
    if len(wanted) > _MOST_GENES:
        raise ValueError(f"`genes` names {len(wanted)} genes, but one figure holds at most {_MOST_GENES}.")
    by_name = table.drop_duplicates("names").set_index("names", drop=False)
    unknown = [name for name in wanted if name not in by_name.index]
    if unknown:
        raise KeyError(f"`genes` has names that were not tested: {unknown}.")
    return by_name.loc[wanted]


def _summary(result: pd.Series) -> str:
    ambient = " (could be ambient)" if result.get("ambient_explains", False) else ""
    adjusted = f"{result['pvals_adj']:.1g}" if result["pvals_adj"] < 0.01 else f"{result['pvals_adj']:.2f}"
    return f"{result['names']}{ambient}\nlog2 change {result['logfoldchanges']:+.1f}, adjusted p {adjusted}"


def _height(table: pd.DataFrame) -> np.ndarray:
    """Return -log10 p from the scores, since the p-values of the best markers round to 0."""
    z = np.abs(table["scores"].to_numpy(float))
    log_p = special.log_ndtr(-z) + np.log(2)
    return -log_p / np.log(10)


def _volcano(ax: Axes, table: pd.DataFrame, chosen: pd.DataFrame, pval_cutoff: float) -> None:
    significant = table["pvals_adj"] < pval_cutoff
    ambient = significant & table.get("ambient_explains", False)
    up = significant & ~ambient & (table["logfoldchanges"] > 0)
    down = significant & ~ambient & ~up
    style.dots(
        ax, table["logfoldchanges"][~significant], _height(table[~significant]), style.PALE_GREY, among=len(table)
    )
    kinds = (down, style.BLUE, "down"), (up, style.VERMILION, "up"), (ambient, style.GREEN, "could be ambient")
    for hits, color, name in kinds:
        if hits.any():
            label = f"{hits.sum():,} {name}"
            style.dots(ax, table["logfoldchanges"][hits], _height(table[hits]), color, label)
    reach = _LABEL_ROOM * max(table["logfoldchanges"].abs().max(), 1)
    top = 1.25 * max(_height(table).max(), 1)  # with room for the legend
    ax.set(xlabel="log2 fold change", ylabel="−log10 p", xlim=(-reach, reach), ylim=(0, top))
    if significant.any():
        style.legend(ax, loc="upper center", ncols=3, columnspacing=0.4, handletextpad=0, borderaxespad=0.1)

    named = chosen if len(chosen) else pd.concat([table[up].head(_NAMED_HITS), table[down].tail(_NAMED_HITS)])
    _name_genes(ax, named[named["logfoldchanges"] >= 0], "right")
    _name_genes(ax, named[named["logfoldchanges"] < 0], "left")


def _name_genes(ax: Axes, table: pd.DataFrame, edge: str) -> None:
    """Name points from a column at one edge, each as near its own height as the others allow."""
    table = table.iloc[np.argsort(-_height(table), kind="stable")]
    spacing = min(_LABEL_SPACING, 0.8 / max(len(table), 1))
    x = 0.99 if edge == "right" else 0.01
    inner_end = 0 if edge == "right" else 1  # of the label, where its line starts
    line = {"arrowstyle": "-", "color": style.GREY, "linewidth": 0.4, "relpos": (inner_end, 0.5)}
    y = 1.0
    for rank, (name, change, height) in enumerate(
        zip(table["names"], table["logfoldchanges"], _height(table), strict=True)
    ):
        beside_point = height / ax.get_ylim()[1]
        lowest = spacing * (len(table) - rank)  # leaves room for the names still to come
        y = max(min(beside_point, y - spacing), lowest)
        ax.annotate(
            str(name),
            (change, height),
            xytext=(x, y),
            textcoords="axes fraction",
            ha=edge,
            va="center",
            fontsize="x-small",
            arrowprops=line,
            **style.PLAIN,
        )


def _by_sample(ax: Axes, values: pd.DataFrame, sides: tuple[str, str]) -> None:
    """Draw the reference at 0 and the group at 1. A sample has the same shift on both sides."""
    codes, samples = pd.factorize(values["sample"])
    shift = np.linspace(-_SPREAD, _SPREAD, len(samples))[codes]
    values = values.assign(x=values["in_group"].astype(float) + shift)
    pairs = values[values["paired"]].sort_values(["sample", "in_group"])
    x = pairs["x"].to_numpy().reshape(-1, 2)
    y = pairs["value"].to_numpy().reshape(-1, 2)
    ax.plot(x.T, y.T, color=style.PALE_GREY, linewidth=0.8)
    for in_group, color in ((False, style.BLUE), (True, style.VERMILION)):
        used = values[values["used"] & (values["in_group"] == in_group)]
        ax.plot(used["x"], used["value"], "o", markersize=5, color=color, clip_on=False)
    top = 1.05 * values["value"].max() or 1
    if not values["used"].all():
        top *= 1.15  # room for the legend
        left_out = values[~values["used"]]
        ax.plot(left_out["x"], left_out["value"], "x", color=style.GREY, label="left out", clip_on=False)
        style.legend(ax, markerscale=1, handletextpad=0, frameon=True, loc="upper center")
    ax.set_xticks([0, 1], sides, **style.PLAIN)
    ax.set(xlim=(-0.5, 1.5), ylim=(0, top), ylabel="mean count at equal depth")

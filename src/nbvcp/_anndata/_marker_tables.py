"""The marker test's entry in `uns`: Scanpy's record arrays, with a field for each comparison, and a table of those."""

from typing import TypeGuard

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analysis.markers import Absence, Comparison, Design, MarkerTest, Outcome
from .._base import _messages as messages
from ._marker_names import Entry, Selection, as_text
from ._marker_samples import sample_sums, unused_pseudobulks

COLUMNS = (
    "names",
    "scores",
    "logfoldchanges",
    "logfoldchanges_lower",
    "logfoldchanges_upper",
    "pvals",
    "pvals_adj",
    "mean_group",
    "mean_reference",
    "pct_nz_group",
    "pct_nz_reference",
    "ambient_share",  # this and the next only with `sample` and `within`
    "ambient_explains",
)
_TYPES = dict.fromkeys(COLUMNS, np.float32) | {
    "names": object,
    "pvals": np.float64,
    "pvals_adj": np.float64,
    "ambient_explains": bool,
}
_MOST_NAMED = 3  # in a warning


def is_ours(entry: object) -> TypeGuard[Entry]:
    """Tell whether an entry of `uns` is the marker test's."""
    if not isinstance(entry, dict):
        return False
    params = entry.get("params")
    return isinstance(params, dict) and params.get("method") == "nbvcp"


def as_entry(table: pd.DataFrame, tested: list[Comparison], test: MarkerTest, genes: np.ndarray) -> Entry:
    """Rank the genes of each comparison that was not `skipped`, and add its particulars to the table."""
    names = table["name"][table["skipped"] == ""]
    entry: Entry = {}
    particulars = []
    absences = []
    left_out = []
    for name, comparison, outcome in zip(names, tested, test.outcomes(), strict=True):
        order = np.argsort(-outcome.contrast.score, kind="stable")
        for column, values in _columns(outcome, genes).items():
            if column not in entry:
                entry[column] = np.recarray(len(genes), [(field, _TYPES[column]) for field in names])
            entry[column][name] = values[order]
        particulars.append(_particulars(outcome))
        absences += [(name, absence) for absence in outcome.absences]
        left_out += unused_pseudobulks(name, comparison, outcome, test.design)
    _warn_of_join(absences, test.design)
    entry["comparisons"] = table.join(pd.DataFrame(particulars, names.index))
    if left_out:
        entry["left_out"] = pd.DataFrame(left_out).rename(index=str)
    return entry | sample_sums(test, tested, genes)


def _columns(outcome: Outcome, genes: np.ndarray) -> dict[str, np.ndarray]:
    columns = {
        "names": genes,
        "scores": outcome.contrast.score,
        "logfoldchanges": outcome.contrast.change / np.log(2),
        "logfoldchanges_lower": outcome.contrast.lower / np.log(2),
        "logfoldchanges_upper": outcome.contrast.upper / np.log(2),
        "pvals": outcome.pvals,
        "pvals_adj": outcome.pvals_adj,
        "mean_group": outcome.group.mean,
        "mean_reference": outcome.reference.mean,
        "pct_nz_group": outcome.group.detected,
        "pct_nz_reference": outcome.reference.detected,
    }
    if outcome.ambient is not None:
        columns["ambient_share"] = outcome.ambient.share
        columns["ambient_explains"] = outcome.ambient.explains
    return columns


def _particulars(outcome: Outcome) -> dict[str, float]:
    n_group, n_reference = outcome.n_replicates
    return {
        "n_group": n_group,
        "n_reference": n_reference,
        "n_pairs": outcome.replicates.layout.n_pairs if outcome.replicates else 0,
        "offset": outcome.offset / np.log(2),
        "depth": outcome.equal_depth,
    }


def _warn_of_join(absences: list[tuple[str, Absence]], design: Design) -> None:
    largest = sorted(absences, key=lambda named: -named[1].n_genes)[:_MOST_NAMED]
    places = [_place(name, absence, design) for name, absence in largest]
    if places:
        messages.warn(
            f"Many well-expressed genes are exactly zero in all cells of a sample or side: {', '.join(places)}. An "
            'outer join (`concat(join="outer")`) does that to genes that a sample lacks or names differently, and '
            'they then pass for markers. Give the genes the same names in all samples, or use `join="inner"`.'
        )


def _place(name: str, absence: Absence, design: Design) -> str:
    cells = f"{name!r}" if absence.in_group else f"the reference of {name!r}"
    if design.samples is not None and absence.sample is not None:
        cells = f"sample {design.samples.names[absence.sample]!r} of {cells}"
    return f"{absence.n_genes:,} in {cells}"


def read_entry(adata: AnnData, key: str) -> Entry:
    """Return the stored results, under the groups' present names."""
    entry = adata.uns.get(key)
    if not is_ours(entry):
        raise ValueError(f"There are no markers under {key!r}: run `nv.tl.markers(adata, groupby)` first.")
    _follow_renaming(entry)
    return entry


def _follow_renaming(entry: Entry) -> None:
    """`AnnData.rename_categories` renames the fields of record arrays, and knows nothing of the tables beside them."""
    if "comparisons" not in entry:
        return
    table = entry["comparisons"]
    stored = table["name"][table["skipped"] == ""]
    renamed = {old: new for old, new in zip(stored, _fields(entry), strict=True) if old != new}
    if not renamed:
        return
    for part in {"comparisons", "left_out"} & set(entry):
        entry[part] = entry[part].assign(name=[renamed.get(name, name) for name in entry[part]["name"]])
    if "within" not in table:
        groups = {group: renamed.get(name, group) for name, group in zip(table["name"], table["group"], strict=True)}
        for part in {"comparisons", "samples"} & set(entry):
            entry[part] = entry[part].assign(group=[groups.get(group, group) for group in entry[part]["group"]])


def _fields(entry: Entry) -> list[str]:
    return list(np.asarray(entry["names"]).dtype.names or ())


def chosen_comparisons(entry: Entry, group: Selection | None, within: Selection | None) -> pd.DataFrame:
    """Return the `within` (if any) and `group` of the tested comparisons that have these labels, by their names."""
    if "comparisons" in entry:
        by_name = entry["comparisons"].astype(str).set_index("name")
        labels = by_name.loc[_fields(entry)].filter(["within", "group"])
    else:  # as the first release stored them
        labels = pd.DataFrame({"group": _fields(entry)}, index=_fields(entry))
    if within is not None and "within" not in labels:
        raise ValueError("These markers were tested without `within`.")
    for column, chosen in (("within", within), ("group", group)):
        if chosen is not None:
            labels = _rows_with(labels, column, chosen)
    return labels


def _rows_with(labels: pd.DataFrame, column: str, chosen: Selection) -> pd.DataFrame:
    """Keep the rows that have the `chosen` values, in the order of those."""
    tested = labels[column].unique().tolist()
    wanted = as_text(chosen, tested)
    if not wanted:
        raise ValueError(f"`{column}` selects nothing.")
    unknown = [name for name in wanted if name not in tested]
    if unknown:
        raise KeyError(f"{unknown} were not tested; these were: {tested}.")
    return pd.concat([labels[labels[column] == name] for name in wanted])


def as_table(entry: Entry, labels: pd.DataFrame) -> pd.DataFrame:
    """Stack the comparisons that `labels` lists by name, each under its labels."""
    n_genes = len(entry["names"])
    comparison_of_row = np.repeat(np.arange(len(labels)), n_genes)
    table = labels.iloc[comparison_of_row].reset_index(drop=True)
    for column in COLUMNS:
        if column in entry:
            records = np.asarray(entry[column])
            table[column] = np.concatenate([records[name] for name in labels.index])
    return table

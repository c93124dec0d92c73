"""The marker test's entry in `uns`: Scanpy's record arrays, with a field for each comparison, and a table of those."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analysis.markers import Absence, Comparison, Design, MarkerTest, Outcome
from .._base import _messages as messages
from ._marker_names import Selection, as_text
from ._marker_samples import sample_sums, unused_sums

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


def is_ours(entry: object) -> bool:
    """Tell whether an entry of `uns` is the marker test's."""
    return (
        isinstance(entry, dict) and isinstance(params := entry.get("params"), dict) and params.get("method") == "nbvcp"
    )


def as_entry(table: pd.DataFrame, tested: list[Comparison], test: MarkerTest, genes: np.ndarray) -> dict[str, Any]:
    """Rank the genes of each comparison that was not `skipped`, and add its particulars to the table."""
    names = table["name"][table["skipped"] == ""]
    entry: dict[str, Any] = {}
    particulars = []
    absences = []
    left_out = []
    for name, comparison, outcome in zip(names, tested, test.outcomes(), strict=True):
        order = np.argsort(-outcome.contrast.score, kind="stable")
        for column, values in zip(COLUMNS, (genes, *_columns(outcome)), strict=False):
            if column not in entry:
                entry[column] = np.recarray(len(genes), [(field, _TYPES[column]) for field in names])
            entry[column][name] = values[order]
        particulars.append(_particulars(outcome))
        absences += [(name, absence) for absence in outcome.absences]
        left_out += unused_sums(name, comparison, outcome, test.design)
    _warn_of_join(absences, test.design)
    entry["comparisons"] = table.join(pd.DataFrame(particulars, names.index))
    if left_out:
        entry["left_out"] = pd.DataFrame(left_out).rename(index=str)
    return entry | sample_sums(test, tested, genes)


def _columns(outcome: Outcome) -> tuple[np.ndarray, ...]:
    *changes, scores = outcome.contrast
    in_log2 = [values / np.log(2) for values in changes]
    pvals = outcome.pvals, outcome.pvals_adj
    return scores, *in_log2, *pvals, *outcome.means, *outcome.detected, *(outcome.ambient or ())


def _particulars(outcome: Outcome) -> dict[str, float]:
    return {
        "n_group": outcome.n_replicates[0],
        "n_reference": outcome.n_replicates[1],
        "n_pairs": outcome.replicates.layout.n_pairs if outcome.replicates else 0,
        "offset": outcome.offset / np.log(2),
        "depth": outcome.equal_depth,
    }


def _warn_of_join(absences: list[tuple[str, Absence]], design: Design) -> None:
    places = []
    for name, (in_group, sample, n_genes) in sorted(absences, key=lambda entry: -entry[1].n_genes)[:_MOST_NAMED]:
        side = f"{name!r}" if in_group else f"the reference of {name!r}"
        of_sample = "" if design.samples is None or sample is None else f"sample {design.samples.names[sample]!r} of "
        places.append(f"{n_genes:,} in {of_sample}{side}")
    if places:
        messages.warn(
            f"Many well-expressed genes are exactly zero in all cells of a sample or side: {', '.join(places)}. An "
            'outer join (`concat(join="outer")`) does that to genes that a sample lacks or names differently, and '
            'they then pass for markers. Give the genes the same names in all samples, or use `join="inner"`.'
        )


def read_entry(adata: AnnData, key: str) -> dict[str, Any]:
    """Return the stored results, under the groups' present names."""
    entry = adata.uns.get(key)
    if not is_ours(entry):
        raise ValueError(f"There are no markers under {key!r}: run `nv.tl.markers(adata, groupby)` first.")
    _follow_renaming(entry)
    return entry


def _follow_renaming(entry: dict[str, Any]) -> None:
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


def _fields(entry: dict[str, Any]) -> list[str]:
    return list(np.asarray(entry["names"]).dtype.names or ())


def chosen_comparisons(entry: dict[str, Any], group: Selection | None, within: Selection | None) -> pd.DataFrame:
    """Return the `within` (if any) and `group` of the tested comparisons that have these labels, by their names."""
    if "comparisons" in entry:
        labels = entry["comparisons"].astype(str).set_index("name").loc[_fields(entry)].filter(["within", "group"])
    else:  # as the first release stored them
        labels = pd.DataFrame({"group": _fields(entry)}, index=_fields(entry))
    if within is not None and "within" not in labels:
        raise ValueError("These markers were tested without `within`.")
    for column, chosen in (("within", within), ("group", group)):
        if chosen is not None:
            tested = labels[column].unique().tolist()
            wanted = as_text(chosen, tested)
            if not wanted:
                raise ValueError(f"`{column}` selects nothing.")
            if unknown := [name for name in wanted if name not in tested]:
                raise KeyError(f"{unknown} were not tested; these were: {tested}.")
            labels = pd.concat([labels[labels[column] == name] for name in wanted])
    return labels


def as_table(entry: dict[str, Any], labels: pd.DataFrame) -> pd.DataFrame:
    """Stack the comparisons that `labels` lists by name, each under its labels."""
    records = {column: np.asarray(entry[column]) for column in COLUMNS if column in entry}
    stacked = {column: np.concatenate([values[name] for name in labels.index]) for column, values in records.items()}
    return (
        labels.iloc[np.repeat(np.arange(len(labels)), len(records["names"]))].reset_index(drop=True).assign(**stacked)
    )

"""The marker test's entry in `uns`: Scanpy's record arrays, with a field for each comparison, and a table of those."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

from .._analysis.markers import Outcome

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
)
_TYPES = dict.fromkeys(COLUMNS, np.float32) | {"names": object, "pvals": np.float64, "pvals_adj": np.float64}


def is_ours(entry: object) -> bool:
    """Tell whether an entry of `uns` is the marker test's."""
    return (
        isinstance(entry, dict) and isinstance(params := entry.get("params"), dict) and params.get("method") == "nbvcp"
    )


def as_entry(comparisons: pd.DataFrame, outcomes: Iterable[Outcome], genes: np.ndarray) -> dict[str, Any]:
    """Rank the genes of each comparison that was not `skipped`, and add its particulars to the table."""
    tested = comparisons[comparisons["skipped"] == ""]
    tables = {column: np.empty((len(tested), len(genes)), dtype) for column, dtype in _TYPES.items()}
    particulars = []
    for row, outcome in enumerate(outcomes):
        order = np.argsort(-outcome.contrast.score, kind="stable")
        for column, values in zip(COLUMNS, (genes, *_columns(outcome)), strict=True):
            tables[column][row] = values[order]
        particulars.append((*outcome.replicates, outcome.n_pairs, outcome.offset / np.log(2), outcome.equal_depth))
    added = pd.DataFrame(particulars, tested.index, ["n_group", "n_reference", "n_pairs", "offset", "depth"])
    entry = {
        column: np.rec.fromarrays(list(table), dtype=[(name, table.dtype) for name in tested["name"]])
        for column, table in tables.items()
    }
    return entry | {"comparisons": comparisons.join(added)}


def _columns(outcome: Outcome) -> tuple[np.ndarray, ...]:
    *changes, scores = outcome.contrast
    pvals, adjusted = 2 * special.ndtr(-np.abs(scores)), np.ones(len(scores))
    # Genes that neither side shows are no tests, and would only dilute the correction.
    adjusted[outcome.seen] = stats.false_discovery_control(pvals[outcome.seen])
    return scores, *(values / np.log(2) for values in changes), pvals, adjusted, *outcome.means, *outcome.detected


def as_table(entry: dict[str, Any], labels: pd.DataFrame) -> pd.DataFrame:
    """Stack the comparisons that `labels` lists by name, each under its labels."""
    records = {column: np.asarray(entry[column]) for column in COLUMNS if column in entry}
    stacked = {column: np.concatenate([values[name] for name in labels.index]) for column, values in records.items()}
    return (
        labels.iloc[np.repeat(np.arange(len(labels)), len(records["names"]))].reset_index(drop=True).assign(**stacked)
    )


def comparison_labels(entry: dict[str, Any]) -> pd.DataFrame:
    """Return the `within` (if any) and `group` of each comparison that was tested, by its name."""
    names = list(np.asarray(entry["names"]).dtype.names or ())
    if entry["params"].get("within") is None:
        return pd.DataFrame({"group": names}, index=names)
    return entry["comparisons"].set_index("name").loc[names, ["within", "group"]].astype(str)

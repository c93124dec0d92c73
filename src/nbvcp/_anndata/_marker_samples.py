"""The samples' sums that a marker test keeps, so that its plot needs neither the counts nor `obs`.

In the entry, the table `samples` describes the rows of the matrix `sums`, and `genes` names its columns. The table
`left_out`, if there is one, lists the sums that a comparison did not use.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from .._analysis.markers import Comparison, Design, MarkerTest, Outcome
from .._base import _messages as messages

_SIDES = ("group", "reference")


def sample_sums(test: MarkerTest, tested: list[Comparison], genes: np.ndarray) -> dict[str, Any]:
    """Keep each sum once, however many comparisons it is in. That takes less room than the counts themselves."""
    design = test.design
    if design.samples is None:
        return {}
    in_tested_stratum = np.isin(np.arange(design.shape[0]), [comparison.stratum for comparison in tested])
    units = np.flatnonzero(design.cells() * in_tested_stratum[:, None, None])
    names = {"within": design.strata.names, "group": design.groups.names, "sample": design.samples.names}
    samples = pd.DataFrame(index=np.arange(len(units)).astype(str))
    for column, codes in zip(names, np.unravel_index(units, design.shape), strict=True):
        samples[column] = np.array(names[column], dtype=object)[codes]
    samples["cells"], samples["molecules"] = test.sums.cells_and_totals(units)
    sums = test.sums.molecules(units, test.genes.reported)
    # Made from its parts, the matrix gets 32-bit indices, which R can read.
    compact = sparse.csr_matrix((sums.data.astype(np.float32), sums.indices, sums.indptr), shape=sums.shape)
    return {"samples": samples if design.nested else samples.drop(columns="within"), "sums": compact, "genes": genes}


def unused_sums(name: str, comparison: Comparison, outcome: Outcome, design: Design) -> list[dict[str, str | int]]:
    """List the samples that have cells on a side but were not used there, and log those that were too small."""
    if design.samples is None or comparison.replicates is None or outcome.replicates is None:
        return []
    listed: list[dict[str, str | int]] = []
    for row in outcome.replicates.unused:
        side, sample = divmod(row, design.n_samples)
        cells = outcome.replicates.cells[row]
        listed.append({"name": name, "sample": design.samples.names[sample], "side": _SIDES[side], "cells": cells})
    if len(listed) > len(comparison.replicates.unused):
        samples = list(dict.fromkeys(unused["sample"] for unused in listed))
        messages.info(f"    {name!r} has samples with too few cells to trust; leaving out {samples}")
    return listed


def sample_values(entry: dict[str, Any], name: str, genes: list[str]) -> list[pd.DataFrame]:
    """Return a table for each gene: `sample`, `in_group`, `used`, `paired`, and the mean count as `value`.

    There are none if the cells were the replicates, or if the entry has no sums.
    """
    if not genes or "sample" not in entry["params"]:
        return []
    if "sums" not in entry:
        messages.warn(
            "These results are from before the samples' values were kept: run `nv.tl.markers` again for them."
        )
        return []
    comparison = entry["comparisons"].set_index("name").loc[name]
    units = entry["samples"].reset_index(drop=True)
    if "within" in units:
        units = units[units["within"] == comparison["within"]]
    if entry["params"]["reference"] != "rest":
        units = units[units["group"].isin([comparison["group"], entry["params"]["reference"]])]
    keys = [units["sample"].astype(str), (units["group"] == comparison["group"]).rename("in_group")]
    columns = [list(entry["genes"]).index(gene) for gene in genes]
    counts = pd.DataFrame(entry["sums"][:, columns].toarray()).loc[units.index].groupby(keys).sum()
    molecules = units["molecules"].groupby(keys).sum()

    sums = molecules.index.to_frame(index=False)
    sums["used"] = ~molecules.index.isin(_left_out(entry, name))
    on_both_sides = sums["used"].groupby(sums["sample"]).transform("sum") == len(_SIDES)
    sums["paired"] = on_both_sides & (comparison["n_pairs"] > 0)
    scale = comparison["depth"] / molecules.to_numpy() / 2 ** (comparison["offset"] * sums["in_group"])
    return [sums.assign(value=counts[column].to_numpy() * scale) for column in counts]


def _left_out(entry: dict[str, Any], name: str) -> list[tuple[str, bool]]:
    if "left_out" not in entry:
        return []
    table = entry["left_out"][entry["left_out"]["name"] == name]
    return list(zip(table["sample"], table["side"] == _SIDES[0], strict=True))

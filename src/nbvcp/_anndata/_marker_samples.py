"""The units' sums that a marker test keeps, so that its plot needs neither the counts nor `obs`.

In the entry, the table `samples` describes the rows of the matrix `sums`, and `genes` names its columns. The table
`left_out`, if there is one, lists the pseudobulks that a comparison did not use.
"""

import numpy as np
import pandas as pd
from scipy import sparse

from .._analysis.markers import Comparison, Design, MarkerTest, Outcome
from .._base import _messages as messages
from ._marker_names import Entry

_SIDES = ("group", "reference")


def sample_sums(test: MarkerTest, tested: list[Comparison], genes: np.ndarray) -> Entry:
    """Keep each sum once, however many comparisons it is in. That takes less room than the counts themselves."""
    design = test.design
    if design.samples is None:
        return {}
    in_tested_stratum = np.isin(np.arange(design.shape.strata), [comparison.stratum for comparison in tested])
    units = np.flatnonzero((design.cells() > 0) & in_tested_stratum[:, None, None])
    names = {"within": design.strata.names, "group": design.groups.names, "sample": design.samples.names}
    samples = pd.DataFrame(index=np.arange(len(units)).astype(str))
    for column, codes in zip(names, np.unravel_index(units, design.shape), strict=True):
        samples[column] = np.array(names[column], dtype=object)[codes]
    samples["cells"], samples["molecules"] = test.sums.cells_and_totals(units)
    sums = test.sums.molecules(units, test.genes.reported)
    # Made from its parts, the matrix gets 32-bit indices, which R can read.
    compact = sparse.csr_matrix((sums.data.astype(np.float32), sums.indices, sums.indptr), shape=sums.shape)
    if not design.nested:
        samples = samples.drop(columns="within")
    return {"samples": samples, "sums": compact, "genes": genes}


def unused_pseudobulks(
    name: str, comparison: Comparison, outcome: Outcome, design: Design
) -> list[dict[str, str | int]]:
    """List the samples that have cells on a side but were not used there, and log those that were too small."""
    if design.samples is None or comparison.replicates is None or outcome.replicates is None:
        return []
    listed: list[dict[str, str | int]] = []
    for row in outcome.replicates.unused:
        side, sample = divmod(row, design.shape.samples)
        cells = outcome.replicates.cells[row]
        listed.append({"name": name, "sample": design.samples.names[sample], "side": _SIDES[side], "cells": cells})
    if len(listed) > len(comparison.replicates.unused):
        samples = list(dict.fromkeys(unused["sample"] for unused in listed))
        messages.info(f"    {name!r} has samples with too few cells to trust; leaving out {samples}")
    return listed


def sample_values(entry: Entry, name: str, genes: list[str]) -> list[pd.DataFrame]:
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
    units = _units_of(entry, comparison)
    in_group = (units["group"] == comparison["group"]).rename("in_group")
    pseudobulk = [units["sample"].astype(str), in_group]
    columns = [list(entry["genes"]).index(gene) for gene in genes]
    counts_of_units = pd.DataFrame(entry["sums"][:, columns].toarray()).loc[units.index]
    counts = counts_of_units.groupby(pseudobulk).sum()
    molecules = units["molecules"].groupby(pseudobulk).sum()

    table = molecules.index.to_frame(index=False)
    table["used"] = ~molecules.index.isin(_left_out(entry, name))
    n_sides = table["used"].groupby(table["sample"]).transform("sum")
    table["paired"] = (n_sides == len(_SIDES)) & (comparison["n_pairs"] > 0)
    offset = np.where(table["in_group"], comparison["offset"], 0)
    scale = comparison["depth"] / molecules.to_numpy() / 2**offset
    return [table.assign(value=counts[column].to_numpy() * scale) for column in counts]


def _units_of(entry: Entry, comparison: pd.Series) -> pd.DataFrame:
    """Return the rows of `samples` that are on either side, indexed by their positions."""
    units = entry["samples"].reset_index(drop=True)
    reference = entry["params"]["reference"]
    if "within" in units:
        units = units[units["within"] == comparison["within"]]
    if reference != "rest":
        units = units[units["group"].isin([comparison["group"], reference])]
    return units


def _left_out(entry: Entry, name: str) -> list[tuple[str, bool]]:
    """Return the sample of each pseudobulk that this comparison did not use, and whether it is in the group."""
    if "left_out" not in entry:
        return []
    table = entry["left_out"]
    table = table[table["name"] == name]
    return list(zip(table["sample"], table["side"] == "group", strict=True))

"""From columns of `obs` to the comparisons of a marker test, under the names that users and Scanpy see."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analysis.markers import Comparison, Design
from .._base import _messages as messages
from . import _reading as read

_MOST_SAMPLES = 5000  # each takes a few dense rows of genes in every comparison


def read_design(adata: AnnData, groupby: str, sample: str | None, within: str | None) -> Design:
    """Read the labels. For now a cell's total is 1, or 0 if it lacks a sample or a stratum."""
    if len({groupby, sample, within} - {None}) < sum(name is not None for name in (groupby, sample, within)):
        raise ValueError("`groupby`, `sample` and `within` must be different columns.")
    groups, strata = read.group_labels(adata, str(groupby)), read.group_labels(adata, within, "within")
    samples = None if sample is None else read.group_labels(adata, sample, "sample", most=_MOST_SAMPLES)
    labelled = np.ones(adata.n_obs, dtype=np.int64)
    for name, labels in ((within, strata), (sample, samples)):
        if labels is not None and read.UNLABELLED in labels.names:
            missing = labels.codes == labels.names.index(read.UNLABELLED)
            messages.warn(f"{missing.sum():,} cells have no value in `obs[{name!r}]`, and are left out.")
            labelled[missing] = 0
    return Design(groups, strata, samples, None, labelled)


def choose_comparisons(design: Design, groupby: str, groups: Any, reference: str) -> tuple[Design, list[Comparison]]:
    """Return the design with its reference, and the comparisons that were asked for."""
    codes, names = design.groups
    usable = [name for name, molecules in zip(names, np.bincount(codes, design.totals), strict=True) if molecules > 0]
    baseline = [] if reference == "rest" else [str(reference)]
    wanted = (
        [name for name in usable if name != read.UNLABELLED]
        if groups is None
        else list(map(str, np.atleast_1d(groups)))
    )
    if unknown := [name for name in wanted + baseline if name not in usable]:
        raise ValueError(f"`obs[{groupby!r}]` has no group {unknown}, or only empty cells in it; it has {usable}.")
    if reference == "rest" and "rest" in usable and len(usable) > 2:
        messages.warn('`reference="rest"` means all other cells. To compare with the group of that name, rename it.')
    tested = [name for name in dict.fromkeys(wanted) if name not in baseline]
    if len(usable) < 2 or not tested:
        raise ValueError(f"Markers need two groups to compare, but `obs[{groupby!r}]` leaves only {tested + baseline}.")
    strata = [number for number, name in enumerate(design.strata.names) if name != read.UNLABELLED]
    if len(strata) * len(names) > read.MAX_GROUPS:
        raise ValueError(
            f"{len(names)} groups within {len(strata)} values are more than {read.MAX_GROUPS} in all: take a subset."
        )
    comparisons = [Comparison(stratum, names.index(name)) for stratum in strata for name in tested]
    return design._replace(reference=names.index(baseline[0]) if baseline else None), comparisons


def list_comparisons(design: Design, comparisons: list[Comparison], *, nested: bool) -> pd.DataFrame:
    """List the comparisons, and name those that cannot be made."""
    table = pd.DataFrame(
        [
            (_name(design, *one, nested=nested), design.strata.names[one.stratum], design.groups.names[one.group])
            for one in comparisons
        ],
        index=np.arange(len(comparisons)).astype(str),
        columns=["name", "within", "group"],
    ).assign(skipped=design.obstacles(comparisons))
    skipped = table[table["skipped"] != ""]
    reasons = "; ".join(
        f"{name!r} has {reason}" for name, reason in zip(skipped["name"], skipped["skipped"], strict=True)
    )
    if len(skipped) == len(table):
        raise ValueError(f"There are too few replicates for any test: {reasons}.")
    if len(skipped):
        messages.warn(f"Not tested, for too few replicates: {reasons}.")
    unused = {
        name: n for name, one in zip(table["name"], comparisons, strict=True) if (n := design.unused_samples(one))
    }
    if unused:
        messages.warn(
            f"Samples without a partner are left out (by comparison: {unused}), since beside pairs they count only if "
            "there are three, with some on each side. To use all without pairing, give each its own name in `sample`."
        )
    return table if nested else table.drop(columns="within")


def _name(design: Design, stratum: int, group: int, *, nested: bool) -> str:
    return f"{design.strata.names[stratum]}: " * nested + design.groups.names[group]


def text_labels(design: Design, *, nested: bool) -> pd.Categorical:
    """Return each cell's group under the name that it has in the results."""
    n_strata, n_groups, _ = design.shape
    names = [_name(design, *pair, nested=nested) for pair in np.ndindex(n_strata, n_groups)]
    labels = pd.Categorical.from_codes(design.strata.codes * n_groups + design.groups.codes, names)
    return labels.remove_categories([name for name in names if read.UNLABELLED in name]).remove_unused_categories()

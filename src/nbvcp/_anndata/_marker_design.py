"""From columns of `obs` to the comparisons of a marker test."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analysis.markers import Comparison, Covariate, Design
from .._base import _messages as messages
from . import _reading as read
from ._marker_names import Selection, as_text, comparison_names

_MOST_SAMPLES = 5000  # each takes a few dense rows of genes in every comparison


def read_design(
    adata: AnnData, groupby: str, sample: str | None, within: str | None, covariates: str | Sequence[str] | None
) -> Design:
    """Read the labels. For now a cell's total is 1, or 0 if it lacks a sample."""
    if len({groupby, sample, within} - {None}) < sum(name is not None for name in (groupby, sample, within)):
        raise ValueError("`groupby`, `sample` and `within` must be different columns.")
    names = [] if covariates is None else [covariates] if isinstance(covariates, str) else list(covariates)
    if names and sample is None:
        raise ValueError("`covariates` describe samples, so they need `sample`, such as the column of donors.")
    groups = read.group_labels(adata, str(groupby))
    strata = read.group_labels(adata, within, "within")
    samples = None if sample is None else read.group_labels(adata, sample, "sample", most=_MOST_SAMPLES)
    for name, labels in ((within, strata), (sample, samples)):
        if labels is not None and (n_missing := _unlabelled(*labels).sum()):
            messages.warn(f"{n_missing:,} cells have no value in `obs[{name!r}]`, and are left out.")
    in_a_sample = np.ones(adata.n_obs, dtype=bool) if samples is None else ~_unlabelled(*samples)
    return Design(
        groups=groups,
        strata=strata,
        samples=samples,
        reference=None,
        totals=in_a_sample.astype(np.int64),
        nested=within is not None,
        covariates=tuple(_read_covariate(adata, name) for name in names),
    )


def _unlabelled(codes: np.ndarray, names: list[str]) -> np.ndarray:
    return codes == (names.index(read.UNLABELLED) if read.UNLABELLED in names else -1)


def _read_covariate(adata: AnnData, name: str) -> Covariate:
    """Take numbers as a quantity. Text, Booleans, dates and categoricals are categories."""
    column = read.column(adata, "obs", name, "covariates")
    if pd.api.types.infer_dtype(column) in ("integer", "floating", "mixed-integer-float", "decimal"):
        values = column.to_numpy(dtype=float, na_value=np.nan)
        return Covariate(name, categorical=False, values=np.where(np.isfinite(values), values, np.nan))
    codes, names = read.group_labels(adata, name, "covariates", most=_MOST_SAMPLES)
    return Covariate(name, categorical=True, values=np.where(_unlabelled(codes, names), np.nan, codes))


def choose_comparisons(
    design: Design, groupby: str, groups: Selection | None, reference: str
) -> tuple[Design, list[Comparison]]:
    """Return the design with its reference, and the comparisons that were asked for."""
    codes, names = design.groups
    molecules = np.bincount(codes, design.totals * ~_unlabelled(*design.strata))
    usable = [name for name, total in zip(names, molecules, strict=True) if total > 0]
    baseline = [] if reference == "rest" else as_text(str(reference), names)
    wanted = [name for name in usable if name != read.UNLABELLED] if groups is None else as_text(groups, names)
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
    design = design._replace(reference=names.index(baseline[0]) if baseline else None)
    return design, design.comparisons(strata, [names.index(name) for name in tested])


def list_comparisons(design: Design, comparisons: list[Comparison]) -> pd.DataFrame:
    """List the comparisons, and tell the user which cannot be made, and which leave samples out."""
    names = comparison_names(design)
    named = {names[one.stratum, one.group]: one for one in comparisons}
    _report_obstacles(named)
    _report_unused_samples(named)
    table = pd.DataFrame(
        {
            "name": list(named),
            "within": [design.strata.names[one.stratum] for one in comparisons],
            "group": [design.groups.names[one.group] for one in comparisons],
            "skipped": [one.obstacle for one in comparisons],
        },
        index=np.arange(len(comparisons)).astype(str),
    )
    if of_samples := [one.replicates for one in comparisons if one.replicates is not None]:
        table["fewest_cells"] = [min(one.cells[one.cells > 0], default=0) for one in of_samples]
    return table if design.nested else table.drop(columns="within")


def _report_obstacles(comparisons: dict[str, Comparison]) -> None:
    reasons = [f"{name!r} has {one.obstacle}" for name, one in comparisons.items() if one.obstacle]
    listed = "; ".join(reasons)
    if len(reasons) < len(comparisons):
        if reasons:
            messages.warn(f"Not tested: {listed}.")
    elif any("covariate" in one.obstacle for one in comparisons.values()):
        raise ValueError(f"No test can be made with these covariates: {listed}.")
    else:
        raise ValueError(f"There are too few replicates for any test: {listed}.")


def _report_unused_samples(comparisons: dict[str, Comparison]) -> None:
    tested = {name: one.replicates for name, one in comparisons.items() if one.replicates and not one.obstacle}
    if single := {name: len(one.unused) for name, one in tested.items() if len(one.unused)}:
        messages.warn(
            f"Samples without a partner are left out (by comparison: {single}), since beside pairs they count only if "
            "there are three, with some on each side, and more for any covariates. To use all without pairing, give "
            "each its own name in `sample`."
        )

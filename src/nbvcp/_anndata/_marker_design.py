"""From columns of `obs` to the comparisons of a marker test."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analysis.markers import Comparison, Covariate, Design
from .._base import _messages as messages
from .._models import Labels
from . import _reading as read
from ._marker_names import Selection, as_list, as_text, comparison_names, is_unlabelled

_MOST_SAMPLES = 5000  # each takes a few dense rows of genes in every comparison


def read_design(
    adata: AnnData, groupby: str, sample: str | None, within: str | None, covariates: str | Sequence[str] | None
) -> Design:
    """Read the labels. For now a cell's total is 1, or 0 if it lacks a sample."""
    columns = [name for name in (groupby, sample, within) if name is not None]
    if len(set(columns)) < len(columns):
        raise ValueError("`groupby`, `sample` and `within` must be different columns.")
    covariates = as_list(covariates)
    if covariates and sample is None:
        raise ValueError("`covariates` describe samples, so they need `sample`, such as the column of donors.")
    groups = read.group_labels(adata, str(groupby))
    strata = read.group_labels(adata, within, "within")
    _warn_of_unlabelled(strata, within)
    samples = None
    totals = np.ones(adata.n_obs, dtype=np.int64)
    if sample is not None:
        samples = read.group_labels(adata, sample, "sample", most=_MOST_SAMPLES)
        _warn_of_unlabelled(samples, sample)
        totals[is_unlabelled(samples)] = 0
    return Design(
        groups=groups,
        strata=strata,
        samples=samples,
        reference=None,
        totals=totals,
        nested=within is not None,
        covariates=tuple(_read_covariate(adata, name) for name in covariates),
    )


def _warn_of_unlabelled(labels: Labels, column: str | None) -> None:
    n_missing = is_unlabelled(labels).sum()
    if n_missing:
        messages.warn(f"{n_missing:,} cells have no value in `obs[{column!r}]`, and are left out.")


def _read_covariate(adata: AnnData, name: str) -> Covariate:
    """Take numbers as a quantity. Text, Booleans, dates and categoricals are categories."""
    column = read.column(adata, "obs", name, "covariates")
    if pd.api.types.infer_dtype(column) in ("integer", "floating", "mixed-integer-float", "decimal"):
        values = column.to_numpy(dtype=float, na_value=np.nan)
        return Covariate(name, categorical=False, values=np.where(np.isfinite(values), values, np.nan))
    labels = read.group_labels(adata, name, "covariates", most=_MOST_SAMPLES)
    return Covariate(name, categorical=True, values=np.where(is_unlabelled(labels), np.nan, labels.codes))


def choose_comparisons(
    design: Design, groupby: str, groups: Selection | None, reference: str
) -> tuple[Design, list[Comparison]]:
    """Return the design with its reference, and the comparisons that were asked for."""
    names = design.groups.names
    usable = _groups_with_molecules(design)
    named_reference = [] if reference == "rest" else as_text(str(reference), names)
    labelled = [name for name in usable if name != read.UNLABELLED]
    wanted = labelled if groups is None else as_text(groups, names)
    unknown = [name for name in wanted + named_reference if name not in usable]
    if unknown:
        raise ValueError(f"`obs[{groupby!r}]` has no group {unknown}, or only empty cells in it; it has {usable}.")
    if reference == "rest" and "rest" in usable and len(usable) > 2:
        messages.warn('`reference="rest"` means all other cells. To compare with the group of that name, rename it.')

    tested = [name for name in dict.fromkeys(wanted) if name not in named_reference]
    if len(usable) < 2 or not tested:
        left = tested + named_reference
        raise ValueError(f"Markers need two groups to compare, but `obs[{groupby!r}]` leaves only {left}.")
    strata = [number for number, name in enumerate(design.strata.names) if name != read.UNLABELLED]
    if len(strata) * len(names) > read.MAX_GROUPS:
        raise ValueError(
            f"{len(names)} groups within {len(strata)} values are more than {read.MAX_GROUPS} in all: take a subset."
        )
    if named_reference:
        design = design._replace(reference=names.index(named_reference[0]))
    return design, design.comparisons(strata, [names.index(name) for name in tested])


def _groups_with_molecules(design: Design) -> list[str]:
    totals = np.where(is_unlabelled(design.strata), 0, design.totals)
    molecules = np.bincount(design.groups.codes, totals)
    return [name for name, total in zip(design.groups.names, molecules, strict=True) if total > 0]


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
    of_samples = [one.replicates for one in comparisons if one.replicates is not None]
    if of_samples:
        table["fewest_cells"] = [min(one.cells[one.cells > 0], default=0) for one in of_samples]
    return table if design.nested else table.drop(columns="within")


def _report_obstacles(comparisons: dict[str, Comparison]) -> None:
    reasons = [f"{name!r} has {one.obstacle}" for name, one in comparisons.items() if one.obstacle]
    if not reasons:
        return
    listed = "; ".join(reasons)
    if len(reasons) < len(comparisons):
        messages.warn(f"Not tested: {listed}.")
    elif any("covariate" in one.obstacle for one in comparisons.values()):
        raise ValueError(f"No test can be made with these covariates: {listed}.")
    else:
        raise ValueError(f"There are too few replicates for any test: {listed}.")


def _report_unused_samples(comparisons: dict[str, Comparison]) -> None:
    tested = {name: one.replicates for name, one in comparisons.items() if one.replicates and not one.obstacle}
    unused = {name: len(replicates.unused) for name, replicates in tested.items() if len(replicates.unused)}
    if unused:
        messages.warn(
            f"Samples without a partner are left out (by comparison: {unused}), since beside pairs they count only if "
            "there are three, with some on each side, and more for any covariates. To use all without pairing, give "
            "each its own name in `sample`."
        )

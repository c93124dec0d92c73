"""What the diagnostics show, in plain words, and the call to make next."""

import numpy as np

from .._analysis._batches import batch_report
from .._integration import remarks
from .._models import Factors
from .._normalise._reference import FAR_BELOW, NOTABLE_SHARE, UNBIASED_RATIO, default_reference_depth
from ._calls import allowing_more_steps, fit_call, has_own_priors, normalize_call, refit_call
from ._subsample import Subsample, format_ratio

_TOO_SHALLOW = 10  # UMIs in the median cell
_NOTABLE_MISFIT = 0.03  # of the well-measured genes; cell types' markers alone are more
_POOR_FIT = 0.1  # likewise; more than markers account for


def verdict(subsample: Subsample) -> list[str]:
    """Return one paragraph for each question, and the advice last."""
    paragraphs = [_depth(subsample), _convergence(subsample), _model(subsample)]
    if subsample.has_factors:
        paragraphs += _factors(subsample.factors) + _batches(subsample.factors)
    paragraphs.append(f"Next: {_advice(subsample)}")
    return [_slice(subsample), *paragraphs] if subsample.is_slice else paragraphs


def _slice(subsample: Subsample) -> str:
    return (
        f"These {subsample.adata.n_obs:,} cells are a slice. This is their parent's fit, of "
        f"{subsample.fit.n_cells:,} cells."
    )


def _convergence(subsample: Subsample) -> str:
    reached = "Reached" if subsample.fit.converged else "NOT reached"
    return f"Convergence: {reached} in {len(subsample.fit.elbo):,} steps."


def _short_share(subsample: Subsample) -> float:
    """Return the share of cells that fall too far short of the reference depth."""
    return float(np.mean(subsample.depth.ratio > UNBIASED_RATIO))


def _percent(share: float) -> str:
    """Write a share without rounding a few to none, or most to all."""
    if 0 < share < 0.001:
        return "under 0.1%"
    if 0.999 < share < 1:
        return "over 99.9%"
    near_an_end = 0 < share < 0.1 or 0.9 < share < 1
    return f"{share:.1%}" if near_an_end else f"{share:.0%}"


def _depth(subsample: Subsample) -> str:
    """Give what was measured first, and then what follows from the cells' totals alone."""
    explained = ", ".join(
        f"{np.average(components.explained, weights=components.variance + 1e-12):.0%} for {method}"
        for method, components in subsample.depth_in_components.items()
    )
    reference = subsample.depth.reference[0]
    kept = min(reference / np.median(subsample.depth.total), 1)
    cost = ", which blurs close cell types in them" if _blurs_types(subsample) else ""
    return (
        f"Depth: Of the leading components' variance, it explains {explained}; cell types that differ in depth count "
        f"in this too. The layers are at {reference:,.0f} UMIs, {_percent(kept)} of the median cell's{cost}. "
        f"{_short_cells(_short_share(subsample))}."
    )


def _blurs_types(subsample: Subsample) -> bool:
    return bool(subsample.depth.reference[0] * FAR_BELOW < np.median(subsample.depth.total))


def _short_cells(share: float) -> str:
    if share > NOTABLE_SHARE:
        return f"{_percent(share)} of the cells have under half of that, so depth is NOT removed from their log counts"
    if share:
        return f"Log counts come out too low in cells with under half of that, which are {_percent(share)} of all"
    return "No cell has under half of that, where log counts would come out too low"


def _misfit_share(subsample: Subsample) -> float:
    return len(subsample.misfits) / max(len(subsample.well_measured), 1)


def _grade(misfit_share: float) -> str:
    if misfit_share < _NOTABLE_MISFIT:
        return "a good fit"
    if misfit_share < _POOR_FIT:
        return "a fair fit"
    return "a POOR fit"


def _model(subsample: Subsample) -> str:
    if subsample.too_sparse:
        return "Model: The data are too sparse to judge it: even the top genes are seen in few cells."
    ratios = subsample.well_measured["residual_variance"]
    misfits = subsample.misfits
    share = _misfit_share(subsample)
    found = (
        f"Model: This is {_grade(share)}. Of {len(ratios):,} well-measured genes, the median varies "
        f"{ratios.median():.2f} times as much as expected"
    )
    if misfits.empty:
        return f"{found}, and none over twice or under half as much."
    n_more = np.count_nonzero(misfits > 1)
    n_less = len(misfits) - n_more
    (worst,) = subsample.names(subsample.worst(1))
    return (
        f"{found}; {len(misfits):,} ({_percent(share)}) misfit: {n_more:,} vary over twice as much, and {n_less:,} "
        f"under half. The worst is {worst}, at {format_ratio(misfits.iloc[0])} times. Do not trust such genes' "
        "posteriors or fractions. Log counts and markers do not rest on the fit."
    )


def _factors(fit: Factors) -> list[str]:
    """Return a paragraph on the factors, if they were counted."""
    if fit.n_above_noise is None:
        return []
    if fit.n_above_noise == 0:
        return ["Factors: NONE rises above noise. Any clusters of these cells, and their markers, may well be chance."]
    return [f"Factors: {fit.n_above_noise} of {len(fit.strength)} rise clearly above noise."]


def _batches(fit: Factors) -> list[str]:
    """Return a paragraph on the batches, if there are several."""
    if fit.batch is None or len(fit.batch.unique()) == 1:
        return []
    report = batch_report(fit)
    before = report.mixing_before[report.codes].mean()
    after = report.mixing_after[report.codes].mean()
    worst = report.mixing_after.argmin()
    found = (
        f"Batches: Mixing is {after:.2f}, and was {before:.2f} before the correction (1 is as if shuffled; cell types "
        f"that only some batches hold lower it). The least mixed is {report.names[worst]!r}, at "
        f"{report.mixing_after[worst]:.2f}."
    )
    warned = remarks(fit.layout.batch_map, list(fit.batch.categories))
    return [" ".join([found, *warned, "See nv.pl.batches."])]


def _advice(subsample: Subsample) -> str:
    return _remedy(subsample) or _next_step(subsample)


def _remedy(subsample: Subsample) -> str:
    """Say how to mend the gravest fault of the data or the fit; empty if there is none."""
    fit = subsample.fit
    totals = subsample.whole_depth.total
    median = np.median(subsample.depth.total)
    if median < _TOO_SHALLOW:
        return f"The median cell has {median:.0f} UMIs, too few to analyse. Check that this is the filtered matrix."
    if _short_share(subsample) > NOTABLE_SHARE:
        depth = f"{default_reference_depth(totals):.0f}"
        return f"Use a depth that the cells reach: {refit_call(subsample, reference_depth=depth)}"
    if not fit.converged:
        return f"Allow more steps: {refit_call(subsample, svi=allowing_more_steps(fit))}"
    barcodes = totals < fit.depth_floor
    if barcodes.mean() > NOTABLE_SHARE:
        kept = f'adata[adata.obs["{subsample.key}_total"] >= {fit.depth_floor:.0f}].copy()'
        return f"Drop the {barcodes.sum():,} near-empty rows, and fit again: adata = {kept}"
    return ""


def _next_step(subsample: Subsample) -> str:
    if subsample.is_slice:
        return f"To describe or sub-cluster these cells alone, fit a copy of them: {refit_call(subsample)}"
    if subsample.has_factors and subsample.factors.n_above_noise == 0:
        return "Treat these cells as one population."
    if subsample.has_factors:
        return f'Cluster on the embedding: sc.pp.neighbors(adata, use="obsm.X_{subsample.key}")'
    shows_cell_types = _misfit_share(subsample) >= _NOTABLE_MISFIT
    is_normalised = bool(subsample.stored.x_units)
    if _blurs_types(subsample) or shows_cell_types or is_normalised:
        caveat = ", which take no priors" if has_own_priors(subsample.fit) else ""
        return f"To find cell types and states, fit factors{caveat}: {fit_call(subsample, {'n_factors': '30'})}"
    return f"Put the log counts into X: {normalize_call(subsample)}"

"""What the diagnostics show, in plain words, and the call to make next."""

from typing import Any

import numpy as np

from .._analysis._batches import batch_report
from .._base._options import Priors, SVIOptions
from .._integration import remarks
from .._models import Plan
from .._normalise._reference import FAR_BELOW, NOTABLE_SHARE, UNBIASED_RATIO, default_reference_depth
from ._reading import gene_expression
from ._sample import CellSample, times
from ._store import DEFAULT_KEY

_KEPT_ARGUMENTS = (
    "layer",
    "mask_var",
    "mask_embedding",
    "reference_depth",
    "mean_capture",
    "molecules_per_cell",
    "spike_ins",
    "rng",
)
_TOO_SHALLOW = 10  # UMIs in the median cell
_NOTABLE_MISFIT = 0.03  # of the well-measured genes; cell types' markers alone are more
_POOR_FIT = 0.1  # likewise; more than markers account for


def verdict(sample: CellSample) -> list[str]:
    """Return one paragraph for each question, and the advice last."""
    fit = sample.fit
    steps = f"Reached in {len(fit.elbo):,} steps" if fit.converged else f"NOT reached in {len(fit.elbo):,} steps"
    parent = f"These {sample.adata.n_obs:,} cells are a slice. This is their parent's fit, of {fit.n_cells:,} cells."
    return [parent] * sample.is_slice + [
        _depth(sample),
        f"Convergence: {steps}.",
        _model(sample),
        *_factors(sample),
        *_batches(sample),
        f"Next: {_advice(sample)}",
    ]


def _short_share(sample: CellSample) -> float:
    return float(np.mean(sample.depth.ratio > UNBIASED_RATIO))


def _percent(share: float) -> str:
    """Write a share without rounding a few to none, or most to all."""
    if 0 < share < 0.001:
        return "under 0.1%"
    if 0.999 < share < 1:
        return "over 99.9%"
    return f"{share:.1%}" if 0 < share < 0.1 or 0.9 < share < 1 else f"{share:.0%}"


def _depth(sample: CellSample) -> str:
    """Give what was measured first, and then what follows from the cells' totals alone."""
    shares = ", ".join(
        f"{np.average(r2, weights=variance + 1e-12):.0%} for {name}"
        for name, (r2, variance) in sample.depth_in_components.items()
    )
    reference = sample.depth.reference[0]
    kept = min(reference / np.median(sample.depth.total), 1)
    cost = ", which blurs close cell types in them" if kept * FAR_BELOW < 1 else ""
    short = _short_share(sample)
    reach = "No cell has under half of that, where log counts would come out too low"
    if short > NOTABLE_SHARE:
        reach = f"{_percent(short)} of the cells have under half of that, so depth is NOT removed from their log counts"
    elif short:
        reach = f"Log counts come out too low in cells with under half of that, which are {_percent(short)} of all"
    return (
        f"Depth: Of the leading components' variance, it explains {shares}; cell types that differ in depth count in "
        f"this too. The layers are at {reference:,.0f} UMIs, {_percent(kept)} of the median cell's{cost}. {reach}."
    )


def _misfit_share(sample: CellSample) -> float:
    return len(sample.misfits) / max(len(sample.well_measured), 1)


def _model(sample: CellSample) -> str:
    if sample.too_sparse:
        return "Model: The data are too sparse to judge it: even the top genes are seen in few cells."
    ratios = sample.well_measured["residual_variance"]
    misfits = sample.misfits
    share = _misfit_share(sample)
    grade = "a good fit" if share < _NOTABLE_MISFIT else "a fair fit" if share < _POOR_FIT else "a POOR fit"
    found = (
        f"Model: This is {grade}. Of {len(ratios):,} well-measured genes, the median varies {ratios.median():.2f} "
        "times as much as expected"
    )
    if misfits.empty:
        return f"{found}, and none over twice or under half as much."
    more = np.count_nonzero(misfits > 1)
    (worst,) = sample.names(sample.worst(1))
    return (
        f"{found}; {len(misfits):,} ({_percent(share)}) misfit: {more:,} vary over twice as much, and "
        f"{len(misfits) - more:,} under half. The worst is {worst}, at {times(misfits.iloc[0])} times. Do not trust "
        "such genes' posteriors or fractions. Log counts and markers do not rest on the fit."
    )


def _factors(sample: CellSample) -> list[str]:
    """Return a paragraph on the factors, if they were counted."""
    if not sample.has_factors or (n_above := sample.factors.n_above_noise) is None:
        return []
    if not n_above:
        return ["Factors: NONE rises above noise. Any clusters of these cells, and their markers, may well be chance."]
    return [f"Factors: {n_above} of {len(sample.factors.strength)} rise clearly above noise."]


def _batches(sample: CellSample) -> list[str]:
    """Return a paragraph on the batches, if there are several."""
    if not sample.has_factors or sample.factors.batch is None or not np.ptp(sample.factors.batch.codes):
        return []
    report = batch_report(sample.factors)
    before, after = (values[report.codes].mean() for values in (report.mixing_before, report.mixing_after))
    worst = report.mixing_after.argmin()
    found = (
        f"Batches: Mixing is {after:.2f}, and was {before:.2f} before the correction (1 is as if shuffled; cell types "
        f"that only some batches hold lower it). The least mixed is {report.names[worst]!r}, at "
        f"{report.mixing_after[worst]:.2f}."
    )
    warned = remarks(sample.factors.layout.batch_map, list(sample.factors.batch.categories))
    return [" ".join([found, *warned, "See nv.pl.batches."])]


def _advice(sample: CellSample) -> str:
    fit, totals = sample.fit, sample.whole_depth.total
    if (median := np.median(sample.depth.total)) < _TOO_SHALLOW:
        return f"The median cell has {median:.0f} UMIs, too few to analyse. Check that this is the filtered matrix."
    if _short_share(sample) > NOTABLE_SHARE:
        depth = f"{default_reference_depth(totals):.0f}"
        return f"Use a depth that the cells reach: {_refit(sample, reference_depth=depth)}"
    if not fit.converged:
        svi = _options(SVIOptions, fit.params["svi"] | {"max_steps": max(5 * len(fit.elbo), SVIOptions().max_steps)})
        return f"Allow more steps: {_refit(sample, svi=svi or 'None')}"
    if (barcodes := totals < fit.depth_floor).mean() > NOTABLE_SHARE:
        kept = f'adata[adata.obs["{sample.key}_total"] >= {fit.depth_floor:.0f}].copy()'
        return f"Drop the {barcodes.sum():,} near-empty rows, and fit again: adata = {kept}"
    if sample.is_slice:
        return f"To describe or sub-cluster these cells alone, fit a copy of them: {_refit(sample)}"
    if sample.has_factors and sample.factors.n_above_noise == 0:
        return "Treat these cells as one population."
    if sample.has_factors:
        return f'Cluster on the embedding: sc.pp.neighbors(adata, use_rep="X_{sample.key}")'
    blurred = sample.depth.reference[0] * FAR_BELOW < np.median(sample.depth.total)
    if blurred or _misfit_share(sample) >= _NOTABLE_MISFIT or sample.stored.x_units:
        caveat = ", which take no priors" if _options(Priors, fit.params["priors"]) else ""
        return f"To find cell types and states, fit factors{caveat}: {_call(sample, {'n_factors': '30'})}"
    same = {"layer": fit.params.get("layer"), "key_added": None if sample.key == DEFAULT_KEY else sample.key}
    arguments = {name: repr(value) for name, value in same.items() if value}
    return f"Put the log counts into X: {_written('nv.pp.normalize', 'adata', arguments)}"


def _refit(sample: CellSample, **changes: str) -> str:
    """Return the call that fits the same model again."""
    params = sample.fit.params
    plan = Plan.from_params(params)
    model = {name: repr(value) for name, value in vars(plan).items() if value != getattr(Plan(), name)}
    options = {"priors": _options(Priors, params["priors"]), "svi": _options(SVIOptions, params["svi"])}
    return _call(sample, model | {name: code for name, code in options.items() if code} | changes)


def _call(sample: CellSample, arguments: dict[str, str]) -> str:
    """Return a call of the fit on the same counts and genes, at the same scale and depth."""
    params = sample.fit.params
    same = {name: repr(params[name]) for name in _KEPT_ARGUMENTS if params.get(name)}
    if "rng" in same:
        same["rng"] = str(int(params["rng"]))  # a long one is stored as a float or as text
    if (sample.fit.fitted != gene_expression(sample.adata)).any():
        same.setdefault("mask_var", f'adata.var["{sample.key}_r"].notna()')
    if sample.key != DEFAULT_KEY:
        same["key_added"] = repr(sample.key)
    return _written("nv.tl.nbvcp", "adata", same | arguments)


def _options(kind: type[Priors | SVIOptions], stored: dict[str, Any]) -> str:
    """Return the code that makes these options again; empty for the defaults. Only an optimiser's name is stored."""
    given = {name: tuple(value.tolist()) if np.ndim(value) else value for name, value in stored.items()}
    arguments = {name: repr(value) for name, value in given.items() if value != getattr(kind(), name)}
    if "optimizer" in arguments:
        arguments["optimizer"] = "your_optimizer"
    return _written(f"nv.{kind.__name__}", None, arguments) if arguments else ""


def _written(function: str, first: str | None, arguments: dict[str, str]) -> str:
    keywords = [f"{name}={value}" for name, value in arguments.items()]
    return f"{function}({', '.join([first, *keywords] if first else keywords)})"

"""What the diagnostics show, in plain words, and the call to make next."""

from typing import Any

import numpy as np

from .._analysis._batches import batch_report
from .._base._options import Priors, SVIOptions
from .._integration import remarks
from .._models import Plan
from .._normalise._reference import FAR_BELOW, NOTABLE_SHARE, UNBIASED_RATIO, default_reference_depth
from ._reading import gene_expression
from ._sample import MISFIT_FOLD, CellSample
from ._store import DEFAULT_KEY

_KEPT_ARGUMENTS = ("layer", "mask_var", "reference_depth", "mean_capture", "molecules_per_cell", "spike_ins", "rng")
_LEAST_CELLS_SHOWING = 20  # a gene, for its variance to mean anything
_TOO_SHALLOW = 10  # UMIs in the median cell
_NOTABLE_MISFIT = 0.03  # of the well-measured genes; cell types' markers alone are more


def verdict(sample: CellSample) -> list[str]:
    """Return one paragraph for each question, and the advice last."""
    fit = sample.fit
    steps = f"Reached in {len(fit.elbo):,} steps" if fit.converged else f"NOT reached in {len(fit.elbo):,} steps"
    parent = f"These {sample.adata.n_obs:,} cells are a slice. This is their parent's fit, of {fit.n_cells:,} cells."
    return [parent] * sample.is_slice + [
        _depth(sample),
        f"Convergence: {steps}.",
        _model(sample),
        *_batches(sample),
        f"Next: {_advice(sample)}",
    ]


def _short_share(sample: CellSample) -> float:
    return float(np.mean(sample.depth.ratio > UNBIASED_RATIO))


def _depth(sample: CellSample) -> str:
    reference, short = sample.depth.reference[0], _short_share(sample)
    kept = min(reference / np.median(sample.depth.total), 1)
    removed = (
        f"NOT removed for {short:.0%} of the cells"
        if short > NOTABLE_SHARE
        else f"Removed for {1 - short:.1%} of the cells"
    )
    cost = ", which blurs close cell types in them" if kept * FAR_BELOW < 1 else ""
    shares = ", ".join(
        f"{np.average(r2, weights=variance + 1e-12):.0%} for {name}"
        for name, (r2, variance) in sample.depth_in_components.items()
    )
    return (
        f"Depth: {removed}. The layers are at {reference:,.0f} UMIs, {kept:.0%} of the median cell's{cost}. Of the "
        f"leading components' variance, depth explains {shares}; cell types that differ in depth count in this too."
    )


def _misfit_shares(sample: CellSample) -> tuple[float, float]:
    """Return the shares of the well-measured genes that vary far more, and far less, than the model expects."""
    size = sample.well_measured["residual_variance"]
    return float((size > MISFIT_FOLD).mean()), float((size < 1 / MISFIT_FOLD).mean())


def _model(sample: CellSample) -> str:
    (more, less), table = _misfit_shares(sample), sample.well_measured
    if (showing := (1 - table["zeros_observed"].max()) * len(sample.rows)) < _LEAST_CELLS_SHOWING:
        return (
            f"Model: The data are too sparse to judge it: some of the top genes are seen in only {showing:.0f} cells."
        )
    found = (
        f"Model: Of {len(table):,} well-measured genes, the median varies {table['residual_variance'].median():.2f} "
        f"times as much as expected; {more:.0%} vary over twice as much, and {less:.0%} under half."
    )
    if more + less < _NOTABLE_MISFIT:
        return f"{found} That is a good fit."
    return f"{found} Misfit matters for denoised values and residuals, and not for log counts, clusters or markers."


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
    if sample.has_factors:
        return f'Cluster on the embedding: sc.pp.neighbors(adata, use_rep="X_{sample.key}")'
    blurred = sample.depth.reference[0] * FAR_BELOW < np.median(sample.depth.total)
    if blurred or sum(_misfit_shares(sample)) >= _NOTABLE_MISFIT or sample.stored.x_units:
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

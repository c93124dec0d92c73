"""What the diagnostics show, in plain words, and the call to make next."""

from inspect import signature

import numpy as np

from .._models import Plan
from .._normalise._reference import FAR_BELOW, NOTABLE_SHARE, UNBIASED_RATIO, default_reference_depth
from ._locating import normalising_keys
from ._sample import MISFIT_FOLD, Sample

_NOTABLE_MISFIT = 0.02  # of the well-measured genes; cell types' markers alone are more


def verdict(sample: Sample) -> list[str]:
    """Return one paragraph for each question, and the advice last."""
    fit = sample.fit
    steps = f"Reached in {len(fit.elbo):,} steps" if fit.converged else f"NOT reached in {len(fit.elbo):,} steps"
    parent = f"These {sample.adata.n_obs:,} cells are a slice. This is their parent's fit, of {fit.n_cells:,} cells."
    return [parent] * sample.is_slice + [
        _depth(sample),
        f"Convergence: {steps}.",
        _model(sample),
        f"Next: {_advice(sample)}",
    ]


def _short_share(sample: Sample) -> float:
    return float(np.mean(sample.depth.ratio > UNBIASED_RATIO))


def _depth(sample: Sample) -> str:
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


def _misfit_shares(sample: Sample) -> tuple[float, float]:
    """Return the shares of the well-measured genes that clearly vary more, and less, than the model expects."""
    table = sample.well_measured
    size, clear = table["residual_variance"], table["misfit_fdr"] < 0.05
    return float((clear & (size > MISFIT_FOLD)).mean()), float((clear & (size < 1 / MISFIT_FOLD)).mean())


def _model(sample: Sample) -> str:
    (more, less), table = _misfit_shares(sample), sample.well_measured
    found = (
        f"Model: Of {len(table):,} well-measured genes, the median varies {table['residual_variance'].median():.2f} "
        f"times as much as expected; {more:.0%} vary over twice as much, and {less:.0%} under half."
    )
    if more + less < _NOTABLE_MISFIT:
        return f"{found} That is a good fit."
    return f"{found} This affects the dense layers, but not log1p, the embedding or the markers."


def _advice(sample: Sample) -> str:
    fit, totals = sample.fit, sample.whole_depth.total
    if _short_share(sample) > NOTABLE_SHARE:
        depth = f"{default_reference_depth(totals):.0f}"
        return f"Use a depth that the cells reach: {_refit(sample, reference_depth=depth)}"
    if not fit.converged:
        return f"Allow more steps: {_refit(sample, svi=f'nv.SVIOptions(max_steps={max(5 * len(fit.elbo), 2000)})')}"
    if (barcodes := totals < fit.depth_floor).mean() > NOTABLE_SHARE:
        kept = f'adata[adata.obs["{sample.key}_total"] >= {fit.depth_floor:.0f}].copy()'
        return f"Drop the {barcodes.sum():,} near-empty rows, and fit again: adata = {kept}"
    if sample.is_slice:
        return f"To describe or sub-cluster these cells alone, fit a copy of them: {_refit(sample)}"
    if sample.has_factors:
        return f'Cluster on the embedding: sc.pp.neighbors(adata, use_rep="X_{sample.key}")'
    blurred = sample.depth.reference[0] * FAR_BELOW < np.median(sample.depth.total)
    if blurred or sum(_misfit_shares(sample)) >= _NOTABLE_MISFIT or normalising_keys(sample.adata):
        return f"To find cell types and states, fit factors: {_call(sample, {'n_factors': '30'})}"
    return "Put the log counts into X: nv.pp.normalize(adata)"


def _refit(sample: Sample, **changes: str) -> str:
    """Return the call that fits the same model again."""
    params, defaults = sample.fit.params, signature(Plan).parameters
    model = {name: params[name] for name in defaults if name in params and name not in ("priors", "svi")}
    return _call(
        sample, {name: repr(value) for name, value in model.items() if value != defaults[name].default} | changes
    )


def _call(sample: Sample, arguments: dict[str, str]) -> str:
    params = sample.fit.params
    same = {
        name: repr(params[name])
        for name in ("layer", "mask_var", "mean_capture", "molecules_per_cell", "spike_ins")
        if params.get(name)
    }
    same |= {} if sample.key == "nbvcp" else {"key_added": repr(sample.key)}
    return f"nv.tl.nbvcp({', '.join(['adata', *(f'{name}={value}' for name, value in (arguments | same).items())])})"

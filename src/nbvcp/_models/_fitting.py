"""Fitting, as one function on arrays."""

import numpy as np

from .._base import _messages as messages
from .._counts import Statistics, serial_blas
from .._normalise._reference import depth_floor
from ._interface import Fit, Hints, Labels, Problem
from ._plan import Plan
from ._scale import Scale
from ._spike_ins import SpikeIns, with_spike_ins
from .factors import Factors
from .genewise import Genewise
from .shared import Groups, Mixture, SharedP

MODELS = SharedP, Groups, Mixture, Genewise, Factors


def model_for(plan: Plan) -> type[Fit]:
    """Return the model that a plan asks for."""
    if plan.n_factors:
        return Factors
    if plan.genewise:
        return Genewise
    if plan.n_components:
        return Mixture
    if plan.groupby is not None:
        return Groups
    return SharedP


def fit_model(
    plan: Plan,
    statistics: Statistics,
    totals: np.ndarray,
    labels: Labels,
    scale: Scale,
    rng: np.random.Generator,
    hints: Hints | None = None,
) -> Fit:
    """Fit the genes in `statistics.mask`. `totals` are the cells' depths, with any genes that have been dropped."""
    floor = depth_floor(totals)
    above_floor = totals >= floor
    spikes = None if scale.spike_ins is None else SpikeIns.scanned(statistics, scale.spike_ins, totals)
    mean_capture = scale.known_mean(spikes, totals, above_floor)
    model = model_for(plan)
    with messages.progress() as bar, serial_blas():
        history = model.new_history(plan.svi, bar.update, rng)
        fit = model.fit(Problem(statistics, totals, above_floor, labels, plan, history, rng, hints or Hints()))

    # Counts fix only ratios of capture, so the scale is set afterwards.
    unit = float(fit.relative_capture[above_floor].mean())
    if mean_capture is None:
        model_sets_scale = plan.priors.capture is not None or not plan.variable_capture
        mean_capture = unit if model_sets_scale else scale.assumed_mean(fit.relative_capture / unit)
    fit = fit.rescaled(unit, mean_capture)

    molecules = statistics.histogram.gene_sums(len(statistics.mask))
    fit = fit.changed(
        share=np.where(statistics.mask, molecules / totals.sum(), np.nan),
        capture_scale=scale.kind,
        depth_floor=floor,
        n_cells=len(totals),
        elbo=-np.array(history.losses),
        converged=bool(history.converged),
        params=plan.as_params(),
    )
    return fit if spikes is None else with_spike_ins(fit, spikes, totals, above_floor)

"""The fit."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from numbers import Integral
from typing import Any
from zlib import crc32

import numpy as np
from anndata import AnnData

from .. import _input as read
from .. import _messages as messages
from .._depth import default_reference_depth, depth_floor
from .._fit import Depths, Fit
from .._inference import import_jax
from .._layers import plan_layers, require_memory
from .._options import Priors, Seed, SVIOptions, Variant, check_fit_options, positive
from .._outputs import draw_seeds
from .._scale import Scale, assumed_mean
from .._statistics import scan
from .._store import check_target, units_of_x
from ._finish import finish

_BYTES_PER_PARAMETER = 300  # of `r` in one group, while fitting


def nbvcp(
    adata: AnnData,
    *,
    layer: str | None = None,
    mask_var: np.ndarray | str | None = None,
    outputs: str | Iterable[str] = ("norm", "log1p"),
    reference_depth: float | None = None,
    mean_capture: float | None = None,
    molecules_per_cell: float | None = None,
    spike_ins: str | None = None,
    variable_capture: bool = True,
    shared_p: bool = True,
    zero_inflated: bool = False,
    groupby: str | None = None,
    n_components: int | None = None,
    priors: Priors | None = None,
    svi: SVIOptions | None = None,
    rng: Seed = 0,
    key_added: str = "nbvcp",
    copy: bool = False,
) -> AnnData | None:
    """Fit a negative binomial model with a capture probability for each cell, and normalise the counts.

    Counts fix only the ratios of capture between cells. Unless `mean_capture`, `molecules_per_cell`, `spike_ins`
    or a prior on capture says otherwise, the mean capture is **assumed** to be 0.1, or lower if the deepest cell
    needs it. Of the outputs, only `denoised` depends on that.

    Parameters
    ----------
    adata
        Raw UMI counts: in memory, backed or in a Dask array.
    layer
        The layer that holds the counts, if `X` does not.
    mask_var
        The genes to fit and to count in each cell's total, as a Boolean array or a column of `var`. By default
        all, or only gene expression where `var["feature_types"]` lists other features too.
    outputs
        The layers to write: any of the sparse `"norm"`, `"log1p"` and `"resampled"`, and the dense
        `"denoised"`, `"fractions"` and `"residuals"`.
    reference_depth
        The total, in UMIs, to which the sparse outputs bring every cell. By default one that 90% of cells reach,
        or that to which :func:`~nbvcp.pp.normalize` has brought `X`.
    mean_capture
        The known mean capture probability.
    molecules_per_cell
        The known mean number of molecules in a cell.
    spike_ins
        A column of `var` with each spike-in's input molecules per cell, and NaN for ordinary genes.
    variable_capture
        If false, all cells have the same capture (the NBDM model), by default 1.
    shared_p
        If false, each gene has its own `p`, partly pooled.
    zero_inflated
        If true, each gene has a gate: the probability of a structural zero.
    groupby
        A column of `obs` whose groups each get their own `r`. Cells without a label form one more group.
    n_components
        The number of components of a mixture, which each get their own `r`.
    priors
        The hyperparameters.
    svi
        How the optimiser runs.
    rng
        Seeds `resampled`, mini-batches and a mixture's search. The default fit is not random.
    key_added
        The prefix of all keys. An earlier fit under it is removed.
    copy
        Return a changed copy, and leave `adata` alone.

    Returns
    -------
    `None`, or the copy. These keys are written; :doc:`/keys` describes them all.

    `obs["nbvcp_capture"]`, `obs["nbvcp_capture_sd"]`, `obs["nbvcp_relative_capture"]`
        The posterior of capture.
    `obs["nbvcp_total"]`, `obs["nbvcp_reference_depth"]`, `obs["nbvcp_seed"]`, `obs["nbvcp_fit_id"]`
        What the sparse outputs are made from, and which fit they belong to.
    `var["nbvcp_r"]`, `var["nbvcp_r_sd"]`, `var["nbvcp_dispersion"]`, `var["nbvcp_mean"]`
        The posterior of `r`, its inverse, and the fitted count in the average cell; NaN outside the fit.
    `var["nbvcp_share"]`, `var["nbvcp_seed"]`
        What projection and `resampled` need.
    `layers["nbvcp_norm"]`, `layers["nbvcp_log1p"]`, ...
        One for each of `outputs`; lazy if the counts are on disk or in Dask.
    `uns["nbvcp"]`
        The arguments, `p`, the ELBO by step, whether the fit converged, and the kind of scale.

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.datasets.pbmc()
    >>> nv.tl.nbvcp(adata)
    >>> adata.uns["nbvcp"]["converged"], adata.uns["nbvcp"]["capture_scale"]
    (True, 'assumed')
    """
    variant = Variant(
        variable_capture=variable_capture,
        shared_p=shared_p,
        zero_inflated=zero_inflated,
        groupby=groupby,
        n_components=n_components,
    )
    priors, svi = check_fit_options(variant, priors, svi)
    if reference_depth is not None:
        positive(reference_depth, "reference_depth")
    generator = np.random.default_rng(rng)

    with read.reading_counts(adata, layer) as counts:
        check_target(adata, key_added, layer, copy=copy)
        names = plan_layers(outputs, counts)
        start = messages.info(f"fitting nbvcp to {adata.n_obs:,} cells")
        amounts = None if spike_ins is None else read.spike_amounts(adata, spike_ins)
        scale = Scale(
            mean_capture=mean_capture,
            molecules_per_cell=molecules_per_cell,
            spike_ins=amounts,
            capture_prior=priors.capture,
        )
        mask, spikes = read.gene_mask(adata, mask_var), None if amounts is None else ~np.isnan(amounts)
        if spikes is not None:
            mask = mask & ~spikes if (mask & ~spikes).any() else mask
        group, groups = np.zeros(adata.n_obs, dtype=np.int64), [str(k) for k in range(n_components or 1)]
        if groupby is not None:
            group, groups = read.group_labels(adata, groupby)
        require_memory(_BYTES_PER_PARAMETER * len(groups) * mask.sum(), "The fit", "Use fewer groups or genes.")
        statistics = scan(counts, mask, spikes)

    totals = statistics.totals
    read.require_molecules(totals)
    if (n_components or 1) > np.count_nonzero(totals):
        raise ValueError(f"`n_components` is {n_components}, but only {np.count_nonzero(totals)} cells have molecules.")
    floor = depth_floor(totals)
    real_cells = totals >= floor
    mean = scale.known_mean(statistics, real_cells)
    # A normalised X and the new layers should share their units.
    units = units_of_x(adata, key_added) if layer is not None else np.empty(0)
    if len(units) > 1:
        messages.warn(f"`X` stays as it is. {read.mixed_references(adata)}")
    reference = float(reference_depth or (len(units) == 1 and units[0]) or default_reference_depth(totals))
    cell_seed, gene_seed = draw_seeds(generator, totals, adata.n_vars, "resampled")

    import_jax()  # only now, since it takes long
    from .._inference._infer import infer

    genes, cells, weights, capture_prior, elbo, converged = infer(
        counts,
        statistics,
        mask,
        variant,
        group=group,
        priors=priors,
        options=svi,
        rng=generator,
        progress=messages.talkative(),
    )
    unit = float(cells.relative_capture[real_cells].mean())
    genes = replace(genes, theta=genes.theta * unit)
    cells = replace(cells, relative_capture=cells.relative_capture / unit)
    if mean is None:
        mean = unit if priors.capture or not variable_capture else assumed_mean(cells.relative_capture)
    real = cells[real_cells]
    sizes = np.bincount(real.group, minlength=len(groups))
    params: dict[str, Any] = asdict(variant) | {
        "layer": layer,
        "mask_var": mask_var if isinstance(mask_var, str) else None,
        "outputs": np.array(names, dtype=object),
        "reference_depth": reference_depth,
        "mean_capture": mean_capture,
        "molecules_per_cell": molecules_per_cell,
        "spike_ins": spike_ins,
        "priors": {name: np.array(pair) for name, pair in vars(priors).items() if pair is not None},
        "svi": _without_none(vars(svi) | {"optimizer": svi.optimizer and type(svi.optimizer).__name__}),
        "rng": rng if isinstance(rng, Integral) else None,
    }
    fit = Fit(
        fit_id=crc32(f"{variant} {totals.sum()} {totals @ totals}".encode()),
        variant=variant,
        genes=genes,
        cells=cells,
        depths=Depths(totals, np.full(adata.n_obs, reference), cell_seed),
        gene_seed=gene_seed,
        gene_share=np.where(mask, statistics.histogram.gene_sums(adata.n_vars) / totals.sum(), np.nan),
        groups=groups,
        group_weights=weights,
        group_capture=np.bincount(real.group, real.relative_capture, len(groups)) / np.maximum(sizes, 1),
        r_total=np.nansum(genes.r, 0),
        expected_total=np.nansum(((1 - genes.gate) * genes.theta)[:, None] * genes.r, 0),
        mean_capture=float(mean),
        capture_scale=scale.kind,
        capture_prior=capture_prior,
        prior_scale=unit,
        depth_floor=floor,
        reference_depth=reference,
        elbo=elbo,
        converged=converged,
        params=_without_none(params),
    )
    if not converged:
        messages.warn(f"The fit did not converge in {len(elbo):,} steps: raise `svi=nv.SVIOptions(max_steps=...)`.")
    return finish(adata, counts, fit, names, key_added=key_added, copy=copy, start=start)


def _without_none(entries: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if value is not None}

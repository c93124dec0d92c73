"""The fit."""

from collections.abc import Iterable, Sequence
from numbers import Integral

import numpy as np
from anndata import AnnData

from .._analysis._layers import plan_layers
from .._anndata import _reading as read
from .._anndata._batches import model_labels, parent_coordinates
from .._anndata._depth_records import X_UNITS
from .._anndata._depths import measure
from .._anndata._locating import counts_layer
from .._anndata._matrices import matrix_of
from .._anndata._store import Stored, check_writable, mixed_references, read_stored
from .._base import _messages as messages
from .._base._checks import Seed, positive
from .._base._docs import documented
from .._base._options import Priors, SVIOptions
from .._counts import open_counts
from .._models import Hints, Plan, Scale, fit_model, model_for
from .._normalise._depth import Depth
from .._normalise._reference import default_reference_depth
from .._svi import refuse_forked
from ._finish import finish


@documented
def nbvcp(
    adata: AnnData,
    *,
    n_factors: int | None = None,
    batch_key: str | Sequence[str] | None = None,
    mask_embedding: read.Mask = None,
    layer: str | None = None,
    mask_var: read.Mask = None,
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
    n_factors
        Fit this many latent factors (30 suits most data), and embed the cells for `sc.pp.neighbors`. This takes
        the place of variable genes, scaling and PCA.
    batch_key
        With `n_factors`: a column of `obs` that names the samples, or several, whose combinations do. The embedding
        brings together the cells that batches share. A warning names any batch that matches no other.
    mask_embedding
        With `n_factors`: the genes that the embedding may be made from, in any form of `mask_var`. The others, such as
        receptor or mitochondrial genes, still count towards depth and have all outputs.
    mask_var
        The genes to fit and to count in each cell's total, as a Boolean array, a Series or a column of `var`. By
        default all that `var["feature_types"]` calls gene expression.
    outputs
        The layers to write: any of the sparse `"norm"`, `"log1p"`, `"resampled"` and `"resampled_log1p"`, and
        the dense `"denoised"`, `"fractions"` and `"residuals"`. :func:`~nbvcp.pp.add_layers` adds more later.
    reference_depth
        The total, in UMIs, to which the sparse outputs bring every cell. By default one that 90% of cells reach,
        or that to which :func:`~nbvcp.pp.normalize` has brought `X`.
    mean_capture
        The known mean capture probability.
    molecules_per_cell
        The known mean number of molecules in a cell.
    spike_ins
        A column of `var` with each spike-in's input molecules per cell, and NaN for ordinary genes. Each cell's capture
        then comes from its own spike-ins, and `denoised` keeps differences of size.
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
        Seeds `resampled`, the textbook route, a mixture's search and the factors' start. The default fit is not random.
    key_added
        The prefix of all keys. An earlier fit under it is removed, though its embedding stays until another replaces
        it. Keys that nbvcp did not write are never removed.
    {layer, copy}

    Returns
    -------
    `None`, or the copy. These keys are written; :doc:`/keys` describes them all.

    `obs["nbvcp_capture"]`, `obs["nbvcp_capture_sd"]`, `obs["nbvcp_relative_capture"]`
        The posterior of capture.
    `obs["nbvcp_molecules"]`
        With `spike_ins`: the cell's RNA content.
    `obs["nbvcp_total"]`, `obs["nbvcp_reference_depth"]`
        What the sparse outputs are made from.
    `var["nbvcp_r"]`, `var["nbvcp_r_sd"]`, `var["nbvcp_dispersion"]`, `var["nbvcp_mean"]`
        The model's `r`, and the gene's own dispersion and mean count; NaN outside the fit.
    `var["nbvcp_share"]`
        The gene's share of the fitted molecules.
    `obsm["X_nbvcp"]`, `obs["nbvcp_uncertainty"]`, `varm["nbvcp_loadings"]`, `var["nbvcp_in_embedding"]`
        With `n_factors`: the embedding, how far each cell may be off in it, all genes' loadings, and the genes that
        the embedding is made from.
    `layers["nbvcp_norm"]`, `layers["nbvcp_log1p"]`, ...
        One for each of `outputs`; lazy if the counts are on disk or in Dask.
    `uns["nbvcp"]`
        The arguments, `p`, the ELBO by step, whether the fit converged, and the kind of scale.
    `obsm["_nbvcp"]`, `varm["_nbvcp"]`
        Private values, which later calls need.

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.datasets.pbmc()
    >>> nv.tl.nbvcp(adata)
    >>> adata.uns["nbvcp"]["converged"], adata.uns["nbvcp"]["capture_scale"]
    (True, 'assumed')
    """
    refuse_forked()
    plan = Plan.of(
        variable_capture=variable_capture,
        shared_p=shared_p,
        zero_inflated=zero_inflated,
        groupby=groupby,
        n_components=n_components,
        n_factors=n_factors,
        batch_key=batch_key,
        priors=priors,
        svi=svi,
    )
    reference = None if reference_depth is None else positive(reference_depth, "reference_depth")
    stored = read_stored(adata, key_added)
    layer = counts_layer(stored, layer)
    outputs = plan_layers(outputs, open_counts(matrix_of(adata, layer)))
    check_writable(stored, [model_for(plan), Depth], outputs, layer, copy=copy)
    amounts = None if spike_ins is None else read.spike_amounts(adata, spike_ins)
    scale = Scale(mean_capture, molecules_per_cell, amounts, plan.priors.capture)
    mask = _genes(adata, mask_var, amounts)
    labels = model_labels(adata, plan)
    hints = _hints(stored, plan, mask_embedding)
    arguments = {  # that are stored beside the plan
        "layer": layer,
        "mask_var": mask_var if isinstance(mask_var, str) else None,
        "mask_embedding": mask_embedding if isinstance(mask_embedding, str) else None,
        "outputs": np.array(outputs, dtype=object),
        "reference_depth": reference_depth,
        "mean_capture": mean_capture,
        "molecules_per_cell": molecules_per_cell,
        "spike_ins": spike_ins,
        "rng": int(rng) if isinstance(rng, Integral) else None,
    }

    start = messages.info(f"fitting nbvcp to {adata.n_obs:,} cells")
    generator = np.random.default_rng(rng)
    statistics, depth = measure(stored, layer, mask, histogram=True)
    reference_of_x = _reference_of_x(stored, depth)
    depth = depth.at(reference or reference_of_x or default_reference_depth(depth.total))
    depth = depth.seeded(generator)
    fit = fit_model(plan, statistics, depth.total, labels, scale, generator, hints)
    if not fit.converged:
        messages.warn(f"The fit did not converge in {len(fit.elbo):,} steps: raise `svi=nv.SVIOptions(max_steps=...)`.")

    fit = fit.changed(params=fit.params | arguments, fit_id=fit.digest(depth.gene_seed))
    return finish(stored, fit, statistics.counts, depth, copy=copy, start=start)


def _hints(stored: Stored, plan: Plan, mask_embedding: read.Mask) -> Hints:
    if mask_embedding is not None and plan.n_factors is None:
        raise ValueError("`mask_embedding` needs `n_factors`. To leave genes out of the whole fit, pass `mask_var`.")
    allowed_genes = read.gene_mask(stored.adata, mask_embedding, "mask_embedding")
    return Hints(allowed_genes, parent_coordinates(stored, plan))


def _genes(adata: AnnData, mask_var: read.Mask, spike_ins: np.ndarray | None) -> np.ndarray | None:
    """Return the genes to fit, which leave out spike-ins unless there is nothing else, or `None` for the default."""
    mask = read.gene_mask(adata, mask_var)
    if spike_ins is None:
        return mask
    if mask is None:
        mask = read.gene_expression(adata)
    ordinary = mask & np.isnan(spike_ins)
    return ordinary if ordinary.any() else mask


def _reference_of_x(stored: Stored, depth: Depth) -> float | None:
    """Return the reference depth of a normalised `X`, if the new layers can share its units."""
    x = stored.x
    if x is None or depth.layer is None:
        return None
    if x.reference.min() < x.reference.max():
        messages.warn(f"`X` stays as it is. {mixed_references(stored.adata, X_UNITS)}")
        return None
    if not np.array_equal(x.total, depth.total):
        messages.info("    X was normalised with other counts or genes, so its units are not those of the layers")
        return None
    return float(x.reference[0])

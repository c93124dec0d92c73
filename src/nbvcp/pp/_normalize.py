"""The `log1p` output as a drop-in for Scanpy's log-normalisation."""

import numpy as np
from anndata import AnnData

from .. import _input as read
from .. import _messages as messages
from .._commit import commit
from .._counts import Counts, NotCountsError, Summary, open_counts
from .._depth import default_reference_depth
from .._fit import Depths, Fit
from .._options import positive
from .._outputs import sparse_output
from .._statistics import cell_totals
from .._store import NoFitError, check_target, normalisation_changes, read_fit, require_fitted_totals


def normalize(
    adata: AnnData,
    *,
    reference_depth: float | None = None,
    layer: str | None = None,
    mask_var: np.ndarray | str | None = None,
    key_added: str = "nbvcp",
    copy: bool = False,
) -> AnnData | None:
    """Replace `X` by the log count that each cell would show, on average, at one reference depth.

    This takes the place of `sc.pp.normalize_total` and `sc.pp.log1p`. It fits no model, and gives the same values as
    the `log1p` output of :func:`~nbvcp.tl.nbvcp`; if the object holds a fit, with that fit's totals and reference.

    Parameters
    ----------
    adata
        Raw UMI counts, in memory or in a Dask array.
    reference_depth
        The total, in UMIs, to which every cell is brought. By default one that 90% of cells reach.
    layer
        The layer that holds the counts, if `X` does not.
    mask_var
        The genes that count in each cell's total, as in :func:`~nbvcp.tl.nbvcp`. All features are normalised.
    key_added
        The prefix of the columns in `obs`.
    copy
        Return a changed copy, and leave `adata` alone.

    Returns
    -------
    `None`, or the copy, with these keys.

    `X`
        The log counts, sparse.
    `layers["counts"]`
        The counts that `X` held. Different data under that name are never overwritten.
    `obs["nbvcp_total"]`, `obs["nbvcp_reference_depth"]`, `obs["nbvcp_X_reference_depth"]`
        Each cell's total, and the reference. The last column outlasts later fits.
    `uns["log1p"]`
        Scanpy's mark that `X` is on the natural log scale.

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.datasets.pbmc()
    >>> nv.pp.normalize(adata)
    >>> adata.X.dtype, adata.layers["counts"].dtype
    (dtype('float32'), dtype('int32'))
    """
    if reference_depth is not None:
        positive(reference_depth, "reference_depth")
    with read.reading_counts(adata, layer) as counts:
        check_target(adata, key_added)
        if adata.isbacked:
            raise ValueError(
                "`X` of a backed object cannot be replaced: use `anndata.experimental.read_lazy` or `.to_memory()`."
            )
        start = messages.info(f"normalising {adata.n_obs:,} cells")
        fit = _usable_fit(adata, key_added)
        mask = fit.genes.fitted if fit and mask_var is None else read.gene_mask(adata, mask_var)
        totals = cell_totals(counts, mask)
    read.require_molecules(totals)
    keep_x = _must_keep_x(adata, layer, counts)
    if fit:
        if reference_depth not in (None, fit.reference_depth) or (mask != fit.genes.fitted).any():
            raise ValueError(
                f"The fit under {key_added!r} has fixed the genes and a reference of {fit.reference_depth:,.0f} UMIs. "
                "Pass another `key_added`, or fit again."
            )
        require_fitted_totals(fit, totals)
        depths = fit.depths
    else:
        reference = np.full(adata.n_obs, float(reference_depth or default_reference_depth(totals)))
        depths = Depths(totals, reference, seed=np.zeros(adata.n_obs, dtype=np.uint32))

    changes = normalisation_changes(adata, key_added, depths, keep_fit=bool(fit))
    if stale := [name for name in changes["layers"] if name in adata.layers]:
        messages.warn(f"Removing the layers {stale}, whose fit no longer covers this object. Fit again to renew them.")
    if fit and "layer" not in fit.params:  # the fit's counts are about to leave X
        changes["uns"][key_added] = {**adata.uns[key_added], "params": fit.params | {"layer": layer or "counts"}}
    changes["layers"][None] = sparse_output("log1p", counts, depths)  # the layer named None is X
    target = adata.copy() if copy or adata.is_view else adata  # a view's X belongs to its parent
    if keep_x:
        changes["layers"]["counts"] = target.X
    commit(target if copy else adata, changes)
    where = f"the counts are in layers[{layer or 'counts'!r}]"
    messages.finished(start, f"X holds log counts at {depths.reference[0]:,.0f} UMIs; {where}")
    return target if copy else None


def _usable_fit(adata: AnnData, key: str) -> Fit | None:
    """Return the stored fit, unless there is none, or only the remains that `concat` or `.raw` leave."""
    try:
        return read_fit(adata, key)
    except NoFitError:
        return None


def _must_keep_x(adata: AnnData, layer: str | None, counts: Counts) -> bool:
    """Tell whether `X` holds counts that no layer has, and so must go to `layers["counts"]`."""
    if layer is not None:
        if adata.X is None or not read.holds_counts(adata.X):
            return False
        counts = open_counts(adata.X)
    copies = ["counts"] if layer is None else [name for name in dict(adata.layers) if name is not None]
    if any(name in adata.layers and _same_counts(counts, open_counts(adata.layers[name])) for name in copies):
        return False
    if "counts" in adata.layers:
        raise ValueError(
            '`layers["counts"]` differs from `X`, and one of the two would be lost. Rename that layer, so that '
            "the counts in `X` can take its place."
        )
    return True


def _same_counts(first: Counts, second: Counts) -> bool:
    """Compare by a random projection of each row, which works for any pair of containers and is exact in integers."""
    direction = np.random.default_rng(0).integers(2**62, size=first.shape[1])
    try:
        projections = [
            counts.reduce(lambda block: Summary({"x": block @ direction}, {})).cells["x"] for counts in (first, second)
        ]
    except NotCountsError:
        return False
    return np.array_equal(*projections)

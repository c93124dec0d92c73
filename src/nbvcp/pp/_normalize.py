"""The `log1p` output as a drop-in for Scanpy's log-normalisation."""

from typing import Any

import numpy as np
from anndata import AnnData

from .. import _input as read
from .. import _messages as messages
from .._counts import Counts, NotCountsError, Summary, open_counts
from .._depth import default_reference_depth
from .._fit import Depths
from .._options import positive
from .._outputs import sparse_output
from .._statistics import cell_totals
from .._store import check_target, commit, depth_columns, has_fit, prefixed, read_fit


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
    the `log1p` output of :func:`~nbvcp.tl.nbvcp`; if the object holds a fit, in that fit's units.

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
        The counts, if they came from `X`. Different data under that name are never overwritten.
    `obs["nbvcp_total"]`, `obs["nbvcp_reference_depth"]`
        Each cell's total, and the reference.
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
        totals = cell_totals(counts, read.gene_mask(adata, mask_var))
    read.require_molecules(totals)
    if layer is None and "counts" in adata.layers and not _same_counts(counts, open_counts(adata.layers["counts"])):
        raise ValueError(
            '`layers["counts"]` differs from `X`, and would be overwritten. Pass `layer="counts"` to normalise it, '
            "or rename it to normalise `X`."
        )

    uns: dict[str, dict] = {"log1p": {"base": None}}
    if has_fit(adata, key_added) and not read.mixed_references(adata):
        fit = read_fit(adata, key_added)
        if (
            reference_depth not in (None, fit.reference_depth)
            or mask_var is not None
            or (layer or "counts") != fit.params.get("layer", "counts")
        ):
            raise ValueError(
                f"The fit under {key_added!r} has fixed the counts, the genes and a reference of "
                f"{fit.reference_depth:,.0f} UMIs. Pass another `key_added`, or fit again."
            )
        depths = fit.depths
        if layer is None and "layer" not in fit.params:  # the fit's counts are about to move
            uns[key_added] = {**adata.uns[key_added], "params": fit.params | {"layer": "counts"}}
    else:
        reference = np.full(adata.n_obs, float(reference_depth or default_reference_depth(totals)))
        depths = Depths(totals, reference, seed=np.zeros(adata.n_obs, dtype=np.uint32))
    values = sparse_output("log1p", counts, depths)

    target = adata.copy() if copy or adata.is_view else adata
    moved = {"counts": target.X} if layer is None and "counts" not in adata.layers else {}
    layers: dict[str | None, Any] = {None: values} | moved  # the layer named None is X
    changes = prefixed(key_added, obs=depth_columns(depths))
    changes.update(layers=layers, uns=uns)
    commit(target if copy else adata, changes)
    messages.finished(
        start, f"X holds log counts at {depths.reference[0]:,.0f} UMIs; the counts are in layers[{layer or 'counts'!r}]"
    )
    return target if copy else None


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

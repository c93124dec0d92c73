"""The `log1p` output as a drop-in for Scanpy's log-normalisation."""

from typing import Any

import numpy as np
from anndata import AnnData

from .._anndata import _reading as read
from .._anndata._commit import Key, X, check_target, writable
from .._anndata._depths import depth_values, measure
from .._anndata._ledger import Ledger
from .._anndata._locating import counts_layer, normalising_keys
from .._anndata._replacing import home_for_x
from .._anndata._schema import X_UNITS, has_fit, layer_keys
from .._anndata._store import NoFitError, read_fit
from .._base import _messages as messages
from .._base._checks import positive
from .._base._docs import documented
from .._normalise._layers import SPARSE, sparse_output
from .._normalise._reference import default_reference_depth, review_reference


@documented
def normalize(
    adata: AnnData,
    *,
    reference_depth: float | None = None,
    layer: str | None = None,
    mask_var: read.Mask = None,
    key_added: str = "nbvcp",
    copy: bool = False,
) -> AnnData | None:
    """Replace `X` by the log count that each cell would show, on average, at one reference depth.

    This takes the place of `sc.pp.normalize_total` and `sc.pp.log1p`. It fits no model, and gives the same values as
    the `log1p` output of :func:`~nbvcp.tl.nbvcp`. Sparse layers of an earlier fit are brought to the same units.

    Parameters
    ----------
    adata
        Raw UMI counts, in memory or in a Dask array.
    reference_depth
        The total, in UMIs, to which every cell is brought. By default one that 90% of these cells reach, or that of
        a fit or projection of exactly these cells.
    mask_var
        The genes that count in each cell's total, as in :func:`~nbvcp.tl.nbvcp`; by default those of a fit, if
        there is one. All features are normalised.
    key_added
        The prefix of the columns in `obs`.
    {layer, copy}

    Returns
    -------
    `None`, or the copy, with these keys.

    `X`
        The log counts, sparse.
    `layers["counts"]`
        The counts that `X` held, where all functions find them. Different data under that name are never overwritten.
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
    layer, key = counts_layer(adata, layer), key_added
    reference = None if reference_depth is None else positive(reference_depth, "reference_depth")
    check_target(adata, key)
    if adata.isbacked:
        raise ValueError("`X` of a backed object cannot be replaced: use `read_lazy` or `.to_memory()`.")
    ledger = Ledger(adata)
    if ("layers", layer) in ledger.owned(key):
        raise ValueError(f"The counts in layer {layer!r} would be overwritten: choose another `key_added`.")
    start = messages.info(f"normalising {adata.n_obs:,} cells")
    try:
        fit, of_fit = read_fit(adata, key)
    except NoFitError:
        fit, of_fit = None, None
    statistics, depth, as_fitted = measure(adata, layer, read.gene_mask(adata, mask_var), of_fit)
    if reference is None and as_fitted and fit and fit.n_cells == adata.n_obs:
        reference = depth.reference[0]
    depth = depth.at(reference or default_reference_depth(depth.total))
    home, units = home_for_x(adata, layer, ~depth.genes), review_reference(depth.total, depth.reference[0])

    renewed = {
        name: entry for name, entry in zip(SPARSE, layer_keys(key, SPARSE), strict=True) if entry in ledger.owned(key)
    }
    if of_fit and as_fitted:
        renewed = {} if np.array_equal(depth.reference, of_fit.reference) else renewed
    else:
        depth = depth.seeded(np.random.default_rng(0)) if renewed else depth.changed(seed=None, gene_seed=None)
    values: dict[Key, Any] = {entry: sparse_output(name, statistics.counts, depth) for name, entry in renewed.items()}
    if has_fit(adata, key):
        if fit and not as_fitted:
            messages.warn(
                f"The fit under {key!r} is of other counts or genes. Its results stay, but it must be redone for use."
            )
        changed = {"reference_depth": float(depth.reference[0])} if as_fitted else {"outdated": True}
        values["uns", key] = {**adata.uns[key], **changed}

    for notes in ledger.notes.values():  # records of the counts in X follow them to their layer
        notes.update({"layer": home} if home and notes.get("layer", "") is None else {})
    # Later calls follow X's choice of genes, unless it only came from a fit's mask or a projection's reference.
    own_choice = mask_var is not None or ((depth.genes == read.gene_expression(adata)).all() and not depth.estimated)
    made_x = bool(own_choice or (as_fitted and ledger.notes.get(key, {}).get("made_x")))
    values |= depth_values(ledger, key, depth.changed(layer=layer or home), made_x=made_x)
    values["obs", key + X_UNITS], ledger.notes[key]["x_from"] = depth.reference, layer or home
    others: dict[Key, Any] = {("obs", other + X_UNITS): None for other in normalising_keys(adata) if other != key}
    others |= {X: sparse_output("log1p", statistics.counts, depth), ("uns", "log1p"): {"base": None}}
    target = writable(adata, copy=copy)
    if home and home not in target.layers:
        others["layers", home] = target.X
    ledger.write(target, key, values, others)
    messages.finished(start, f"X holds {units}, from layers[{layer or home!r}]")
    return target if copy else None

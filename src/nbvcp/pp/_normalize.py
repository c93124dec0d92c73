"""The `log1p` output as a drop-in for Scanpy's log-normalisation."""

import numpy as np
from anndata import AnnData

from .._anndata import _reading as read
from .._anndata._commit import Key, Values, writable
from .._anndata._depth_records import Normalised, depth_values, x_values
from .._anndata._depths import Measured, measure, recall
from .._anndata._ledger import write_entry
from .._anndata._locating import counts_layer
from .._anndata._replacing import layer_to_keep_x, x_changes
from .._anndata._schema import is_fit, layer_key
from .._anndata._store import Stored, check_writable, read_stored
from .._base import _messages as messages
from .._base._checks import positive
from .._base._docs import documented
from .._base._types import Matrix
from .._counts import Counts
from .._normalise._depth import Depth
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
    `layers["previous_X"]`
        Only if `X` held other values that nbvcp did not write, such as scaled ones, and no layer has them.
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
    reference = None if reference_depth is None else positive(reference_depth, "reference_depth")
    stored = read_stored(adata, key_added)
    if adata.isbacked:
        raise ValueError("`X` of a backed object cannot be replaced: use `read_lazy` or `.to_memory()`.")
    layer = counts_layer(stored, layer)
    check_writable(stored, [Depth, Normalised], [], layer, copy=copy)

    start = messages.info(f"normalising {adata.n_obs:,} cells")
    mask = _genes(stored, mask_var)
    as_fitted = _measured_as_fitted(stored, layer, mask)
    keeps_fit = as_fitted is not None
    statistics, depth = as_fitted or measure(stored, layer, mask)
    keeper = layer_to_keep_x(stored, layer, fractional=~depth.genes)
    depth = depth.changed(layer=layer or keeper)  # counts that were in `X` move to that layer
    depth = depth.at(reference or _default_reference(stored, depth, keeps_fit=keeps_fit))
    units = review_reference(depth.total, depth.reference[0])

    others = x_changes(stored, sparse_output("log1p", statistics.counts, depth))
    values = x_values(depth, key_added)
    if keeps_fit:
        values |= _keeping_the_fit(stored, statistics.counts, depth)
    else:
        values |= _outdating_any_fit(stored, statistics.counts, depth)

    target = writable(adata, copy=copy)
    if keeper is not None and keeper not in target.layers:
        others["layers", keeper] = target.X
        messages.info(f"    what X held is now in layers[{keeper!r}]")
    write_entry(target, stored.entry, values, others)
    messages.finished(start, f"X holds {units}, from layers[{depth.layer!r}]")
    return target if copy else None


def _genes(stored: Stored, mask_var: read.Mask) -> np.ndarray | None:
    """Return the genes that were asked for, or else those of a fit, or `None` for the default."""
    if mask_var is None and stored.fit and stored.depth:
        return stored.depth.genes
    return read.gene_mask(stored.adata, mask_var)


def _measured_as_fitted(stored: Stored, layer: str | None, mask: np.ndarray | None) -> Measured | None:
    """Return the fit's own record of depth, if there is a fit of these genes and these counts."""
    if stored.fit is None or stored.depth is None or mask is None:
        return None
    return recall(stored, stored.depth, layer) if np.array_equal(mask, stored.depth.genes) else None


def _default_reference(stored: Stored, depth: Depth, *, keeps_fit: bool) -> float:
    """Keep the reference depth of a fit of exactly these cells. A slice of them gets its own."""
    if keeps_fit and stored.fit and stored.fit.n_cells == len(depth.total):
        return depth.reference[0]
    return default_reference_depth(depth.total)


def _keeping_the_fit(stored: Stored, counts: Counts, depth: Depth) -> Values:
    """Return what to write if these are the fitted counts. The fit moves to the reference depth of `X`."""
    values = depth_values(depth, stored.key)
    values["uns", stored.key] = stored.entry.uns | {"reference_depth": float(depth.reference[0])}
    if stored.depth and not np.array_equal(depth.reference, stored.depth.reference):
        values |= _renewed_layers(stored, counts, depth)
    return values


def _outdating_any_fit(stored: Stored, counts: Counts, depth: Depth) -> Values:
    """Return what to write for new totals. An earlier fit's results stay, and its sparse layers follow `X`."""
    # Seeds are drawn only for layers, since without them samples keep their `varm` in `concat(merge="same")`.
    if _sparse_outputs(stored):
        depth = depth.seeded(np.random.default_rng(0))
    values = depth_values(depth, stored.key) | _renewed_layers(stored, counts, depth)
    if is_fit(stored.entry.uns):
        values["uns", stored.key] = stored.entry.uns | {"outdated": True}
    if stored.fit:
        messages.warn(
            f"The fit under {stored.key!r} is of other counts or genes. Its results stay, but it must be redone for "
            "use."
        )
    return values


def _sparse_outputs(stored: Stored) -> list[str]:
    return [output for output in SPARSE if layer_key(stored.key, output) in stored.entry.owned]


def _renewed_layers(stored: Stored, counts: Counts, depth: Depth) -> dict[Key, Matrix]:
    return {layer_key(stored.key, output): sparse_output(output, counts, depth) for output in _sparse_outputs(stored)}

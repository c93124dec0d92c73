"""The `log1p` output as a drop-in for Scanpy's log-normalisation."""

from typing import Any

import numpy as np
from anndata import AnnData

from .._anndata import _reading as read
from .._anndata._commit import Key, writable
from .._anndata._depths import Measured, measure
from .._anndata._ledger import write_entry
from .._anndata._locating import counts_layer
from .._anndata._replacing import home_for_x, new_x
from .._anndata._schema import Normalised, is_fit, layer_key
from .._anndata._store import Stored, check_writable, depth_values, layer_values, read_stored
from .._base import _messages as messages
from .._base._checks import positive
from .._base._docs import documented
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
    statistics, depth, as_fitted = _measure(stored, layer, read.gene_mask(adata, mask_var))
    if reference is None and as_fitted and stored.fit and stored.fit.n_cells == adata.n_obs:
        reference = depth.reference[0]
    home = home_for_x(stored, layer, ~depth.genes)
    depth = depth.at(reference or default_reference_depth(depth.total)).changed(layer=layer or home)
    units = review_reference(depth.total, depth.reference[0])
    of_x, others = new_x(stored, sparse_output("log1p", statistics.counts, depth), depth)
    values = of_x | _in_step_with_x(stored, statistics.counts, depth, as_fitted=as_fitted)

    target = writable(adata, copy=copy)
    if home and home not in target.layers:
        others["layers", home] = target.X
        messages.info(f"    what X held is now in layers[{home!r}]")
    write_entry(target, stored.entry, values, others)
    messages.finished(start, f"X holds {units}, from layers[{depth.layer!r}]")
    return target if copy else None


def _measure(stored: Stored, layer: str | None, mask: np.ndarray | None) -> Measured:
    """Keep a fit's genes and totals where they apply. The result is `unchanged` only then."""
    if stored.fit and stored.depth and (mask is None or np.array_equal(mask, stored.depth.genes)):
        return measure(stored, layer, stored.depth.genes, records=[stored.depth])
    return measure(stored, layer, mask)._replace(unchanged=False)


def _in_step_with_x(stored: Stored, counts: Counts, depth: Depth, *, as_fitted: bool) -> dict[Key, Any]:
    """Return the new record of depth, and what must change with it: an earlier fit's sparse layers and its `uns`."""
    key = stored.key
    outputs = [output for output in SPARSE if layer_key(key, output) in stored.entry.owned]
    if not as_fitted:
        # Without seeds, samples that have the same genes keep their `varm` in `concat(merge="same")`.
        depth = depth.seeded(np.random.default_rng(0)) if outputs else depth.changed(seed=None, gene_seed=None)
    elif stored.depth and np.array_equal(depth.reference, stored.depth.reference):
        outputs = []
    layers = {output: sparse_output(output, counts, depth) for output in outputs}
    values = depth_values(depth, key) | layer_values(key, layers)

    uns = stored.entry.values.get(("uns", key), {})
    if is_fit(uns):
        values["uns", key] = uns | ({"reference_depth": float(depth.reference[0])} if as_fitted else {"outdated": True})
    if stored.fit and not as_fitted:
        messages.warn(
            f"The fit under {key!r} is of other counts or genes. Its results stay, but it must be redone for use."
        )
    return values

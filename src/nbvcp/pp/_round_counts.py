"""Whole counts from estimated ones."""

from functools import partial

import numpy as np
from anndata import AnnData

from .._anndata._commit import X, check_target, commit, writable
from .._anndata._locating import is_transformed, reading_counts
from .._anndata._matrices import matrix_of
from .._anndata._store import read_stored
from .._base import _messages as messages
from .._base._checks import Seed
from .._base._docs import documented
from .._counts import scan
from .._normalise._resampling import draw_seeds, round_at_random


@documented
def round_counts(
    adata: AnnData, *, layer: str | None = None, rng: Seed = 0, key_added: str = "unrounded", copy: bool = False
) -> AnnData | None:
    """Round estimated counts (SoupX, DecontX, alevin, kallisto) at random, so that no gene's mean changes.

    A value of 0.3 becomes 1 three times in ten. Plain rounding would erase the genes whose values are all small.

    Parameters
    ----------
    adata
        Estimated UMI counts. Values that look normalised or log-transformed are refused.
    layer
        The layer to round, if not `X`.
    key_added
        A new layer, in which the original values are kept.
    {rng, copy}

    Returns
    -------
    `None`, or the copy, with sparse whole counts in `X` or `layer`, and `layers["unrounded"]`.

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.datasets.pbmc()
    >>> adata.X = adata.X * 0.4
    >>> nv.pp.round_counts(adata)
    >>> round(float(adata.X.sum() / adata.layers["unrounded"].sum()), 2)
    1.0
    """
    stored = read_stored(adata)
    if layer is None and stored.x is None and "log1p" in adata.uns:  # after `normalize`, the values can tell
        raise ValueError('`X` is marked as log-transformed, in `uns["log1p"]`: pass the `layer` of estimated counts.')
    check_target(adata, key_added, copy=copy)
    if key_added in adata.layers:
        raise ValueError(f"`layers[{key_added!r}]` would be overwritten: choose another `key_added`.")
    if adata.isbacked and layer is None:
        raise ValueError("`X` of a backed object cannot be replaced: use `read_lazy` or `.to_memory()`.")

    start = messages.info(f"rounding the counts of {adata.n_obs:,} cells")
    with reading_counts(adata, layer, fractional=True) as counts:
        totals = scan(counts, np.ones(adata.n_vars, dtype=bool)).totals
    if is_transformed(stored, layer, totals):
        matrix = "`X`" if layer is None else f"`layers[{layer!r}]`"
        raise ValueError(
            f"{matrix} looks normalised or log-transformed, and rounding cannot bring the counts back: pass the "
            "`layer` of estimated counts."
        )
    cell_seed, gene_seed = draw_seeds(np.random.default_rng(rng), totals, adata.n_vars, "round")
    rounded = counts.sparse_layer(partial(round_at_random, gene_seed=gene_seed), cell_seed, dtype=np.int32)

    target = writable(adata, copy=copy)
    original = matrix_of(target, layer)
    source = X if layer is None else ("layers", layer)
    commit(target, {("layers", key_added): original, source: rounded})
    messages.finished(start, f"the original values are in layers[{key_added!r}]")
    return target if copy else None

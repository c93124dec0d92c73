"""Thinning and splitting counts."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._anndata import _reading as read
from .._anndata._commit import check_target, writable
from .._anndata._depths import fitted_counts
from .._anndata._ledger import check_free, read_entry, write_entry
from .._anndata._locating import counts_layer, reading_counts, refuse_half_filled
from .._anndata._schema import Entry
from .._anndata._store import read_stored
from .._base import _messages as messages
from .._base._checks import Seed, one_of, probabilities
from .._base._docs import documented
from .._base._types import Matrix
from .._counts import Counts, per_entry, scan
from .._models import Fit
from .._normalise._resampling import deal, draw_seeds, resample


@documented
def thin(
    adata: AnnData,
    capture: float | np.ndarray | pd.Series | str,
    *,
    layer: str | None = None,
    rng: Seed = 0,
    key_added: str = "thinned",
    copy: bool = False,
) -> AnnData | None:
    """Keep each molecule with probability `capture`, as a less efficient experiment would have.

    Parameters
    ----------
    adata
        Raw UMI counts.
    capture
        One probability, or one for each cell, as an array, a Series or a column of `obs`.
    key_added
        The layer to write. It cannot be one of yours.
    {layer, rng, copy}

    Returns
    -------
    `None`, or the copy, with the sparse `layers["thinned"]`.

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.datasets.pbmc()
    >>> nv.pp.thin(adata, 0.25)
    >>> round(float(adata.layers["thinned"].sum() / adata.X.sum()), 2)
    0.25
    """
    layer = counts_layer(read_stored(adata), layer)
    entry = read_entry(adata, f"{key_added}/thin")
    kept = probabilities(read.aligned(adata, "obs", capture, "capture"), adata.n_obs, "capture")
    start = messages.info(f"thinning {adata.n_obs:,} cells")
    counts, cell_seed, gene_seed = _prepare(adata, layer, entry, key_added, [key_added], rng, copy=copy)
    thinned = counts.sparse_layer(partial(resample, gene_seed=gene_seed), kept, cell_seed, dtype=np.int32)
    return _write(adata, entry, {key_added: thinned}, copy=copy, start=start)


@documented
def split(
    adata: AnnData,
    fractions: Sequence[float] = (0.5, 0.5),
    *,
    method: Literal["binomial", "dirichlet-multinomial"] = "binomial",
    layer: str | None = None,
    rng: Seed = 0,
    key: str = "nbvcp",
    key_added: str = "split",
    copy: bool = False,
) -> AnnData | None:
    """Deal each cell's molecules into folds, to cluster on one and test on another.

    Parameters
    ----------
    adata
        Raw UMI counts.
    fractions
        Each fold's expected share of the molecules; they sum to 1.
    method
        Binomial folds are independent given each cell's expression. Dirichlet-multinomial folds use the fitted `r`,
        and are independent given only capture (and group, and gate), where the model holds.
    key
        The key of the fit, for the Dirichlet-multinomial method. Features outside it are split binomially.
    key_added
        The prefix of the layers.
    {layer, rng, copy}

    Returns
    -------
    `None`, or the copy, with the sparse `layers["split_0"]`, `layers["split_1"]` and so on, which sum to the counts.
    Further folds of an earlier split are removed.

    Examples
    --------
    >>> import nbvcp as nv
    >>> adata = nv.datasets.pbmc()
    >>> nv.pp.split(adata, (0.8, 0.2))
    >>> (adata.layers["split_0"] + adata.layers["split_1"] != adata.X).nnz
    0
    """
    one_of(method, ("binomial", "dirichlet-multinomial"), "method")
    shares = np.asarray(fractions, dtype=float)
    if shares.ndim != 1 or len(shares) < 2 or not (shares > 0).all() or not np.isclose(shares.sum(), 1):
        raise ValueError(f"`fractions` must be two or more positive numbers that sum to 1, not {fractions!r}.")
    stored = read_stored(adata, key)
    if method == "binomial":
        fit = None
        layer = counts_layer(stored, layer)
    else:
        fit, _ = stored.fitted()
        _, layer = fitted_counts(stored, layer)
    entry = read_entry(adata, f"{key_added}/split")
    names = [f"{key_added}_{fold}" for fold in range(len(shares))]
    start = messages.info(f"splitting {adata.n_obs:,} cells")
    counts, cell_seed, gene_seed = _prepare(adata, layer, entry, key_added, names, rng, copy=copy)
    folds = {}
    for fold, name in enumerate(names):
        draw = partial(deal, gene_seed=gene_seed, shares=shares, fold=fold)
        work = (draw,) if fit is None else fit.by_block(partial(_with_fitted_r, draw))
        folds[name] = counts.sparse_layer(*work, cell_seed, dtype=np.int32)
    return _write(adata, entry, folds, copy=copy, start=start)


def _with_fitted_r(
    draw: Callable[..., np.ndarray], block: sparse.csr_array, fit: Fit, cell_seed: np.ndarray
) -> np.ndarray:
    cell = per_entry(block, np.arange(block.shape[0]))
    return draw(block, cell_seed, r=fit.distribution(cell, block.indices).r)


def _prepare(
    adata: AnnData, layer: str | None, entry: Entry, key: str, names: list[str], rng: Seed, *, copy: bool
) -> tuple[Counts, np.ndarray, np.ndarray]:
    """Check the layers to be written and the counts, and draw the cells' and the genes' seeds."""
    check_target(adata, key, copy=copy)
    keys = {("layers", name) for name in names}
    if "counts" in names or ("layers", layer) in keys | entry.owned:
        raise ValueError(f"The counts in layer {layer or 'counts'!r} would be overwritten: choose another `key_added`.")
    check_free(adata, entry, keys)
    with reading_counts(adata, layer) as counts:
        totals = scan(counts, np.ones(adata.n_vars, dtype=bool)).totals
    if layer is not None and not totals.all():
        refuse_half_filled(adata, layer)
    tool = entry.owner.rpartition("/")[2]
    return counts, *draw_seeds(np.random.default_rng(rng), totals, adata.n_vars, tool)


def _write(adata: AnnData, entry: Entry, layers: dict[str, Matrix], *, copy: bool, start: datetime) -> AnnData | None:
    earlier = dict.fromkeys(key for key in entry.owned if key[0] == "layers")  # None removes a key
    target = writable(adata, copy=copy)
    new = {("layers", name): layer for name, layer in layers.items()}
    added = write_entry(target, entry, earlier | new)
    messages.finished(start, f"added{added}")
    return target if copy else None

"""Thinning and splitting counts."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from anndata import AnnData

from .. import _input as read
from .. import _messages as messages
from .._commit import commit
from .._counts import Counts
from .._options import Seed, one_of, probabilities
from .._outputs import deal, draw_seeds, resample
from .._statistics import cell_totals
from .._store import check_target, read_fit


def thin(
    adata: AnnData,
    capture: float | np.ndarray | str,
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
        One probability, or one for each cell, as an array or a column of `obs`.
    layer
        The layer that holds the counts, if `X` does not.
    rng
        Seeds the draws.
    key_added
        The layer to write. It cannot be that of the counts.
    copy
        Return a changed copy, and leave `adata` alone.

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
    with read.reading_counts(adata, layer) as counts:
        _check_names(adata, [key_added], layer, copy=copy)
        given = read.column(adata, "obs", capture, "capture") if isinstance(capture, str) else capture
        kept = probabilities(given, adata.n_obs, "capture")
        start = messages.info(f"thinning {adata.n_obs:,} cells")
        cell_seed, gene_seed = _seeds(counts, rng, "thin")
    draw = partial(resample, gene_seed=gene_seed)
    thinned = counts.sparse_layer(draw, kept, cell_seed, dtype=np.int32)
    return _write(adata, {key_added: thinned}, copy=copy, start=start)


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
    layer
        The layer that holds the counts, if `X` does not.
    rng
        Seeds the draws.
    key
        The key of the fit, for the Dirichlet-multinomial method. Features outside it are split binomially.
    key_added
        The prefix of the layers.
    copy
        Return a changed copy, and leave `adata` alone.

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
    fit = None if method == "binomial" else read_fit(adata, key)
    layer = layer if fit is None else fit.layer(layer)
    names = [f"{key_added}_{fold}" for fold in range(len(shares))]
    with read.reading_counts(adata, layer) as counts:
        stale: list[str] = []
        while (name := f"{key_added}_{len(names) + len(stale)}") in dict(adata.layers):
            stale.append(name)
        _check_names(adata, names + stale, layer, copy=copy)
        start = messages.info(f"splitting {adata.n_obs:,} cells")
        cell_seed, gene_seed = _seeds(counts, rng, "split")
    r = np.full((adata.n_vars, 1), np.nan) if fit is None else fit.genes.r
    group = np.zeros(adata.n_obs, dtype=np.int64) if fit is None else fit.cells.group
    draw = partial(deal, gene_seed=gene_seed, r=r, shares=shares)
    folds = [counts.sparse_layer(partial(draw, fold=k), cell_seed, group, dtype=np.int32) for k in range(len(names))]
    return _write(adata, dict(zip(names, folds, strict=True)) | dict.fromkeys(stale), copy=copy, start=start)


def _check_names(adata: AnnData, names: list[str], layer: str | None, *, copy: bool) -> None:
    for name in names:
        check_target(adata, name, copy=copy)
        if name in (layer, "counts"):
            raise ValueError(f"The counts in layer {name!r} would be overwritten: choose another `key_added`.")


def _seeds(counts: Counts, rng: Seed, purpose: str) -> tuple[np.ndarray, np.ndarray]:
    """Draw seeds, from a pass that also checks the counts."""
    totals = cell_totals(counts, np.ones(counts.shape[1], dtype=bool))
    return draw_seeds(np.random.default_rng(rng), totals, counts.shape[1], purpose)


def _write(adata: AnnData, layers: dict[str, Any], *, copy: bool, start: Any) -> AnnData | None:
    target = adata.copy() if copy else adata
    commit(target, {"layers": layers})
    messages.finished(start, f"added layers: {', '.join(name for name, value in layers.items() if value is not None)}")
    return target if copy else None

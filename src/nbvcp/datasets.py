"""Small data sets that need no download."""

import math

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike
from scipy import sparse

from ._base._checks import Seed, positive, probabilities, whole

__all__ = ["pbmc", "simulate"]

_ENTRIES_AT_ONCE = 2_000_000  # bounds the dense draws, whatever the size of the result


def pbmc() -> AnnData:
    """Return the UMI counts of 700 blood cells and 765 genes, with cell types in `obs["label"]`.

    They come from `scanpy.datasets.pbmc68k_reduced`, a sample of 10x Genomics' PBMC 68k data
    (Zheng et al. 2017) that ships with Scanpy.

    Examples
    --------
    >>> import nbvcp as nv
    >>> nv.datasets.pbmc().shape
    (700, 765)
    """
    from scanpy.datasets import pbmc68k_reduced

    source = pbmc68k_reduced()
    return AnnData(
        sparse.csr_matrix(source.layers["counts"].toarray().astype(np.int32)),
        obs=source.obs[["bulk_labels"]].rename(columns={"bulk_labels": "label"}).rename_axis(None),
        var=pd.DataFrame(index=source.var_names.rename(None)),
    )


def simulate(
    n_cells: int = 1000,
    n_genes: int = 2000,
    *,
    r: ArrayLike | None = None,
    p: ArrayLike = 0.9,
    capture: ArrayLike | None = None,
    gate: ArrayLike = 0,
    n_groups: int = 1,
    keep_molecules: bool = False,
    rng: Seed = 0,
) -> AnnData:
    """Draw counts from the model, and keep the true values.

    Parameters
    ----------
    n_cells, n_genes
        The shape.
    r
        One value, one for each gene, or genes × groups. By default log-normal around 0.3, with a tenth of the
        genes changed about threefold in each of several groups.
    p
        One value, or one for each gene.
    capture
        One value, or one for each cell. By default Beta(4, 36), whose mean is 0.1.
    gate
        The probability of a structural zero: one value, or one for each gene.
    n_groups
        The number of groups, among which the cells are dealt evenly.
    keep_molecules
        Also keep the molecules that were present.
    rng
        Seeds the draws.

    Returns
    -------
    Sparse counts, with `obs["true_capture"]`, `var["true_r"]`, `var["true_p"]` and `var["true_gate"]`.
    With groups, `obs["true_group"]` and `varm["true_r"]`; on request, `layers["true_molecules"]`.

    Examples
    --------
    >>> import nbvcp as nv
    >>> nv.datasets.simulate(100, 50, capture=0.2).obs["true_capture"].unique()
    array([0.2])
    """
    whole(n_cells, "n_cells")
    whole(n_genes, "n_genes")
    whole(n_groups, "n_groups")
    generator = np.random.default_rng(rng)
    if r is None:
        r = _default_r(n_genes, n_groups, generator)
    r = _checked_r(r, n_genes, n_groups)
    if capture is None:
        capture = generator.beta(4, 36, n_cells)
    capture = probabilities(capture, n_cells, "capture")
    p = probabilities(p, n_genes, "p")
    gate = probabilities(gate, n_genes, "gate")
    if (p == 1).any():
        raise ValueError("`p` must be below 1.")
    group = np.arange(n_cells) % n_groups

    seen = []
    present = []
    n_blocks = min(n_cells, math.ceil(n_cells * n_genes / _ENTRIES_AT_ONCE))
    for rows in np.array_split(np.arange(n_cells), n_blocks):
        molecules = generator.negative_binomial(r.T[group[rows]], 1 - p)
        molecules[generator.random(molecules.shape) < gate] = 0
        captured = generator.binomial(molecules, capture[rows, None])
        seen.append(sparse.csr_matrix(captured, dtype=np.int32))
        if keep_molecules:
            present.append(sparse.csr_matrix(molecules))

    obs = pd.DataFrame({"true_capture": capture}, index=[f"cell{i}" for i in range(n_cells)])
    var = pd.DataFrame(
        {"true_r": r.mean(1), "true_p": p, "true_gate": gate}, index=[f"gene{i}" for i in range(n_genes)]
    )
    adata = AnnData(sparse.vstack(seen, format="csr"), obs=obs, var=var)
    if n_groups > 1:
        adata.obs["true_group"] = pd.Categorical.from_codes(group, [str(k) for k in range(n_groups)])
        adata.varm["true_r"] = r.copy()
    if keep_molecules:
        adata.layers["true_molecules"] = sparse.vstack(present, format="csr")
    return adata


def _default_r(n_genes: int, n_groups: int, rng: np.random.Generator) -> np.ndarray:
    r = rng.lognormal(np.log(0.3), 1.5, (n_genes, 1))
    if n_groups == 1:
        return r
    changed = rng.random((n_genes, n_groups)) < 0.1
    fold_change = rng.lognormal(0, 1.2, (n_genes, n_groups))
    return r * np.where(changed, fold_change, 1)


def _checked_r(r: ArrayLike, n_genes: int, n_groups: int) -> np.ndarray:
    """Return `r` as genes × groups."""
    table = np.array(r, dtype=float)
    if table.ndim < 2:
        table = table.reshape(-1, 1)
    table = np.broadcast_to(table, (n_genes, n_groups))
    positive(table.min(), "r")
    return table

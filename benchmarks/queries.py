"""References and queries, cut from the labelled data sets."""

from typing import NamedTuple

import anndata as ad
import numpy as np
from data import load_labelled, thin

# The column of each set's batches, and the one that makes the query.
QUERY_BATCH = {
    "Pancreas donors": ("batch", "human1"),
    "Donors": ("donor", "1016"),
    "Kits": ("batch", "V2"),
    "Nuclei": ("batch", "5841_BA9"),
    "Two protocols": ("batch", "dropseq"),
    "Mixtures, two protocols": ("batch", "RNAmix_sortseq"),
    "Oligodendrocytes": ("batch", "hypothalamus"),
    "Root": ("batch", "sc10"),
    "Worm": ("batch", "Waterston_400_minutes"),
}
# In these, a random third of the cells does.
WITHOUT_BATCHES = ("Sorted", "PBMC 3k", "Antibodies", "Pancreas", "Cortex")
SETS = (*QUERY_BATCH, *WITHOUT_BATCHES)
MOST_REFERENCE_CELLS = 4000  # which keeps a hundred fits to a few minutes


class Pair(NamedTuple):
    """Both sides have `obs["label"]`, and `obs["batch"]` if the set has batches."""

    reference: ad.AnnData
    query: ad.AnnData


def cut(adata, in_query, batch_column=None):
    in_query = np.asarray(in_query)
    plain = ad.AnnData(adata.X.copy(), obs=adata.obs[["label"]].copy(), var=adata.var[[]].copy())
    if batch_column is not None:
        plain.obs["batch"] = adata.obs[batch_column]
    others = np.random.default_rng(0).permutation(np.flatnonzero(~in_query))
    in_reference = np.sort(others[:MOST_REFERENCE_CELLS])
    return Pair(plain[in_reference].copy(), plain[in_query].copy())


def pair(folder, name):
    adata = load_labelled(folder, name)
    if name in WITHOUT_BATCHES:
        return cut(adata, np.random.default_rng(0).random(adata.n_obs) < 1 / 3)
    column, batch = QUERY_BATCH[name]
    return cut(adata, adata.obs[column] == batch, column)


def shallower(query):
    query = query.copy()
    query.X = thin(query.X, 0.25, np.random.default_rng(0))
    return query


def stimulated(folder):
    """Return a reference of control cells without batches, and a query of a third of the stimulated ones."""
    adata = load_labelled(folder, "Donors")
    every_third = np.arange(adata.n_obs) % 3 == 0
    adata = adata[(adata.obs["condition"] == "ctrl") | every_third]
    return cut(adata, adata.obs["condition"] == "stim")


def other_tissue(folder, n_cells=400):
    """Return a reference of blood that has batches, and a query of pancreas cells."""
    pancreas = load_labelled(folder, "Pancreas")
    rows = np.random.default_rng(0).permutation(pancreas.n_obs)[:n_cells]
    return Pair(pair(folder, "Donors").reference, pancreas[np.sort(rows)].copy())

"""References and queries, cut from the labelled data sets."""

from dataclasses import dataclass

import anndata as ad
import numpy as np
from embedding import load
from scoring import binomial

# Each set's column of batches and those that make the query. Without any, a random third of the cells does.
SETS = {
    "baron_human_4donors": ("batch", ["human1"]),
    "kang_8donors": ("donor", ["1016"]),
    "pbmc_3kits_labelled": ("batch", ["V2"]),
    "velmeshev_asd_nuclei": ("batch", ["5841_BA9"]),
    "mixology_2protocols": ("batch", ["dropseq"]),
    "mixology_rnamix_2protocols": ("batch", ["RNAmix_sortseq"]),
    "marques_oligodendrocytes": ("batch", ["hypothalamus"]),
    "arabidopsis_root_577genes": ("batch", ["sc10"]),
    "worm_embryo": ("batch", ["Waterston_400_minutes"]),
    "zheng_sorted_pbmc": (None, None),
    "pbmc3k": (None, None),
    "cite_pbmc_bremsc": (None, None),
    "baron_pancreas_human1": (None, None),
    "zeisel_cortex_4000genes": (None, None),
}
MOST_REFERENCE_CELLS = 4000  # which keeps a hundred fits to a few minutes


@dataclass
class Pair:
    reference: ad.AnnData  # with `obs["batch"]` if it has batches
    query: ad.AnnData

    @property
    def batch_key(self):
        return "batch" if "batch" in self.reference.obs else None

    def without(self, kind):
        return Pair(self.reference[self.reference.obs["label"] != kind].copy(), self.query.copy())


def labelled(folder, name):
    adata = load(folder, name)
    adata.obs["label"] = adata.obs["label" if "label" in adata.obs else "class"]
    return adata[adata.obs["label"].notna()]


def cut(adata, in_query, column=None):
    obs = adata.obs[["label"]].assign(**({} if column is None else {"batch": adata.obs[column]}))
    adata = ad.AnnData(adata.X.copy(), obs=obs, var=adata.var[[]].copy())
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~in_query))[:MOST_REFERENCE_CELLS]
    return Pair(adata[np.sort(rows)].copy(), adata[np.asarray(in_query)].copy())


def pair(folder, name):
    adata = labelled(folder, name)
    column, batches = SETS[name]
    if column is None:
        return cut(adata, np.random.default_rng(0).random(adata.n_obs) < 1 / 3)
    return cut(adata, adata.obs[column].isin(batches), column)


def shallower(whole):
    query = whole.query.copy()
    query.X = binomial(query.X, 0.25, np.random.default_rng(0))
    return Pair(whole.reference.copy(), query)


def stimulated(folder):
    """A reference of control cells without batches, and a query of stimulated ones."""
    adata = labelled(folder, "kang_8donors")
    adata = adata[(adata.obs["condition"] == "ctrl") | (np.arange(adata.n_obs) % 3 == 0)]
    return cut(adata, adata.obs["condition"] == "stim")


def other_tissue(folder):
    """400 pancreas cells, and a reference of blood that has batches."""
    pancreas = labelled(folder, "baron_pancreas_human1")
    rows = np.random.default_rng(0).permutation(pancreas.n_obs)[:400]
    query = cut(pancreas, np.isin(np.arange(pancreas.n_obs), rows)).query
    return Pair(pair(folder, "kang_8donors").reference, query)

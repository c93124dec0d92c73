"""Studies with batches: real ones, and ones that are arranged from real cells to tempt a method into merging types."""

from dataclasses import dataclass

import numpy as np
from embedding import codes, load
from scipy import sparse

# Each real study's file and its column of batches.
REAL = {
    "Pancreas donors": ("baron_human_4donors", "batch"),
    "Donors, by condition": ("kang_8donors", "condition"),
    "Mixtures, two protocols": ("mixology_rnamix_2protocols", "batch"),
    "Two protocols": ("mixology_2protocols", "batch"),
    "Nuclei": ("velmeshev_asd_nuclei", "batch"),
    "Oligodendrocytes": ("marques_oligodendrocytes", "batch"),
    "Kits": ("pbmc_3kits_labelled", "batch"),
    "Root": ("arabidopsis_root_577genes", "batch"),
    "Worm": ("worm_embryo", "batch"),
    "Chemistries": ("pbmc_3chemistries", "batch"),
    "COVID": ("covid_6samples", "sample"),
}


@dataclass
class Study:
    counts: sparse.csr_matrix
    batch: np.ndarray
    label: np.ndarray | None  # -1 where a cell has none
    judged: np.ndarray | None = None  # the cells whose mixing counts, if not all


def study(adata, batch, label="label", keep=None, judged=None):
    keep = np.ones(adata.n_obs, bool) if keep is None else np.asarray(keep)
    labels = codes(adata.obs[label].to_numpy()[keep]) if label in adata.obs else None
    return Study(adata.X[keep], codes(np.asarray(batch)[keep]), labels, None if judged is None else judged[keep])


def real(folder, name):
    file, column = REAL[name]
    adata = load(folder, file)
    return study(adata, adata.obs[column])


def plant(counts, batch, rng, sd):
    """Thin every batch but the first, by log-normal rates for each gene around a median of a half."""
    rates = np.minimum(0.5 * np.exp(sd * rng.standard_normal((batch.max() + 1, counts.shape[1]))), 1)
    rates[0] = 1
    out = counts.copy()
    out.data[:] = rng.binomial(out.data.astype(int), rates[np.repeat(batch, np.diff(out.indptr)), out.indices])
    out.eliminate_zeros()
    return out


def planted(folder, file, missing, n_batches, sd):
    """Deal cells into biased batches. The last one lacks the types whose name holds `missing`."""
    rng = np.random.default_rng(0)
    adata = load(folder, file)
    batch = rng.integers(n_batches, size=adata.n_obs)
    lone = adata.obs["label"].astype(str).str.contains(missing or "^$").to_numpy()
    adata.X = plant(adata.X, batch, rng, sd)
    return study(adata, batch, keep=~(lone & (batch == n_batches - 1)), judged=~lone)


def sorted_lane(folder, file, kind, label="label", replicates=1):
    """Give one type a batch of its own, or several."""
    adata = load(folder, file)
    in_lane = (adata.obs[label] == kind).to_numpy()
    lane = 1 + np.random.default_rng(0).integers(replicates, size=adata.n_obs)
    batch = np.where(in_lane, lane, 0)
    if replicates > 1:
        adata.X = plant(adata.X, np.maximum(batch - 1, 0), np.random.default_rng(0), 0.5)
    return study(adata, batch, label, judged=in_lane)


def shared_lane(folder, file, lane, kind):
    """Keep only one type of one batch, which the other batches hold too."""
    adata = load(folder, file)
    in_lane = (adata.obs["batch"] == lane).to_numpy()
    return study(adata, adata.obs["batch"], keep=~in_lane | (adata.obs["label"] == kind), judged=in_lane)


def one_population(folder, file, kind):
    adata = load(folder, file)
    return study(adata, adata.obs["batch"], keep=adata.obs["label"] == kind)


def own_runs(folder, file, kinds=None, label="label"):
    """Make each type a batch."""
    adata = load(folder, file)
    return study(adata, adata.obs["label"], label, keep=kinds and adata.obs["label"].isin(kinds))


def split_islets(folder):
    adata = load(folder, "baron_human_4donors")
    first_two = adata.obs["batch"].isin(["human1", "human2"])
    dropped = np.where(first_two, "beta", "alpha")
    return study(adata, adata.obs["batch"], keep=adata.obs["label"].astype(str) != dropped)


def stimulated_cd4(folder, alone=False):
    """Keep control cells, but for four donors' CD4 T cells, whose stimulated state is then a label of its own."""
    adata = load(folder, "kang_8donors")
    obs = adata.obs
    chosen = (obs["label"] == "CD4+ T cells") & obs["donor"].isin(sorted(obs["donor"].unique())[::2])
    obs["state"] = np.where(chosen, "stimulated CD4", obs["label"].astype(str))
    keep = chosen == (obs["condition"] == "stim")
    return study(adata, obs["donor"], "state", keep=keep & (obs["label"] == "CD4+ T cells") if alone else keep)


PLANTED = {
    "PBMC 3k": lambda folder: planted(folder, "pbmc3k", None, 2, 0.5),
    "PBMC 3k, no monocytes": lambda folder: planted(folder, "pbmc3k", "Mono", 2, 0.5),
    "PBMC 3k, no CD4 T": lambda folder: planted(folder, "pbmc3k", "CD4", 2, 1.0),
    "Pancreas, no beta": lambda folder: planted(folder, "baron_pancreas_human1", "beta", 2, 0.5),
    "Sorted, no CD14": lambda folder: planted(folder, "zheng_sorted_pbmc", "CD14", 2, 1.0),
    "Sorted, 200 batches": lambda folder: planted(folder, "zheng_sorted_pbmc", None, 200, 0.5),
}
UNSHARED = {
    "B run and NK run": lambda folder: own_runs(folder, "zheng_sorted_pbmc", ["CD19+ B", "CD56+ NK"]),
    "ten sorted runs": lambda folder: own_runs(folder, "zheng_sorted_pbmc", label="label_coarse"),
    "alpha run and beta run": lambda folder: own_runs(folder, "baron_pancreas_human1", ["alpha", "beta"]),
    "CD14 run and CD16 run": lambda folder: own_runs(folder, "pbmc3k", ["CD14+ Mono", "FCGR3A+ Mono"]),
    "NK run and CD8 T run": lambda folder: own_runs(folder, "zheng_sorted_pbmc", ["CD56+ NK", "CD8+ Cytotoxic T"]),
    "a glial type in each": lambda folder: own_runs(folder, "velmeshev_asd_nuclei"),
    "a neuron in each": lambda folder: own_runs(folder, "worm_embryo", ["ADL", "AWC", "AWA", "AWB"]),
    "a root tissue in each": lambda folder: own_runs(folder, "arabidopsis_root_577genes", ["tricho", "endo", "cortex"]),
    "a cell line in each": lambda folder: own_runs(folder, "mixology_2protocols"),
    "a B lane": lambda folder: sorted_lane(folder, "zheng_sorted_pbmc", "CD19+ B"),
    "two B lanes": lambda folder: sorted_lane(folder, "zheng_sorted_pbmc", "CD19+ B", replicates=2),
    "an NK lane": lambda folder: sorted_lane(folder, "cite_pbmc_bremsc", "NK cells"),
    "a CD8 T lane": lambda folder: sorted_lane(folder, "pbmc3k", "CD8 T"),
    "a memory T lane": lambda folder: sorted_lane(folder, "pbmc3k", "Memory CD4 T"),
    "a CD16 monocyte lane": lambda folder: sorted_lane(folder, "pbmc3k", "FCGR3A+ Mono"),
    "a delta lane": lambda folder: sorted_lane(folder, "baron_pancreas_human1", "delta"),
    "a regulatory T lane": lambda folder: sorted_lane(folder, "zheng_sorted_pbmc", "CD4+/CD25 T Reg"),
    "a CD34 lane": lambda folder: sorted_lane(folder, "zheng_sorted_pbmc", "CD34+"),
    "a cortex lane": lambda folder: sorted_lane(folder, "arabidopsis_root_577genes", "cortex"),
    "an AWA lane": lambda folder: sorted_lane(folder, "worm_embryo", "AWA"),
    "alpha or beta": split_islets,
    "stimulated CD4 T": stimulated_cd4,
}
ONE_POPULATION = {
    "T cells of three kits": lambda folder: one_population(folder, "pbmc_3kits_labelled", "T/NK cells"),
    "B cells of three kits": lambda folder: one_population(folder, "pbmc_3kits_labelled", "B cells"),
    "beta cells of four donors": lambda folder: one_population(folder, "baron_human_4donors", "beta"),
    "CD4 T cells, half stimulated": lambda folder: stimulated_cd4(folder, alone=True),
    "one kit's B cells": lambda folder: shared_lane(folder, "pbmc_3kits_labelled", "V2", "B cells"),
    "one kit's monocytes": lambda folder: shared_lane(folder, "pbmc_3kits_labelled", "VDJ", "Monocytes"),
    "one donor's alpha cells": lambda folder: shared_lane(folder, "baron_human_4donors", "human2", "alpha"),
    "one sample's cortex": lambda folder: shared_lane(folder, "arabidopsis_root_577genes", "sc10", "cortex"),
}

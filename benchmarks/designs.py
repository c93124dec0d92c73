"""Studies with batches: real ones, and ones that are arranged from real cells to tempt a method into merging types."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from data import codes, load, plant_bias, present
from scipy import sparse


class Study(NamedTuple):
    counts: sparse.csr_matrix
    batch: np.ndarray
    label: np.ndarray | None  # -1 where a cell has none
    judged: np.ndarray | None  # the cells whose mixing counts, if not all
    group: np.ndarray | None = None  # of batches, such as their kit, if it is the groups that should mix


class Design(NamedTuple):
    source: str  # the name of a data set
    arrange: Callable[..., Study]  # takes that set


def design(source, arrange, **arguments):
    return Design(source, partial(arrange, **arguments))


def studies(folder, designs):
    """Yield the name and the study of each design whose set the folder holds."""
    sources = present(folder, [source for source, _ in designs.values()])
    for name, (source, arrange) in designs.items():
        if source in sources:
            yield name, arrange(load(folder, source))


def study(adata, batch, label="label", keep=None, judged=None):
    keep = np.ones(adata.n_obs, bool) if keep is None else np.asarray(keep)
    return Study(
        counts=adata.X[keep],
        batch=codes(np.asarray(batch)[keep]),
        label=codes(adata.obs[label].to_numpy()[keep]) if label in adata.obs else None,
        judged=None if judged is None else judged[keep],
    )


def as_published(adata, column="batch"):
    return study(adata, adata.obs[column])


def planted(adata, lacking=(), n_batches=2, sd=0.5):
    """Deal cells into biased batches, of which the last lacks some types."""
    rng = np.random.default_rng(0)
    batch = rng.integers(n_batches, size=adata.n_obs)
    adata.X = plant_bias(adata.X, batch, sd, rng)
    unshared = adata.obs["label"].isin(lacking).to_numpy()
    dropped = unshared & (batch == n_batches - 1)
    return study(adata, batch, keep=~dropped, judged=~unshared)


def sorted_lane(adata, kind, n_lanes=1):
    """Give one type a batch of its own, or several that are biased against each other."""
    in_lane = (adata.obs["label"] == kind).to_numpy()
    lane = np.random.default_rng(0).integers(n_lanes, size=adata.n_obs)
    if n_lanes > 1:
        adata.X = plant_bias(adata.X, np.where(in_lane, lane, 0), 0.5, np.random.default_rng(0))
    return study(adata, np.where(in_lane, 1 + lane, 0), judged=in_lane)


def shared_lane(adata, lane, kind):
    """Keep only one type of one batch, which the other batches hold too."""
    in_lane = (adata.obs["batch"] == lane).to_numpy()
    of_kind = adata.obs["label"] == kind
    return study(adata, adata.obs["batch"], keep=~in_lane | of_kind, judged=in_lane)


def replicates(adata, n_samples=4):
    """Deal each batch's cells into samples. The methods are told only the samples."""
    kits = as_published(adata)
    sample = np.random.default_rng(0).integers(n_samples, size=adata.n_obs)
    return kits._replace(batch=kits.batch * n_samples + sample, group=kits.batch)


def donors_in_conditions(adata):
    obs = adata.obs
    samples = study(adata, obs["donor"].astype(str) + obs["condition"].astype(str))
    return samples._replace(group=codes(obs["condition"]))


def one_population(adata, kind):
    return study(adata, adata.obs["batch"], keep=adata.obs["label"] == kind)


def own_runs(adata, kinds=None, label="label"):
    """Make each type a batch: all types, or only some."""
    keep = None if kinds is None else adata.obs["label"].isin(kinds)
    return study(adata, adata.obs["label"], label, keep)


def split_islets(adata):
    """Leave two donors without beta cells, and the other two without alpha cells."""
    first_two = adata.obs["batch"].isin(["human1", "human2"])
    dropped = np.where(first_two, "beta", "alpha")
    return study(adata, adata.obs["batch"], keep=adata.obs["label"].astype(str) != dropped)


def stimulated_cd4(adata, alone=False):
    """Keep control cells, but for four donors' CD4 T cells, whose stimulated state is then a label of its own."""
    obs = adata.obs
    is_cd4 = obs["label"] == "CD4+ T cells"
    four_donors = sorted(obs["donor"].unique())[::2]
    chosen = is_cd4 & obs["donor"].isin(four_donors)
    obs["state"] = np.where(chosen, "stimulated CD4", obs["label"].astype(str))
    keep = obs["condition"] == np.where(chosen, "stim", "ctrl")
    if alone:
        keep &= is_cd4
    return study(adata, obs["donor"], "state", keep)


REAL = {
    "Pancreas donors": design("Pancreas donors", as_published),
    "Donors, by condition": design("Donors", as_published, column="condition"),
    "Mixtures, two protocols": design("Mixtures, two protocols", as_published),
    "Two protocols": design("Two protocols", as_published),
    "Nuclei": design("Nuclei", as_published),
    "Oligodendrocytes": design("Oligodendrocytes", as_published),
    "Kits": design("Kits", as_published),
    "Root": design("Root", as_published),
    "Worm": design("Worm", as_published),
    "Chemistries": design("Chemistries", as_published),
    "COVID": design("COVID", as_published, column="sample"),
}
PLANTED = {
    "PBMC 3k": design("PBMC 3k", planted),
    "PBMC 3k, no monocytes": design("PBMC 3k", planted, lacking=["CD14+ Mono", "FCGR3A+ Mono"]),
    "PBMC 3k, no CD4 T": design("PBMC 3k", planted, lacking=["Naive CD4 T", "Memory CD4 T"], sd=1.0),
    "Pancreas, no beta": design("Pancreas", planted, lacking=["beta"]),
    "Sorted, no CD14": design("Sorted", planted, lacking=["CD14+ Monocyte"], sd=1.0),
    "Sorted, 200 batches": design("Sorted", planted, n_batches=200),
}
NESTED = {
    "Kits": design("Kits", replicates),
    "Chemistries": design("Chemistries", replicates),
    "Two protocols": design("Two protocols", replicates),
    "Mixtures, two protocols": design("Mixtures, two protocols", replicates),
    "Pancreas donors": design("Pancreas donors", replicates),
    "Donors, by condition": Design("Donors", donors_in_conditions),
}
SORTED_LANES = {
    "ten sorted runs, by lineage": design("Sorted", own_runs, label="label_coarse"),
    "a cell line in each": design("Two protocols", own_runs),
    "a B lane": design("Sorted", sorted_lane, kind="CD19+ B"),
    "B run and NK run": design("Sorted", own_runs, kinds=["CD19+ B", "CD56+ NK"]),
    "alpha run and beta run": design("Pancreas", own_runs, kinds=["alpha", "beta"]),
    "CD14 run and CD16 run": design("PBMC 3k", own_runs, kinds=["CD14+ Mono", "FCGR3A+ Mono"]),
    "NK run and CD8 T run": design("Sorted", own_runs, kinds=["CD56+ NK", "CD8+ Cytotoxic T"]),
    "a glial type in each": design("Nuclei", own_runs),
    "a neuron in each": design("Worm", own_runs, kinds=["ADL", "AWC", "AWA", "AWB"]),
    "a root tissue in each": design("Root", own_runs, kinds=["tricho", "endo", "cortex"]),
    "two B lanes": design("Sorted", sorted_lane, kind="CD19+ B", n_lanes=2),
    "an NK lane": design("Antibodies", sorted_lane, kind="NK cells"),
    "a CD8 T lane": design("PBMC 3k", sorted_lane, kind="CD8 T"),
    "a memory T lane": design("PBMC 3k", sorted_lane, kind="Memory CD4 T"),
    "a CD16 monocyte lane": design("PBMC 3k", sorted_lane, kind="FCGR3A+ Mono"),
    "a delta lane": design("Pancreas", sorted_lane, kind="delta"),
    "a regulatory T lane": design("Sorted", sorted_lane, kind="CD4+/CD25 T Reg"),
    "a CD34 lane": design("Sorted", sorted_lane, kind="CD34+"),
    "a cortex lane": design("Root", sorted_lane, kind="cortex"),
    "an AWA lane": design("Worm", sorted_lane, kind="AWA"),
}
PARTLY_SHARED = {
    "alpha cells in two donors, beta cells in the other two": design("Pancreas donors", split_islets),
    "four donors' CD4 T cells stimulated": design("Donors", stimulated_cd4),
}
ONE_POPULATION = {
    "T cells of three kits": design("Kits", one_population, kind="T/NK cells"),
    "B cells of three kits": design("Kits", one_population, kind="B cells"),
    "beta cells of four donors": design("Pancreas donors", one_population, kind="beta"),
    "CD4 T cells, half stimulated": design("Donors", stimulated_cd4, alone=True),
    "one kit's B cells": design("Kits", shared_lane, lane="V2", kind="B cells"),
    "one kit's monocytes": design("Kits", shared_lane, lane="VDJ", kind="Monocytes"),
    "one donor's alpha cells": design("Pancreas donors", shared_lane, lane="human2", kind="alpha"),
    "one sample's cortex": design("Root", shared_lane, lane="sc10", kind="cortex"),
}

"""The public data sets, and ways to thin and enlarge them. As a script, it lists their sizes."""

import anndata as ad
import numpy as np
import pandas as pd
from common import parser, run
from report import say, show
from scipy import sparse

# The name of each set in the manual, and its file.
LABELLED = {
    "Sorted": "zheng_sorted_pbmc",
    "Interferon": "kang_ifnb",
    "Mixtures": "mixology_rnamix_celseq2",
    "Two protocols": "mixology_2protocols",
    "Mixtures, two protocols": "mixology_rnamix_2protocols",
    "Donors": "kang_8donors",
    "PBMC 3k": "pbmc3k",
    "Antibodies": "cite_pbmc_bremsc",
    "Pancreas": "baron_pancreas_human1",
    "Worm": "worm_embryo",
    "Kits": "pbmc_3kits_labelled",
    "Pancreas donors": "baron_human_4donors",
    "Nuclei": "velmeshev_asd_nuclei",
    "Oligodendrocytes": "marques_oligodendrocytes",
    "Root": "arabidopsis_root_577genes",
    "Cortex": "zeisel_cortex_4000genes",
}
UNLABELLED = {
    "Chemistries": "pbmc_3chemistries",
    "COVID": "covid_6samples",
    "Panel": "xenium_breast",
    "Spots": "visium_shallow",
}
CELL_SETS = LABELLED | UNLABELLED
FILES = CELL_SETS | {"Spike-ins": "ercc_klein_indrop"}
# The sets on which layers, models and markers are measured.
BASIC = ("PBMC 3k", "Sorted", "Interferon", "Mixtures")

# The usual filters, as in Scanpy's tutorial, though on UMIs where it counts genes.
LEAST_TOTAL = 200
LEAST_CELLS_OF_A_GENE = 3


def path_of(folder, name):
    return folder / f"{FILES[name]}.h5ad"


def present(folder, names):
    """Return those of the sets that the folder holds, and say which it lacks."""
    missing = [name for name in names if not path_of(folder, name).exists()]
    if missing:
        say(f"Not in the folder, and so left out: {'; '.join(dict.fromkeys(missing))}.")
    return [name for name in names if name not in missing]


def read(folder, name):
    """Return a set as it was published."""
    return ad.read_h5ad(path_of(folder, name))


def filtered(adata):
    adata = adata[totals(adata.X) >= LEAST_TOTAL]
    adata = adata[:, cells_showing(adata.X) >= LEAST_CELLS_OF_A_GENE].copy()
    adata.X = sparse.csr_matrix(adata.X, dtype=np.float32)
    return adata


def load(folder, name):
    return filtered(read(folder, name))


def load_labelled(folder, name):
    """Return the filtered set, without the cells that have no label."""
    adata = load(folder, name)
    return adata[adata.obs["label"].notna()].copy()


def as_anndata(counts, **columns):
    """Wrap a copy of the counts, with any columns of labels that are not None."""
    adata = ad.AnnData(counts.copy())
    for name, labels in columns.items():
        if labels is not None:
            adata.obs[name] = pd.Categorical(labels)
    return adata


def codes(labels):
    """Number the labels from 0, with -1 where there is none."""
    return pd.Categorical(labels).codes.astype(int)


def totals(counts):
    return np.ravel(counts.sum(axis=1))


def gene_totals(counts):
    return np.ravel(counts.sum(axis=0, dtype=float))


def cells_showing(counts):
    """Count the cells in which each gene is seen."""
    return np.ravel((counts > 0).sum(axis=0))


def compositions(counts):
    """Divide each cell by its total."""
    return sparse.csr_matrix(sparse.diags(1 / np.maximum(totals(counts), 1)) @ counts)


def dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


def random_cells(n_cells, n_chosen, rng):
    """Mark this many of the cells."""
    return rng.permutation(n_cells) < n_chosen


def by_entry(counts, of_cells):
    """Repeat each cell's value for each of its stored counts."""
    return np.repeat(np.broadcast_to(of_cells, counts.shape[0]), np.diff(counts.indptr))


def thin_entries(counts, kept, rng):
    """Thin with NumPy, so that no benchmark relies on the package that it judges."""
    thinned = counts.copy()
    thinned.data = rng.binomial(counts.data.astype(np.int64), kept).astype(np.float32)
    thinned.eliminate_zeros()
    return thinned


def thin(counts, kept, rng):
    """Keep each molecule with the chance `kept`: one number, or one for each cell."""
    return thin_entries(counts, by_entry(counts, kept), rng)


def thin_by_gene(counts, kept, group, rng):
    """Keep each molecule with the chance `kept[group[cell], gene]`."""
    return thin_entries(counts, kept[by_entry(counts, group), counts.indices], rng)


def plant_bias(counts, batch, sd, rng):
    """Thin every batch but the first, by log-normal rates for each gene around a median of a half."""
    noise = rng.standard_normal((batch.max() + 1, counts.shape[1]))
    kept = np.minimum(0.5 * np.exp(sd * noise), 1)
    kept[0] = 1
    return thin_by_gene(counts, kept, batch, rng)


def plant_markers(counts, in_group, rng):
    """Halve a tenth of the genes, half of them on each side. Return the counts, and which genes those are."""
    neither = -1
    halved_on = rng.choice([0, 1, neither], counts.shape[1], p=[0.05, 0.05, 0.9])
    kept = np.array([np.where(halved_on == side, 0.5, 1) for side in (0, 1)])
    return thin_by_gene(counts, kept, in_group.astype(int), rng), halved_on != neither


def cut_to_one_percent(labels, rare, rng):
    """Mark the cells to keep, so that each of the `rare` labels is 1% of them, or at least 8 cells."""
    keep = ~np.isin(labels, rare)
    size = max(round(keep.sum() / (100 - len(rare))), 8)
    for label in rare:
        cells = rng.permutation(np.flatnonzero(labels == label))
        keep[cells[:size]] = True
    return keep


def resampled_cells(counts, n_cells):
    """Draw from a pool of lightly thinned real cells, so that sparsity and count sizes are real.

    Return the new cells, and the row that each was made from.
    """
    rng = np.random.default_rng(0)
    n_real = counts.shape[0]
    copies = [thin(counts, rng.uniform(0.9, 1, n_real), rng) for _ in range(4)]
    pool = sparse.vstack(copies, format="csr")
    rows = rng.integers(pool.shape[0], size=n_cells)
    return pool[rows], rows % n_real


def main():
    folder = parser(__doc__).parse_args().data
    rows = {}
    for name in present(folder, FILES):
        adata = read(folder, name)
        rows[name] = {"File": f"`{FILES[name]}`", "Cells": adata.n_obs, "Median UMIs": np.median(totals(adata.X))}
    show("The data", rows, 0)


if __name__ == "__main__":
    run(main)

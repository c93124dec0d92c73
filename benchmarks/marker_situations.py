"""The marker test in situations that real studies bring, made from real cells."""

import warnings

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from common import cell_data_sets, parser, show
from scipy import sparse
from scoring import binomial, filtered

import nbvcp as nv

CHANGE = 5.9  # log2, as for a clean marker of a cell type


def marker_table(counts, labels, group="a", **options):
    adata = ad.AnnData(sparse.csr_matrix(counts), obs={"group": pd.Categorical(labels)})
    nv.tl.markers(adata, "group", groups=group, **options)
    return nv.get.markers(adata).set_index("names").loc[adata.var_names]


def hits(table):
    return table["pvals_adj"].to_numpy() < 0.05


def some(counts, size, rng):
    return np.where(rng.permutation(counts.shape[0]) < size, "a", "b")


def with_genes(counts, columns):
    return sparse.hstack([counts, sparse.csr_matrix(columns.reshape(len(columns), -1))])


def barcodes(counts, labels, rng):
    """Return the share of a cell type's markers that stay when 30 barcodes of 5 UMIs join the rest."""
    group = pd.Series(labels).value_counts().index[2 % len(set(labels))]
    ambient = rng.multinomial(5, np.ravel(counts.sum(0, dtype=float)) / counts.data.sum(dtype=float), 30)
    before = hits(marker_table(counts, labels, group))
    return hits(marker_table(sparse.vstack([counts, sparse.csr_matrix(ambient)]), [*labels, *["barcode"] * 30], group))[
        before
    ].mean()


def one_gene_gains(counts, share, rng):
    """Count the other genes that are called when one takes this `share` of half the cells' molecules."""
    labels, totals = some(counts, counts.shape[0] // 2, rng), np.ravel(counts.sum(1))
    gained = rng.poisson((labels == "a") * totals * share / (1 - share) * rng.gamma(4, 1 / 4, len(totals)))
    return hits(marker_table(with_genes(counts, gained), labels))[:-1].sum()


def coverage(counts, size, direction, rng):
    """Thin 200 abundant genes on one side, so that their true change is known and their variation real."""
    labels, abundant = some(counts, size, rng), np.argsort(-np.ravel((counts > 0).sum(0)))[:600:3]
    kept = np.where((labels == "a") == (direction > 0), 1, 2**-CHANGE)
    table = marker_table(with_genes(counts, binomial(counts[:, abundant], kept, rng).toarray()), labels)[
        -len(abundant) :
    ]
    return table.eval(f"logfoldchanges_lower < {direction * CHANGE} < logfoldchanges_upper").mean()


def reads(counts, size, of_reads, rng):
    """Count the calls when molecules have ten reads each, and one side a quarter of the reads or of the molecules."""
    labels = some(counts, size, rng)
    kept = np.where(labels == "a", 0.25, 1)
    counts = binomial(counts, 1 if of_reads else kept, rng)
    counts.data += rng.negative_binomial(counts.data, 0.1)
    return hits(marker_table(binomial(counts, kept if of_reads else 1, rng), labels)).sum()


def situations(counts, labels, rng):
    half = counts.shape[0] // 2
    yield "markers that stay beside barcodes", barcodes(counts, labels, rng)
    yield "false: one gene gains 25%", one_gene_gains(counts, 0.2, rng)
    yield "false: one gene holds 60%", one_gene_gains(counts, 0.6, rng)
    for size in (50, 15, 5):
        for direction in (1, -1):
            yield f"coverage of {direction * CHANGE:+} in {size} cells", coverage(counts, size, direction, rng)
    for size in (4, 10, half):
        yield (
            f"false: {'half the' if size == half else size} cells",
            hits(marker_table(counts, some(counts, size, rng))).sum(),
        )
    for size in (20, half):
        for of_reads in (True, False):
            name = f"false: reads, fewer {'reads' if of_reads else 'molecules'} in {'half' if size == half else size}"
            yield name, reads(counts, size, of_reads, rng)


def defining_markers(blood, genes=("PF4", "PPBP", "HBB")):
    """Return each gene's rank among the markers of the coarse Leiden cluster that has the most of it."""
    logs = blood.copy()
    sc.pp.normalize_total(logs)
    sc.pp.log1p(logs)
    sc.pp.highly_variable_genes(logs, n_top_genes=2000)
    sc.pp.pca(logs, 30)
    sc.pp.neighbors(logs)
    sc.tl.leiden(logs, resolution=0.2, flavor="igraph", n_iterations=2)
    blood.obs["leiden"] = logs.obs["leiden"]
    nv.tl.markers(blood, "leiden")
    clusters = sc.get.obs_df(logs, ["leiden", *genes]).groupby("leiden").mean().idxmax()
    return {
        gene: nv.get.markers(blood, cluster)["names"].tolist().index(gene) + 1 for gene, cluster in clusters.items()
    }


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=6)
    arguments.add_argument("--sets", nargs="+", default=["pbmc3k", "zheng_sorted_pbmc", "baron_pancreas_human1"])
    options, rows = arguments.parse_args(), []
    for name, source in cell_data_sets(options.data, options.sets):
        adata = filtered(source[source.obs["label"].notna()])
        for seed in range(options.seeds):
            found = situations(adata.X, adata.obs["label"].to_numpy(str), np.random.default_rng(seed))
            rows += [(name, *entry) for entry in found]
    table = pd.DataFrame(rows, columns=["data", "situation", "value"])
    show("Over seeds", table.pivot_table("value", "situation", "data", ["mean", "max"], sort=False), 2)
    for name, blood in cell_data_sets(options.data, ["covid_6samples"]):
        show("Ranks of defining markers", {name: defining_markers(blood)})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()

"""The marker test in situations that real studies bring, made from real cells."""

from itertools import product

import numpy as np
import ours
import pandas as pd
import peers
import scoring
from common import parser, run
from data import as_anndata, cells_showing, dense, gene_totals, load_labelled, present, random_cells, read, thin, totals
from report import show, span
from scipy import sparse

import nbvcp as nv

SETS = ("PBMC 3k", "Sorted", "Pancreas")
CHANGE = 5.9  # log2, as for a clean marker of a cell type
DEFINING_GENES = ("PF4", "PPBP", "HBB")


def against_rest(counts, in_group):
    adata = as_anndata(sparse.csr_matrix(counts), side=np.where(in_group, "group", "rest"))
    return ours.marker_table(adata, "side", "group")


def hits(counts, in_group):
    return scoring.hits(against_rest(counts, in_group))


def with_genes(counts, columns):
    return sparse.hstack([counts, sparse.csr_matrix(columns)], format="csr")


def beside_barcodes(counts, labels, rng, n_barcodes=30):
    """Return the share of the third largest type's markers that stay when barcodes of 5 UMIs join the rest."""
    in_group = (labels == labels.value_counts().index[2]).to_numpy()
    molecules = gene_totals(counts)
    barcodes = sparse.csr_matrix(rng.multinomial(5, molecules / molecules.sum(), n_barcodes))
    before = hits(counts, in_group)
    after = hits(sparse.vstack([counts, barcodes]), np.pad(in_group, (0, n_barcodes)))
    return after[before].mean()


def one_gene_gains(counts, share, rng):
    """Count the other genes that are called when one takes this `share` of half the cells' molecules."""
    n_cells = counts.shape[0]
    in_group = random_cells(n_cells, n_cells // 2, rng)
    expected = np.where(in_group, totals(counts) * share / (1 - share), 0)
    gained = rng.poisson(expected * rng.gamma(4, 1 / 4, n_cells))
    return hits(with_genes(counts, gained[:, None]), in_group)[:-1].sum()


def coverage(counts, size, change, rng):
    """Add copies of 200 abundant genes, thinned on one side, so that their change is known and their variation real."""
    in_group = random_cells(counts.shape[0], size, rng)
    abundant = np.argsort(-cells_showing(counts))[:600:3]
    higher = in_group if change > 0 else ~in_group
    copies = thin(counts[:, abundant], np.where(higher, 1, 2 ** -abs(change)), rng)
    table = against_rest(with_genes(counts, copies), in_group).tail(len(abundant))
    return np.mean((table["logfoldchanges_lower"] < change) & (change < table["logfoldchanges_upper"]))


def as_reads(counts, rng):
    """Give each molecule ten reads on average."""
    reads = counts.copy()
    reads.data += rng.negative_binomial(counts.data, 0.1)
    return reads


def among_reads(counts, size, fewer, rng):
    """Count the calls on read counts, where the group has a quarter of the "reads" or of the "molecules"."""
    in_group = random_cells(counts.shape[0], size, rng)
    kept = np.where(in_group, 0.25, 1)
    if fewer == "reads":
        return hits(thin(as_reads(counts, rng), kept, rng), in_group).sum()
    return hits(as_reads(thin(counts, kept, rng), rng), in_group).sum()


def situations(counts, labels, rng):
    """Yield what is measured, the situation, and the value."""
    n_cells = counts.shape[0]
    yield "share", "markers that stay when 30 barcodes join the rest", beside_barcodes(counts, labels, rng)
    yield "false", "one gene adds 25% to the molecules", one_gene_gains(counts, 0.2, rng)
    yield "false", "one gene holds 60% of them", one_gene_gains(counts, 0.6, rng)
    for size, change in product((50, 15, 5), (CHANGE, -CHANGE)):
        yield "share", f"95% intervals that cover {change:+} in {size} cells", coverage(counts, size, change, rng)
    for size in (4, 10, n_cells // 2):
        yield "false", "a random 4, 10 or half of the cells", hits(counts, random_cells(n_cells, size, rng)).sum()
    for size, fewer in product((20, n_cells // 2), ("reads", "molecules")):
        yield "false", f"reads, with fewer {fewer} in 20 or half of the cells", among_reads(counts, size, fewer, rng)


def defining_markers(blood):
    """Give each gene's rank among the markers of the coarse Leiden cluster that has the most of it."""
    graph = peers.neighbour_graph(peers.scanpy_embedding(blood.X))
    blood.obs["leiden"] = pd.Categorical(peers.leiden(graph, resolution=0.2))
    nv.tl.markers(blood, "leiden")
    logged = peers.log_normalised(blood.X).X
    rows = {}
    for gene in DEFINING_GENES:
        values = pd.Series(dense(logged[:, blood.var_names.get_loc(gene)]).ravel(), blood.obs_names)
        cluster = values.groupby(blood.obs["leiden"]).mean().idxmax()
        rank = 1 + nv.get.markers(blood, cluster)["names"].tolist().index(gene)
        rows[gene] = {"Cluster": cluster, "Rank": rank}
    show("Defining genes among the markers of COVID's coarse clusters", rows)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=6)
    options = arguments.parse_args()
    rows = []
    for name in present(options.data, SETS):
        adata = load_labelled(options.data, name)
        for seed in range(options.seeds):
            rows += [(name, *row) for row in situations(adata.X, adata.obs["label"], np.random.default_rng(seed))]
    table = pd.DataFrame(rows, columns=["set", "measure", "situation", "value"])

    shares = 100 * table[table["measure"] == "share"].pivot_table("value", "situation", "set", sort=False)
    shares["Range"] = shares.apply(span, axis=1, digits=1)
    show("In percent, as the mean over seeds", shares, 1)
    false = table[table["measure"] == "false"].groupby("situation", sort=False)["value"]
    show("False markers", pd.DataFrame({"In all runs together": false.sum(), "Runs": false.size()}), 0)
    if present(options.data, ["COVID"]):
        defining_markers(read(options.data, "COVID"))


if __name__ == "__main__":
    run(main)

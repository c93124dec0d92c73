"""False discoveries and power of marker tests, with two-fold effects planted in a random split of real cells."""

import warnings

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from common import LABELLED, cell_data_sets, parser, show
from scipy import stats
from scoring import binomial, filtered

import nbvcp as nv

# The size of the first group (None for half), and the share of its molecules that is kept.
DESIGNS = {"equal depth": (None, 1.0), "one group at 25%": (None, 0.25), "20 cells": (20, 1.0)}


def planted(counts, design, seed):
    rng = np.random.default_rng(seed)
    size, keep = DESIGNS[design]
    n_cells, n_genes = counts.shape
    first = rng.permutation(n_cells) < (size or n_cells // 2)
    halved_in = rng.choice([0, 1, -1], n_genes, p=[0.05, 0.05, 0.9])
    scored = np.asarray((counts > 0).mean(0)).ravel() >= 0.02
    out = binomial(counts, np.where(first, keep, 1), rng)
    halved = halved_in[out.indices] == np.repeat(first, np.diff(out.indptr))
    out.data[halved] = rng.binomial(out.data[halved].astype(int), 0.5)
    adata = ad.AnnData(out)
    adata.obs["group"] = pd.Categorical(np.where(first, "a", "b"))
    return adata, halved_in >= 0, scored


def adjusted_p(adata, method, scored):
    """Adjust over the scored genes, for every method alike."""
    if method == "nbvcp":
        nv.tl.markers(adata, "group", groups="a", key_added="result")
    else:
        adata = adata.copy()
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
        sc.tl.rank_genes_groups(adata, "group", groups=["a"], method=method, key_added="result")
    pvals = sc.get.rank_genes_groups_df(adata, "a", key="result").set_index("names")["pvals"][adata.var_names]
    return stats.false_discovery_control(pvals.to_numpy()[scored])


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=4)
    arguments.add_argument("--designs", nargs="+", default=list(DESIGNS), choices=DESIGNS)
    arguments.add_argument("--methods", nargs="+", default=["nbvcp", "t-test", "wilcoxon"])
    options = arguments.parse_args()
    rows = []
    for name, source in cell_data_sets(options.data, LABELLED):
        counts = filtered(source).X
        for design in options.designs:
            # A small group makes few discoveries, so its rate needs more seeds.
            for seed in range(10, 10 + options.seeds * (5 if DESIGNS[design][0] else 1)):
                adata, truth, scored = planted(counts, design, seed)
                for method in options.methods:
                    called = adjusted_p(adata, method, scored) < 0.05
                    found = (called & truth[scored]).sum()
                    rows.append((design, name, method, (called.sum() - found) / max(called.sum(), 1), found))
    table = pd.DataFrame(rows, columns=["design", "data", "method", "false discovery rate", "found"])
    show("Means over seeds, at a nominal 0.05", table.pivot_table(index=["design", "data"], columns="method"))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()

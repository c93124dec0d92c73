"""The test by sample on eight real donors: random splits, planted effects, and PyDESeq2 on the same sums."""

import time
import warnings

import anndata as ad
import numpy as np
import pandas as pd
from common import parser, seconds, show
from scipy import sparse
from scoring import binomial

import nbvcp as nv

TYPES = ["CD4+ T cells", "CD14+ Monocytes", "B", "NK cells"]
WELL_EXPRESSED = 50  # molecules in the average sum
# The deviation of a typical gene's log ratio within a pair. Plain halves of one sample would be too alike.
PAIR_NOISE = 0.15


def marker_table(adata, **options):
    nv.tl.markers(adata, "condition", groups="stim", sample="donor", **options)
    return nv.get.markers(adata).set_index("names").loc[adata.var_names]


def planted(controls, design, keep, rng):
    """Assign control cells to two conditions, and halve a tenth of the genes, half of them on each side."""
    donor, half = controls.obs["donor"].cat.codes.to_numpy(), rng.random(controls.n_obs) < 0.5
    rank = rng.permutation(8)[donor]
    stim = np.where(rank < {"paired": 8, "partly paired": 4, "unpaired": 0}[design], half, rank % 2 == 0)
    counts, halved_in = (
        binomial(controls.X, np.where(stim, keep, 1), rng),
        rng.choice([0, 1, -1], controls.n_vars, p=[0.05, 0.05, 0.9]),
    )
    row = np.repeat(np.arange(controls.n_obs), np.diff(counts.indptr))
    noise = np.minimum(
        0.7 * rng.lognormal(0, PAIR_NOISE / 2**0.5 * rng.lognormal(0, 0.4, controls.n_vars), (16, controls.n_vars)), 1
    )
    kept = noise[(2 * donor + stim)[row], counts.indices] * np.where(halved_in[counts.indices] == stim[row], 0.5, 1)
    counts.data = rng.binomial(counts.data.astype(int), kept)
    obs = {"donor": controls.obs["donor"].to_numpy(), "condition": np.where(stim, "stim", "ctrl")}
    return ad.AnnData(counts, obs=obs), halved_in >= 0


def deseq2(adata, paired):
    """Return PyDESeq2's table, and the seconds that it took from the sums on."""
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    grouped = adata.obs.groupby(["donor", "condition"], observed=True)
    sums = sparse.csr_matrix((np.ones(adata.n_obs), (grouped.ngroup(), np.arange(adata.n_obs)))) @ adata.X
    labels = grouped.size().index.to_frame(index=False).astype(str).rename(index=str)
    counts = pd.DataFrame(sums.toarray().astype(int), labels.index, adata.var_names)
    start = time.perf_counter()
    data = DeseqDataSet(
        counts=counts, metadata=labels, design="~donor + condition" if paired else "~condition", quiet=True
    )
    data.deseq2()
    results = DeseqStats(data, contrast=["condition", "stim", "ctrl"], quiet=True)
    results.summary()
    return results.results_df, time.perf_counter() - start


def scores(pvals, adjusted, truth):
    """Return the false discovery rate and the genes found at a nominal 0.05, and those found at a true 0.05."""
    called, ranked = np.asarray(adjusted < 0.05), truth[np.argsort(np.nan_to_num(pvals, nan=1), kind="stable")]
    found = np.cumsum(ranked)
    at_true_rate = found[found >= 0.95 * np.arange(1, len(found) + 1)].max(initial=0)
    return (called & ~truth).sum() / max(called.sum(), 1), (called & truth).sum(), at_true_rate


def random_splits(controls, seeds):
    rows = []
    for seed in range(seeds):
        stim = np.random.default_rng(seed).permutation(8)[controls.obs["donor"].cat.codes] < 4
        controls.obs["condition"] = np.where(stim, "stim", "ctrl")
        for sample in ("donor", None):
            nv.tl.markers(controls, "condition", groups="stim", sample=sample, within="label")
            called = nv.get.markers(controls).eval("hit = pvals_adj < 0.05").groupby("within")["hit"].sum()
            rows += [(sample or "cell", *entry) for entry in called.items()]
    table = pd.DataFrame(rows, columns=["replicates", "type", "hits"])
    show("Hits in random splits of control donors", table.pivot_table("hits", "type", "replicates", ["median", "max"]))


def planted_effects(controls, seeds, peer_seeds):
    rows = []
    for kind in TYPES:
        cells = controls[controls.obs["label"] == kind].copy()
        for design in ("paired", "partly paired", "unpaired"):
            for keep, seed in ((keep, seed) for keep in (1, 0.25) for seed in range(seeds)):
                adata, truth = planted(cells, design, keep, np.random.default_rng(seed))
                ours = marker_table(adata)
                rows.append((design, keep, kind, seed, "nbvcp", *scores(ours["pvals"], ours["pvals_adj"], truth)))
                if seed < peer_seeds and design != "partly paired" and kind in TYPES[:3]:
                    peer, _ = deseq2(adata, design == "paired")
                    rows.append((design, keep, kind, seed, "PyDESeq2", *scores(peer["pvalue"], peer["padj"], truth)))
    table = pd.DataFrame(rows, columns=["design", "kept", "type", "seed", "method", "FDR", "found", "at a true 0.05"])
    ours = table[table["method"] == "nbvcp"]
    show("Planted effects", ours.pivot_table(["FDR", "found"], ["design", "kept"], "type"))
    both = table[table.duplicated(["design", "kept", "type", "seed"], keep=False)]
    show("Beside PyDESeq2", both.drop(columns=["seed", "type"]).pivot_table(index=["design", "kept"], columns="method"))


def real_effects(adata):
    rows = {}
    for kind in TYPES[:3]:
        cells = adata[adata.obs["label"] == kind].copy()
        (peer, peer_seconds), ours = deseq2(cells, True), marker_table(cells)
        well = peer["baseMean"] > WELL_EXPRESSED
        rows[kind] = {
            "correlation": np.corrcoef(peer["log2FoldChange"][well], ours["logfoldchanges"][well])[0, 1],
            "our hits": (ours["pvals_adj"] < 0.05).sum(),
            "its hits": (peer["padj"] < 0.05).sum(),
            "our seconds": seconds(marker_table, cells),
            "its seconds": peer_seconds,
        }
    show("Interferon against control, paired, beside PyDESeq2", rows)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=10)
    arguments.add_argument("--peer-seeds", type=int, default=1)
    options = arguments.parse_args()
    adata = ad.read_h5ad(options.data / "kang_8donors.h5ad")
    controls = adata[adata.obs["condition"] == "ctrl"].copy()
    random_splits(controls, options.seeds)
    planted_effects(controls, options.seeds, options.peer_seeds)
    if options.peer_seeds:
        real_effects(adata)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()

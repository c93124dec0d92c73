"""Thin some cells, normalise, and score what leaks from depth and what is left of the signal."""

import warnings

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
import scoring
from common import LABELLED, cell_data_sets, parser, show
from scipy import sparse

import nbvcp as nv


def log_normalised(counts, genes=None, target_sum=None):
    adata = ad.AnnData(counts.astype(np.float32))
    sc.pp.normalize_total(adata, target_sum=target_sum)
    sc.pp.log1p(adata)
    return adata.X


def shifted_clr(counts, genes):
    values = log_normalised(counts)
    return values.toarray() - np.asarray(values.mean(1))


def ours(counts, genes=None, output="log1p"):
    return nv.tl.nbvcp(ad.AnnData(counts), outputs=output, copy=True).layers[f"nbvcp_{output}"]


def sctransform(counts, genes):
    from sctransform import SCTransform

    residuals = SCTransform(ad.AnnData(counts), var_features_n=counts.shape[1], min_cells=1, verbosity=0)
    return residuals.reindex(columns=np.arange(counts.shape[1]).astype(str), fill_value=0).to_numpy()


def sanity(counts, genes):
    """Sanity fits genes one by one, so it gets the scored ones, and the rest as one to keep the totals."""
    import pysanity

    chosen = counts[:, genes].toarray()
    rest = np.asarray(counts.sum(1)).ravel() - chosen.sum(1)
    values = np.zeros(counts.shape, dtype=np.float32)
    values[:, genes] = pysanity.fit(np.column_stack([chosen, rest]).T, verbose=False).ltq[:-1].T
    return values


PEERS = {
    "log-normalised": log_normalised,
    "log, target_sum=1e4": lambda counts, _: log_normalised(counts, target_sum=1e4),
    "shifted CLR": shifted_clr,
    "Pearson residuals": lambda counts, _: scoring.pearson_residuals(counts),
    "log1p of fractions": lambda counts, _: np.log1p(1e4 * ours(counts, output="fractions")),
}
SLOW_PEERS = {"sctransform v2": sctransform, "Sanity": sanity}


def with_barcodes(counts, genes):
    """Normalise among ten times as many near-empty barcodes of ambient molecules."""
    rng, n = np.random.default_rng(0), 10 * counts.shape[0]
    rows = np.repeat(np.arange(n), rng.integers(1, 21, n))
    ambient = np.asarray(counts.sum(0, dtype=float)).ravel()
    columns = rng.choice(counts.shape[1], len(rows), p=ambient / ambient.sum())
    barcodes = sparse.csr_matrix((np.ones(len(rows), np.float32), (rows, columns)), (n, counts.shape[1]))
    return ours(sparse.vstack([counts, barcodes], format="csr"))[: counts.shape[0]]


def score(challenge, values):
    pcs = scoring.components(values, challenge.genes)
    return {
        "false markers": scoring.false_markers(challenge, values),
        "leak": scoring.leak(challenge, pcs),
        "signal": scoring.signal(challenge, scoring.neighbours(pcs)),
    }


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--slow-peers", action="store_true", help="add sctransform and Sanity")
    arguments.add_argument("--seeds", type=int, nargs="+", default=[10])
    arguments.add_argument("--designs", nargs="+", default=["half", "minority"], choices=["half", "minority", "few"])
    options = arguments.parse_args()
    peers = PEERS | (SLOW_PEERS if options.slow_peers else {})
    rows, ranks = {}, {}
    for name, adata in cell_data_sets(options.data, LABELLED):
        counts = scoring.filtered(adata).X
        for design in options.designs:
            for seed in options.seeds:
                challenge = scoring.make_challenge(counts, design, seed)
                for method, normalise in (peers | {"nbvcp": ours, "nbvcp, among barcodes": with_barcodes}).items():
                    rows[name, design, method, seed] = score(challenge, normalise(challenge.counts, challenge.genes))
                layers = {
                    "log-normalised": log_normalised(challenge.counts),
                    "resampled": ours(challenge.counts, output="resampled"),
                }
                ranks[name, design, seed] = {
                    k: scoring.false_markers(challenge, v, "wilcoxon") for k, v in layers.items()
                }
    table = pd.DataFrame(rows).T.groupby(level=[0, 1, 2], sort=False).mean()
    show("Means over seeds", table, 4)
    signal = table["signal"].unstack()
    gain = 100 * (signal["nbvcp"] / signal[list(peers)].max(axis=1) - 1)
    show("Signal over the best peer (%)", gain.unstack(), 1)
    show("False markers by Wilcoxon's test", pd.DataFrame(ranks).T.groupby(level=[0, 1]).mean(), 1)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()

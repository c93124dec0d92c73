"""Thin some cells, normalise, and score what leaks from depth and what is left of the signal."""

from functools import partial

import numpy as np
import ours
import pandas as pd
import peers
import scoring
from challenge import DESIGNS, make_challenge
from common import parser, run
from data import BASIC, as_anndata, cells_showing, compositions, dense, gene_totals, load, present
from report import as_table, show, show_results, span
from scipy import sparse, stats

import nbvcp as nv

SCANPY = "`normalize_total` and `log1p`"
OURS = "nbvcp `log1p`"
AMONG_BARCODES = "the same, among barcodes"
LEAST_DETECTED = 0.05  # of the cells, for a gene to be tested
DIGITS = {"Leak": 2, "Signal": 4}


def log_normalised(counts, genes, target_sum=None):
    return peers.log_normalised(counts, target_sum).X[:, genes]


def our_log1p(counts, genes):
    return ours.log1p(counts)[:, genes]


def log_of_fractions(counts, genes):
    return np.log1p(1e4 * ours.layer(counts, "fractions")[:, genes])


def among_barcodes(counts, genes):
    """Normalise among ten times as many barcodes of 1 to 20 ambient molecules."""
    rng = np.random.default_rng(0)
    n_cells, n_genes = counts.shape
    n_barcodes = 10 * n_cells
    rows = np.repeat(np.arange(n_barcodes), rng.integers(1, 21, n_barcodes))
    ambient = gene_totals(counts)
    columns = rng.choice(n_genes, len(rows), p=ambient / ambient.sum())
    barcodes = sparse.csr_matrix((np.ones(len(rows), np.float32), (rows, columns)), (n_barcodes, n_genes))
    return our_log1p(sparse.vstack([counts, barcodes], format="csr"), genes)[:n_cells]


# Each takes the counts of all genes, and returns the values of the chosen ones.
PEERS = {
    SCANPY: log_normalised,
    "the same, `target_sum=1e4`": partial(log_normalised, target_sum=1e4),
    "shifted CLR": peers.shifted_clr,
    "Pearson residuals": peers.pearson_residuals,
    "log of `fractions`": log_of_fractions,
}
SLOW_PEERS = {"sctransform v2": peers.sctransform, "Sanity": peers.sanity}


def false_markers(challenge, genes, values, test):
    """Count the genes that differ between thinned and other cells. There are no true ones."""
    tested = cells_showing(challenge.before)[genes] >= LEAST_DETECTED * len(challenge.thinned)
    values = dense(values[:, tested]).astype(float)
    return scoring.called(test(values[challenge.thinned], values[~challenge.thinned]).pvalue).sum()


def score(challenge, genes, values):
    points = peers.components(values)
    return {
        "False markers": false_markers(challenge, genes, values, partial(stats.ttest_ind, equal_var=False)),
        "Leak": scoring.leak(challenge.thinned, points),
        "Signal": scoring.signal(challenge.held_out, compositions(challenge.before), scoring.neighbours(points)),
    }


def by_wilcoxon(challenge, genes):
    layers = {
        SCANPY: log_normalised(challenge.counts, genes),
        "`resampled`": ours.layer(challenge.counts, "resampled")[:, genes],
    }
    return {name: false_markers(challenge, genes, values, stats.mannwhitneyu) for name, values in layers.items()}


def leaks_by_reference(challenge, genes):
    """Return the leak at reference depths from a quarter of the default to four times it."""
    default = nv.pp.normalize(as_anndata(challenge.counts), copy=True).obs["nbvcp_reference_depth"].iloc[0]
    layers = (ours.log1p(challenge.counts, factor * default) for factor in (0.25, 0.5, 1, 2, 4))
    return [scoring.leak(challenge.thinned, peers.components(values[:, genes])) for values in layers]


def show_summary(table, peer_names):
    markers = table["False markers"].unstack()
    leak = table["Leak"].unstack()
    signal = table["Signal"].unstack()
    gain = "Signal over the best peer, %"
    cases = {
        "False markers: ours": markers[OURS],
        "False markers: Scanpy": markers[SCANPY],
        "False markers: best peer": markers[peer_names].min(axis=1),
        "Leak: ours": leak[OURS],
        "Leak: Scanpy": leak[SCANPY],
        "Leak: best peer": leak[peer_names].min(axis=1),
        gain: 100 * (signal[OURS] / signal[peer_names].max(axis=1) - 1),
    }
    show("Each case, beside the peer that is best by each measure", pd.DataFrame(cases), {gain: 1})
    ranges = {
        "False markers": markers.apply(span, digits=0),
        "Leak": leak.apply(span),
        "Signal over ours, %": (100 * (signal.div(signal[OURS], axis=0) - 1)).apply(span, digits=1),
    }
    show(f"The range over all {len(markers)} cases", pd.DataFrame(ranges))
    moves = {
        "false markers": span((markers[AMONG_BARCODES] - markers[OURS]).abs(), 0),
        "leak": span((leak[AMONG_BARCODES] - leak[OURS]).abs(), 4),
    }
    show_results("How far near-empty barcodes move our scores", moves)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--slow-peers", action="store_true", help="add sctransform and Sanity")
    arguments.add_argument("--seed", type=int, default=10)
    options = arguments.parse_args()
    chosen_peers = PEERS | SLOW_PEERS if options.slow_peers else PEERS
    methods = chosen_peers | {OURS: our_log1p, AMONG_BARCODES: among_barcodes}

    rows = {}
    ranked = {}
    for name in present(options.data, BASIC):
        counts = load(options.data, name).X
        for design in DESIGNS:
            challenge = make_challenge(counts, DESIGNS[design], options.seed)
            genes = peers.pearson_genes(challenge.counts)
            case = {}
            for method, normalise in methods.items():
                case[method] = score(challenge, genes, normalise(challenge.counts.copy(), genes))
                rows[name, design, method] = case[method]
            show(f"{name}, {design}", case, DIGITS)
            if (name, design) == ("Mixtures", "minority"):
                leaks = span(leaks_by_reference(challenge, genes))
                show_results("From a quarter of the default reference depth to four times it", {"our leak": leaks})
            ranked[name, design] = by_wilcoxon(challenge, genes)
    show_summary(as_table(rows), list(chosen_peers))
    by_design = as_table(ranked).groupby(level=1).agg(partial(span, digits=0))
    show("False markers by Wilcoxon's test: the range over the sets", by_design)


if __name__ == "__main__":
    run(main)

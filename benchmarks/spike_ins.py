"""Capture and content from spike-ins, against known amounts of RNA and planted captures."""

import anndata as ad
import numpy as np
import pandas as pd
from common import parser, run
from data import read, thin, totals
from report import show, show_results
from scipy import sparse

import nbvcp as nv

N_SPIKE_INS = 10


def known_amounts(adata):
    nv.tl.nbvcp(adata, spike_ins="spike_molecules_nominal", outputs=())
    medians = adata.obs.groupby("mRNA_amount")[["nbvcp_capture", "nbvcp_molecules"]].median()
    table = {"Median capture": medians["nbvcp_capture"], "Molecules, millions": medians["nbvcp_molecules"] / 1e6}
    show("By the RNA in the well, in pg", pd.DataFrame(table), {"Median capture": 4})
    logs = np.log(adata.obs[["mRNA_amount", "nbvcp_molecules", "nbvcp_total"]].astype(float))
    with_amount = logs.corr()["mRNA_amount"]
    n_seen = totals(adata[:, adata.var["is_spike"]].X)
    results = {
        "spike-in molecules seen in the median well": round(np.median(n_seen)),
        "correlation of content with the amount, in logs": with_amount["nbvcp_molecules"],
        "the same, of the total": with_amount["nbvcp_total"],
    }
    show_results("All wells", results, 3)


def planted_captures(adata, n_seen, rng):
    """Take real cells' counts as their molecules, add spike-ins of which about `n_seen` are caught, and thin both."""
    capture = rng.beta(4, 12, adata.n_obs)
    amounts = np.full(N_SPIKE_INS, n_seen / capture.mean() / N_SPIKE_INS)
    spikes = sparse.csr_matrix(rng.poisson(np.outer(capture, amounts)))
    thinned = ad.AnnData(sparse.hstack([thin(adata.X, capture, rng), spikes], format="csr"))
    thinned.var["input"] = np.concatenate([np.full(adata.n_vars, np.nan), amounts])
    nv.tl.nbvcp(thinned, spike_ins="input", outputs=())
    estimate = thinned.obs["nbvcp_capture"]
    covered = (estimate - capture).abs() < 1.96 * thinned.obs["nbvcp_capture_sd"]
    return {
        "Correlation with the truth": np.corrcoef(estimate, capture)[0, 1],
        "The same, for the cell's spike-ins alone": np.corrcoef(totals(spikes), capture)[0, 1],
        "Truth within 1.96 sd, %": 100 * covered.mean(),
    }


def main():
    folder = parser(__doc__).parse_args().data
    known_amounts(read(folder, "Mixtures"))
    pbmc = read(folder, "PBMC 3k")
    rng = np.random.default_rng(0)
    rows = {n_seen: planted_captures(pbmc, n_seen, rng) for n_seen in (3, 10, 100, 1000)}
    show("Planted captures, by the spike-in molecules seen in a cell", rows, 3)

    droplets = nv.tl.nbvcp(read(folder, "Spike-ins"), spike_ins="spike_molecules", copy=True)
    results = {
        "median capture": droplets.obs["nbvcp_capture"].median(),
        "converged": bool(droplets.uns["nbvcp"]["converged"]),
    }
    show_results("Spike-ins", results, 3)


if __name__ == "__main__":
    run(main)

"""Capture and content from spike-ins, against known amounts of RNA and planted captures."""

import anndata as ad
import numpy as np
import pandas as pd
from common import parser, show
from scipy import sparse
from scoring import binomial

import nbvcp as nv


def known_amounts(adata):
    wells = nv.tl.nbvcp(adata, spike_ins="spike_molecules_nominal", outputs=(), copy=True).obs
    medians = wells.groupby("mRNA_amount")[["nbvcp_capture", "nbvcp_molecules"]].median()
    show("Medians by RNA amount", medians, digits=4)
    logs = np.log(wells[["mRNA_amount", "nbvcp_molecules", "nbvcp_total"]].astype(float))
    show("Correlation with the amount, in logs", logs.corr()["mRNA_amount"])


def planted_captures(adata, seen, rng):
    """Take real cells' counts as their molecules, add spike-ins of which about `seen` are caught, and thin both."""
    capture = rng.beta(4, 12, adata.n_obs)
    amounts = np.full(10, seen / capture.mean() / 10)
    spikes = sparse.csr_matrix(rng.poisson(np.outer(capture, amounts)))
    thinned = ad.AnnData(sparse.hstack([binomial(adata.X, capture, rng), spikes], format="csr"))
    thinned.var["input"] = np.r_[np.full(adata.n_vars, np.nan), amounts]
    cells = nv.tl.nbvcp(thinned, spike_ins="input", outputs=(), copy=True).obs
    return {
        "correlation": np.corrcoef(cells["nbvcp_capture"], capture)[0, 1],
        "without pooling": np.corrcoef(spikes.toarray().sum(1), capture)[0, 1],
        "coverage": np.mean((cells["nbvcp_capture"] - capture).abs() < 1.96 * cells["nbvcp_capture_sd"]),
    }


def main():
    folder = parser(__doc__).parse_args().data
    known_amounts(ad.read_h5ad(folder / "mixology_rnamix_celseq2.h5ad"))
    pbmc = ad.read_h5ad(folder / "pbmc3k.h5ad")
    rng = np.random.default_rng(0)
    scores = {seen: planted_captures(pbmc, seen, rng) for seen in (3, 10, 100, 1000)}
    show("Planted captures, by the spike-in molecules seen in a cell", pd.DataFrame(scores).T)


if __name__ == "__main__":
    main()

"""Whether the factor model's `fractions` keep the markers that held-out molecules show, and invent none."""

import warnings

import anndata as ad
import numpy as np
import pandas as pd
from common import parser, show
from neighbourhoods import totals
from queries import SETS, labelled
from scoring import binomial

import nbvcp as nv

LEAST_CELLS = 30  # of a type
LEAST_MOLECULES = 20  # held out, in the type, for a marker; and on each side, five times that for a flat gene


def log2_changes(shares, inside):
    sides = (np.asarray(shares[cells].mean(0)).ravel() for cells in (inside, ~inside))
    return np.log2(np.divide(*(side + 1e-9 for side in sides)))


def score(adata):
    rng = np.random.default_rng(0)
    seen = binomial(adata.X, 0.5, rng)
    held = adata.X - seen
    fit = nv.tl.nbvcp(ad.AnnData(seen), n_factors=30, outputs="fractions", copy=True)
    shares = held.multiply(1 / np.maximum(totals(held), 1)[:, None]).tocsr()
    kept, invented, by_counts = [], [], []
    seen_shares = seen.multiply(1 / np.maximum(totals(seen), 1)[:, None]).tocsr()
    for kind, n_cells in adata.obs["label"].value_counts().items():
        if n_cells >= LEAST_CELLS:
            inside = (adata.obs["label"] == kind).to_numpy()
            molecules = totals(held[inside].T), totals(held[~inside].T)
            truth = log2_changes(shares, inside)
            found = log2_changes(fit.layers["nbvcp_fractions"], inside)
            markers = (truth > 2) & (molecules[0] >= LEAST_MOLECULES) & (molecules[1] > 0)
            kept.append(found[markers] / truth[markers])
            by_counts.append(log2_changes(seen_shares, inside)[markers] / truth[markers])
            invented.append(np.abs(found[(np.abs(truth) < 0.1) & (np.minimum(*molecules) >= 5 * LEAST_MOLECULES)]))
    kept, invented = np.concatenate(kept), np.concatenate(invented)
    return {
        "markers": len(kept),
        "keep 60%": np.mean(kept >= 0.6),
        "the same for the counts": np.mean(np.concatenate(by_counts) >= 0.6),
        "median kept": np.median(kept),
        "flat genes' median change": np.median(invented),
        "flat genes over 0.5": np.mean(invented > 0.5),
    }


def main():
    folder = parser(__doc__).parse_args().data
    rows = {}
    for name in SETS:
        adata = labelled(folder, name)
        rows[name] = score(adata[:: -(-adata.n_obs // 7000)].copy())
    show("Markers in fractions", pd.DataFrame(rows).T)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()

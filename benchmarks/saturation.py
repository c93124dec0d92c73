"""Predicted against true genes per cell: from a pilot with some of the molecules to all of them, and back."""

import warnings

import anndata as ad
import numpy as np
import pandas as pd
from common import cell_data_sets, parser, show
from scoring import binomial

import nbvcp as nv


def genes_per_cell(counts):
    return counts.nnz / counts.shape[0]


def main():
    rows, rng = {}, np.random.default_rng(0)
    for name, adata in cell_data_sets(parser(__doc__).parse_args().data):
        rows[name] = {}
        for factor in (0.01, 0.5, 2, 3, 4):
            fewer = binomial(adata.X, min(factor, 1 / factor), rng)
            pilot, truth = (fewer, adata.X) if factor > 1 else (adata.X, fewer)
            predicted = nv.tl.saturation(ad.AnnData(pilot), [factor])["genes"].item()
            rows[name][factor] = 100 * (predicted / genes_per_cell(truth) - 1)
    show("Error in percent, by factor", pd.DataFrame(rows).T, 1)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()

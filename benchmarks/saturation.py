"""Predicted against true genes per cell: from a pilot with some of the molecules to all of them, and back."""

import anndata as ad
import numpy as np
from common import parser, run
from data import CELL_SETS, present, read, thin
from report import as_table, show, span

import nbvcp as nv

FACTORS = (0.01, 0.5, 2, 3, 4)


def error(counts, factor, rng):
    """Return the error of the mean number of genes in a cell, in percent."""
    if factor > 1:
        pilot = thin(counts, 1 / factor, rng)
        truth = counts
    else:
        pilot = counts
        truth = thin(counts, factor, rng)
    predicted = nv.tl.saturation(ad.AnnData(pilot), [factor])["genes"].item()
    return 100 * (predicted / truth.getnnz(axis=1).mean() - 1)


def main():
    folder = parser(__doc__).parse_args().data
    rng = np.random.default_rng(0)
    rows = {}
    for name in present(folder, CELL_SETS):
        counts = read(folder, name).X
        rows[name] = {f"× {factor}": error(counts, factor, rng) for factor in FACTORS}
    rows[f"all {len(rows)} sets"] = as_table(rows).apply(span, digits=1).to_dict()
    show("Error in percent, by factor", rows, 1)


if __name__ == "__main__":
    run(main)

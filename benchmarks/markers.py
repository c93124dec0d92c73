"""False discoveries and power of marker tests, with two-fold effects planted in a random split of real cells."""

from typing import NamedTuple

import numpy as np
import ours
import pandas as pd
import peers
import scoring
from common import parser, run
from data import BASIC, as_anndata, cells_showing, load, plant_markers, present, random_cells, thin
from report import show, span


class Design(NamedTuple):
    size: int | None  # of the group, if it is not half the cells
    kept: float  # of its molecules
    n_seeds: int


DESIGNS = {
    "equal depth": Design(size=None, kept=1, n_seeds=4),
    "one group thinned to 25%": Design(size=None, kept=0.25, n_seeds=4),
    # A small group makes few discoveries, so its rate needs more seeds.
    "a group of 20 cells": Design(size=20, kept=1, n_seeds=20),
}
LEAST_DETECTED = 0.02  # of the cells, for a gene to be scored


def one_run(counts, genes, design, rng):
    """Yield each method's scores. All are adjusted over the same genes."""
    n_cells = counts.shape[0]
    in_group = random_cells(n_cells, design.size or n_cells // 2, rng)
    counts = thin(counts, np.where(in_group, design.kept, 1), rng)
    counts, truth = plant_markers(counts, in_group, rng)
    adata = as_anndata(counts, side=np.where(in_group, "group", "rest"))
    pvalues = {"nbvcp": ours.marker_table(adata, "side", "group")["pvals"].to_numpy()[genes]}
    pvalues |= peers.marker_pvalues(counts, in_group, genes)
    for method, of_method in pvalues.items():
        yield {"method": method, **scoring.discoveries(of_method, scoring.called(of_method), truth[genes])}


def show_ranges(title, by_set):
    show(f"{title}: the range over the sets", by_set.groupby("design", sort=False).agg(span))


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--designs", nargs="+", default=list(DESIGNS), choices=DESIGNS)
    arguments.add_argument("--seed", type=int, default=10, help="the first")
    options = arguments.parse_args()
    rows = []
    for name in present(options.data, BASIC):
        counts = load(options.data, name).X
        genes = np.flatnonzero(cells_showing(counts) >= LEAST_DETECTED * counts.shape[0])
        for design in options.designs:
            for seed in options.seed + np.arange(DESIGNS[design].n_seeds):
                for scores in one_run(counts, genes, DESIGNS[design], np.random.default_rng(seed)):
                    rows.append({"design": design, "set": name, **scores})

    means = pd.DataFrame(rows).pivot_table(index=["design", "set"], columns="method", sort=False)
    show("False discovery rate at a nominal 0.05, as the mean over seeds", means["False discovery rate"], 3)
    show_ranges("False discovery rate", means["False discovery rate"])
    for measure in ("True hits", "Found at an actual 0.05"):
        show(f"{measure}, as the mean over seeds", means[measure], 1)
        of_peers = means[measure].drop(columns="nbvcp")
        of_peers["The best peer"] = of_peers.max(axis=1)
        show_ranges(f"{measure}, ours over theirs", of_peers.rdiv(means[measure, "nbvcp"], axis=0))


if __name__ == "__main__":
    run(main)

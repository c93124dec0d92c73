"""The genes' dispersions on real data, against exact estimates and after thinning."""

import anndata as ad
import numpy as np
import pandas as pd
from common import parser, run
from data import CELL_SETS, cells_showing, dense, gene_totals, present, read, thin
from report import as_table, show, show_results, span
from scipy import optimize, special

import nbvcp as nv

# Below these, the counts hardly tell a gene's dispersion.
LEAST_MEAN = 0.3
LEAST_DISPERSION = 0.1
N_GENES = 100  # that get an exact fit


def maximum_likelihood(counts, size):
    """Return a gene's dispersion, from its exact likelihood."""

    def loss(position):
        log_mean, log_dispersion = position
        r = np.exp(-log_dispersion)
        mean = size * np.exp(log_mean)
        terms = special.gammaln(counts + r) - special.gammaln(r) + counts * np.log(mean / (mean + r))
        return -(terms - r * np.log1p(mean / r)).sum()

    _, log_dispersion = optimize.minimize(loss, [np.log(counts.mean()), 0], bounds=[(-20, 20), (-8, 8)]).x
    return np.exp(log_dispersion)


def agreement(fit, rng):
    """Return the percentage of random genes whose dispersion is within 20% of the exact one."""
    above_floor = (fit.obs["nbvcp_total"] >= fit.uns["nbvcp"]["depth_floor"]).to_numpy()
    size = fit.obs["nbvcp_relative_capture"].to_numpy()[above_floor]
    genes = rng.permutation(np.flatnonzero(fit.var["nbvcp_mean"] > LEAST_MEAN))[:N_GENES]
    exact = np.array([maximum_likelihood(counts, size) for counts in dense(fit.X[:, genes])[above_floor].T])
    errors = fit.var["nbvcp_dispersion"].to_numpy()[genes] / exact - 1
    return 100 * np.mean(np.abs(errors[exact > LEAST_DISPERSION]) < 0.2)


def move_by_thinning(fit, rng):
    """Return the change of the median dispersion, in percent, when half the molecules are lost."""
    thinned = nv.tl.nbvcp(ad.AnnData(thin(fit.X, 0.5, rng)), outputs=(), copy=True)
    before = fit.var["nbvcp_dispersion"].to_numpy()
    after = thinned.var["nbvcp_dispersion"].to_numpy()
    genes = (fit.var["nbvcp_mean"].to_numpy() > LEAST_MEAN) & (before > LEAST_DISPERSION)
    return 100 * (np.median(after[genes]) / np.median(before[genes]) - 1)


def show_ranking(fit):
    """Give the noisiest genes by the manual's advice, and the largest bursts of genes that one cell shows."""
    noise = fit.var["nbvcp_mean"] * fit.var["nbvcp_dispersion"]
    show_results("PBMC 3k", {"the largest mean × dispersion": ", ".join(noise.nlargest(10).index)})
    genes = pd.DataFrame({"Molecules": gene_totals(fit.X), "Dispersion": fit.var["nbvcp_dispersion"]})
    lone = genes[cells_showing(fit.X) == 1]
    show("The largest genes that only one cell shows", lone.nlargest(2, "Molecules"), {"Molecules": 0})


def show_dot_sizes(fit):
    """Give the share of CD8 T cells, taken as those that show CD8B, in which each layer shows CD3E."""
    nv.pp.add_layers(fit, ["log1p", "resampled_log1p"])
    cells = fit[dense(fit[:, "CD8B"].X).ravel() > 0, "CD3E"]
    matrices = {"counts": cells.X} | {name: cells.layers[f"nbvcp_{name}"] for name in ("log1p", "resampled_log1p")}
    rows = {name: {"Seen, %": 100 * np.mean(dense(matrix) > 0)} for name, matrix in matrices.items()}
    show("CD3E in COVID's cells that show CD8B", rows, 0)


def main():
    folder = parser(__doc__).parse_args().data
    rows = {}
    for name in present(folder, CELL_SETS):
        rng = np.random.default_rng(0)
        fit = nv.tl.nbvcp(read(folder, name), outputs=(), copy=True)
        rows[name] = {"Within 20%, %": agreement(fit, rng), "Move of the median, %": move_by_thinning(fit, rng)}
        if name == "PBMC 3k":
            show_ranking(fit)
        if name == "COVID":
            show_dot_sizes(fit)
    rows[f"all {len(rows)} sets"] = as_table(rows).apply(span, digits=0).to_dict()
    show("The default's dispersions, against exact ones and after thinning to a half", rows, 0)


if __name__ == "__main__":
    run(main)

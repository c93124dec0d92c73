"""The fits on real data against independent estimates, the coverage of intervals, and the models against each other."""

from itertools import product

import numpy as np
import ours
import pandas as pd
from common import parser, run
from data import BASIC, gene_totals, present, read, totals
from report import show, show_results, span
from scipy import optimize, special, stats
from sklearn.metrics import adjusted_rand_score

import nbvcp as nv

# Estimates are compared for genes and cells with at least so many molecules.
LEAST_OF_A_GENE = 200
LEAST_OF_A_CELL = 500
N_SIMULATED_CELLS = 2000
SEEDS_BY_GENES = {5000: 3, 100: 30}  # few genes need more seeds for as exact a share


def dirichlet_multinomial(counts):
    """Maximise the likelihood of r directly, by L-BFGS over the distinct pairs of gene and count."""
    pairs = pd.DataFrame({"gene": counts.indices, "count": counts.data}).value_counts().reset_index(name="cells")
    gene = pairs["gene"].to_numpy()
    count = pairs["count"].to_numpy()
    n_cells = pairs["cells"].to_numpy()
    total = totals(counts)
    molecules = gene_totals(counts)
    # In these units of log r, all genes are known about equally well, which L-BFGS needs.
    unit = 1 / np.sqrt(np.maximum(molecules, 1))

    def loss_and_gradient(position):
        r = np.exp(position * unit)
        log_likelihood = n_cells @ (special.gammaln(count + r[gene]) - special.gammaln(r[gene]))
        log_likelihood += (special.gammaln(r.sum()) - special.gammaln(r.sum() + total)).sum()
        slope = np.bincount(gene, n_cells * (special.digamma(count + r[gene]) - special.digamma(r[gene])), len(r))
        slope += (special.digamma(r.sum()) - special.digamma(r.sum() + total)).sum()
        return -log_likelihood, -slope * r * unit

    start = np.log(molecules / len(total) + 1e-12) / unit
    best = optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-14})
    return np.exp(best.x * unit)


def real_fit(adata):
    fit = nv.tl.nbvcp(adata, outputs=(), copy=True)
    errors = fit.var["nbvcp_r"] / dirichlet_multinomial(adata.X) - 1
    deep = fit.obs[fit.obs["nbvcp_total"] >= LEAST_OF_A_CELL]
    ratio = deep["nbvcp_capture"] / deep["nbvcp_total"]
    nv.pp.thin(fit, 0.25)
    thinned = nv.tl.nbvcp(fit, layer="thinned", outputs=(), copy=True)
    return {
        "Converged": bool(fit.uns["nbvcp"]["converged"]),
        "Steps": len(fit.uns["nbvcp"]["elbo"]),
        "`r` is off by at most, %": 100 * errors[gene_totals(adata.X) >= LEAST_OF_A_GENE].abs().max(),
        "Capture over total varies by, %": 100 * (ratio.max() / ratio.min() - 1),
        "`R` after thinning to a quarter": thinned.uns["nbvcp"]["r_total"] / fit.uns["nbvcp"]["r_total"],
    }


def covers(truth, mean, sd):
    """Say whether the truth is in the central 95% of a gamma distribution."""
    quantile = stats.gamma.cdf(truth, (mean / sd) ** 2, scale=sd**2 / mean)
    return (quantile > 0.025) & (quantile < 0.975)


def coverage(n_genes, mean_theta, seed):
    mean_capture = 0.1  # the simulation's default; θ is capture × p / (1 − p)
    adata = nv.datasets.simulate(N_SIMULATED_CELLS, n_genes, p=mean_theta / (mean_theta + mean_capture), rng=seed)
    nv.tl.nbvcp(adata, outputs=())
    genes = adata.var.sort_values("true_r", ascending=False)
    of_r = covers(genes["true_r"], genes["nbvcp_r"], genes["nbvcp_r_sd"])
    cells = adata.obs[adata.obs["nbvcp_total"] > 0]
    relative = cells["true_capture"] * cells["nbvcp_capture"].mean() / cells["true_capture"].mean()
    return {
        "All `r`": of_r.mean(),
        "Top `r` (100, or a tenth)": of_r[: min(100, n_genes // 10)].mean(),
        "Relative capture": covers(relative, cells["nbvcp_capture"], cells["nbvcp_capture_sd"]).mean(),
    }


def show_coverage():
    rows = {}
    for (n_genes, n_seeds), mean_theta in product(SEEDS_BY_GENES.items(), (0.2, 2)):
        runs = pd.DataFrame([coverage(n_genes, mean_theta, seed) for seed in range(n_seeds)])
        rows[f"{n_genes:,} genes, mean θ of {mean_theta}"] = runs.mean().to_dict()
    show(f"Coverage of 95% intervals, for {N_SIMULATED_CELLS:,} simulated cells", rows)


def show_models(sets):
    models = {name: arguments for name, arguments in ours.MODELS.items() if "groupby" not in arguments}
    models["Own `p` and gates"] = models["Own `p`"] | models["Gates"]
    rows = {}
    for name, adata in sets.items():
        table = nv.tl.compare(adata, models).loc[list(models)]
        rows[name] = table["difference"].abs().to_dict()
        rows[name]["Standard errors"] = span(table["difference_se"][table["difference"] != 0], 1)
        rows[name]["All converged"] = bool(table["converged"].all())
    show("Held-out log-likelihood, in nats a cell below the best", rows, 1)


def show_mixture(adata):
    scores = []
    for seed in range(5):
        fit = nv.tl.nbvcp(adata, n_components=10, outputs=(), rng=seed, copy=True)
        scores.append(adjusted_rand_score(fit.obs["label"], fit.obs["nbvcp_component"]))
    show_results("The ARI of 10 components on Sorted, by seed", {"median": np.median(scores), "range": span(scores)})


def main():
    folder = parser(__doc__).parse_args().data
    sets = {name: read(folder, name) for name in present(folder, [*BASIC, "Spike-ins"])}
    show("Default fits", {name: real_fit(adata) for name, adata in sets.items() if name in BASIC})
    show_coverage()
    show_models(sets)
    if "Sorted" in sets:
        show_mixture(sets["Sorted"])


if __name__ == "__main__":
    run(main)

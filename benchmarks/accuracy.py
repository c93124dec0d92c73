"""The fits on real data against independent estimates, and the coverage of intervals on simulated data."""

import anndata as ad
import numpy as np
import pandas as pd
from common import LABELLED, cell_data_sets, parser, show
from scipy import optimize, special, stats
from sklearn.metrics import adjusted_rand_score
from speed import VARIANTS

import nbvcp as nv


def dirichlet_multinomial(counts):
    """Maximise the likelihood of r directly, by L-BFGS over the distinct (gene, count) pairs."""
    totals, molecules = (np.asarray(counts.sum(axis)).ravel() for axis in (1, 0))
    pairs, cells = np.unique(counts.indices.astype(np.int64) << 32 | counts.data.astype(np.int64), return_counts=True)
    gene, value, scale = pairs >> 32, pairs & 0xFFFFFFFF, np.maximum(molecules, 1) ** -0.5

    def loss(x):
        r = np.exp(x * scale)
        fit = cells @ (special.gammaln(value + r[gene]) - special.gammaln(r[gene]))
        fit += (special.gammaln(r.sum()) - special.gammaln(r.sum() + totals)).sum()
        slope = np.bincount(gene, cells * (special.digamma(value + r[gene]) - special.digamma(r[gene])), len(r))
        slope += (special.digamma(r.sum()) - special.digamma(r.sum() + totals)).sum()
        return -fit, -slope * r * scale

    start = np.log(molecules / len(totals) + 1e-12) / scale
    return np.exp(optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-14}).x * scale)


def real_fit(adata):
    fit = nv.tl.nbvcp(adata, outputs=(), copy=True)
    molecules, deep = np.asarray(adata.X.sum(0)).ravel(), fit.obs["nbvcp_total"] >= 500
    error = (fit.var["nbvcp_r"] / dirichlet_multinomial(adata.X) - 1)[molecules >= 200]
    ratio = (fit.obs["nbvcp_capture"] / fit.obs["nbvcp_total"])[deep]
    nv.pp.thin(fit, 0.25)
    thinned = nv.tl.nbvcp(fit, layer="thinned", outputs=(), copy=True)
    return {
        "converged": fit.uns["nbvcp"]["converged"],
        "steps": len(fit.uns["nbvcp"]["elbo"]),
        "r off by (%)": 100 * error.abs().max(),
        "capture / total varies by (%)": 100 * (ratio.max() / ratio.min() - 1),
        "R after thinning to 0.25": thinned.uns["nbvcp"]["r_total"] / fit.uns["nbvcp"]["r_total"],
    }


def coverage(n_cells, n_genes, mean_theta, seeds):
    rows = []
    for seed in range(seeds):
        adata = nv.datasets.simulate(n_cells, n_genes, p=mean_theta / (mean_theta + 0.1), rng=seed)
        nv.tl.nbvcp(adata, outputs=())

        def covers(truth, mean, sd):
            return abs(stats.gamma.cdf(truth, (mean / sd) ** 2, scale=sd**2 / mean) - 0.5) < 0.475

        var, obs = adata.var, adata.obs[adata.obs["nbvcp_total"] > 0]
        of_r = covers(var["true_r"], var["nbvcp_r"], var["nbvcp_r_sd"])
        relative = obs["true_capture"] * obs["nbvcp_capture"].mean() / obs["true_capture"].mean()
        rows.append(
            {
                "median UMIs": obs["nbvcp_total"].median(),
                "r": of_r.mean(),
                "r, top 100 or tenth": of_r[np.argsort(-var["true_r"].to_numpy())[: min(100, n_genes // 10)]].mean(),
                "relative capture": covers(relative, obs["nbvcp_capture"], obs["nbvcp_capture_sd"]).mean(),
            }
        )
    return pd.DataFrame(rows).mean()


def main():
    folder = parser(__doc__).parse_args().data
    data = dict(cell_data_sets(folder, LABELLED))
    show("Default fits", pd.DataFrame({name: real_fit(adata) for name, adata in data.items()}).astype(float))
    data["ercc_klein_indrop"] = ercc = ad.read_h5ad(folder / "ercc_klein_indrop.h5ad")
    spiked = nv.tl.nbvcp(ercc, spike_ins="spike_molecules", copy=True)
    print(
        "\nERCC, median capture:", spiked.obs["nbvcp_capture"].median(), "converged:", spiked.uns["nbvcp"]["converged"]
    )

    cases = [(2000, genes, theta, seeds) for genes, seeds in ((5000, 3), (100, 30)) for theta in (0.2, 2)]
    show(
        "Coverage of 95% intervals (cells, genes, mean θ)",
        pd.DataFrame({case[:3]: coverage(*case) for case in cases}).T,
    )

    models = {name: arguments for name, arguments in VARIANTS.items() if name != "groupby"}
    models["own p and gates"] = {"shared_p": False, "zero_inflated": True}
    tables = {name: nv.tl.compare(adata, models) for name, adata in data.items()}
    show("Held-out log-likelihood", pd.concat(tables)[["difference", "difference_se", "chosen", "converged"]], 1)

    zheng = data["zheng_sorted_pbmc"]
    fits = (nv.tl.nbvcp(zheng, n_components=10, outputs=(), rng=seed, copy=True) for seed in range(5))
    print(
        "\nMixture ARI on the sorted cells:",
        [round(adjusted_rand_score(x.obs["label"], x.obs["nbvcp_component"]), 3) for x in fits],
    )


if __name__ == "__main__":
    main()

"""Simulated studies of two conditions, for the tests of `sample`, `within` and `covariates`."""

import anndata as ad
import numpy as np

import nbvcp as nv

DESIGNS = {
    "paired": [(donor, side) for donor in range(5) for side in (0, 1)],
    "partly paired": [(donor, side) for donor in range(3) for side in (0, 1)] + [(3, 0), (4, 0), (5, 1), (6, 1)],
    "unpaired": [(donor, donor % 2) for donor in range(10)],
}


def study(design, seed=0, keep=1, n_genes=600):
    """Treatment doubles genes 0 to 29 and halves 30 to 59. Donors differ more than a donor's two samples do."""
    rng = np.random.default_rng(seed)
    donor, side = np.transpose(DESIGNS[design])
    levels = np.r_[rng.lognormal(0.5, 0.5, 60), rng.lognormal(-1, 1.5, n_genes - 60)]
    spread = rng.lognormal(0, 0.4, n_genes)
    means = (
        levels * rng.lognormal(0, 0.25 * spread, (10, n_genes))[donor] * rng.lognormal(0, 0.08 * spread, (10, n_genes))
    )
    means[side == 1] *= keep * np.r_[np.repeat([2, 0.5], 30), np.ones(n_genes - 60)]
    of_cell = np.repeat(np.arange(10), rng.integers(10, 60, 10))
    counts = rng.poisson(rng.gamma(2, means[of_cell] * rng.lognormal(0, 0.3, (len(of_cell), 1)) / 2))
    return ad.AnnData(counts, obs={"donor": donor[of_cell], "condition": np.array(["ctrl", "stim"])[side[of_cell]]})


def by_donor(adata, **options):
    nv.tl.markers(adata, "condition", groups="stim", sample="donor", **options)
    return nv.get.markers(adata).set_index("names").loc[adata.var_names]


def comparisons(adata):
    return adata.uns["nbvcp_markers"]["comparisons"]


def with_lone_gene(adata, sums):
    """Add a last gene with these sums, one for each donor, spread evenly over the donor's cells."""
    gene = np.zeros(adata.n_obs, dtype=int)
    for donor, total in enumerate(sums):
        cells = (adata.obs["donor"] == donor).to_numpy()
        gene[cells] = np.diff(np.linspace(0, total, cells.sum() + 1).round())
    return ad.AnnData(np.c_[adata.X, gene], obs=adata.obs.copy())

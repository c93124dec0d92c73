"""The genes' own means and dispersions, and the denoised values that rest on them."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import NOISE_ALONE, VARIANTS, dense
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, sparse, stats

import nbvcp as nv
from nbvcp._counts import open_counts, scan
from nbvcp._models._dispersion import own_parameters


def maximum_likelihood(counts, size):
    def loss(x):
        return -stats.nbinom.logpmf(counts, np.exp(-x[1]), 1 / (1 + size * np.exp(x[0] + x[1]))).sum()

    return np.exp(optimize.minimize(loss, [np.log(counts.mean()), 0], bounds=[(-9, 9)] * 2).x[1])


@pytest.fixture(scope="module")
def pbmc():
    return nv.tl.nbvcp(nv.datasets.pbmc(), outputs="denoised", copy=True)


def test_dispersions_are_those_of_a_plain_fit(pbmc):
    genes = pbmc[:, pbmc.var["nbvcp_mean"] > 0.3][:, ::6]
    size = pbmc.obs["nbvcp_relative_capture"].to_numpy()
    expected = np.array([maximum_likelihood(counts, size) for counts in dense(genes.X).T])
    np.testing.assert_allclose(genes.var["nbvcp_dispersion"][expected > 0.1], expected[expected > 0.1], rtol=0.1)


def test_under_the_shared_model_they_are_one_over_r_with_calibrated_intervals():
    adata = nv.tl.nbvcp(nv.datasets.simulate(1500, 1000), outputs=(), copy=True)
    error = np.log(adata.var["nbvcp_dispersion"] * adata.var["true_r"])
    assert error[adata.var["nbvcp_mean"] > 0.3].abs().median() < 0.1
    assert error[adata.var["nbvcp_mean"] < 0.03].abs().median() < 0.3  # a few molecules each, steadied by the trend
    assert 0.92 < (error.abs() < 1.96 * adata.var["nbvcp_dispersion_sd"] / adata.var["nbvcp_dispersion"]).mean() < 0.99


def own_dispersions(counts):
    """Estimate them for cells of equal capture."""
    statistics = scan(open_counts(counts), np.ones(counts.shape[1], dtype=bool), histogram=True)
    every = np.ones(len(counts), dtype=bool)
    return own_parameters(statistics, statistics.totals, np.ones(len(counts)), every).dispersion[:, 0]


def with_dispersion_of_a_half(seed):
    return np.random.default_rng(seed).negative_binomial(2, 2 / (2 + np.geomspace(0.01, 20, 100)), (500, 100))


@given(gene=st.integers(0, 99), burst=st.integers(30, 100_000), seed=st.integers(0, 100))
def test_one_cell_makes_no_large_dispersion(gene, burst, seed):
    counts = with_dispersion_of_a_half(seed)
    before = own_dispersions(counts)[gene]
    counts[0, gene] += burst
    # The cell may about double the pairs of molecules, whose number is proportional to 1 + φ.
    assert 1 + own_dispersions(counts)[gene] < 2 * (1 + before)


def test_a_gene_that_one_cell_or_none_shows_is_taken_to_be_typical():
    counts = with_dispersion_of_a_half(0)
    counts[:, :3] = 0
    counts[0, :2] = 1, 46
    found = own_dispersions(counts)
    np.testing.assert_allclose(found[:3], np.median(found[3:]), rtol=0.01)


def test_the_marker_of_a_few_cells_keeps_its_dispersion():
    counts = with_dispersion_of_a_half(0)
    counts[:, 0] = 0
    counts[:5, 0] = 40, 60, 50, 70, 45
    assert own_dispersions(counts)[0] == pytest.approx(maximum_likelihood(counts[:, 0], np.ones(500)), rel=0.25)


def test_the_manuals_ranking_finds_markers(pbmc):
    noisy = (pbmc.var["nbvcp_mean"] * pbmc.var["nbvcp_dispersion"]).nlargest(10)
    assert {"LYZ", "GNLY"} <= set(noisy.index)


def test_groups_get_their_own():
    adata = nv.datasets.simulate(1500, 200, n_groups=2)
    nv.tl.nbvcp(adata, groupby="true_group", outputs=())
    error = np.log(adata.varm["nbvcp_dispersion"] * adata.varm["true_r"])[adata.varm["nbvcp_mean"] > 0.5]
    assert np.abs(error).mean() < 0.125


@pytest.mark.parametrize("variant", ["default", "own_p", "groups", "mixture", "factors"])
@NOISE_ALONE
def test_pooled_values_count_only_cells_above_the_floor(fits, variant):
    cells = fits(variant)
    barcodes = sparse.csr_matrix(np.random.default_rng(0).poisson(1.5 * cells.var["nbvcp_share"], (2000, cells.n_vars)))
    both = ad.AnnData(sparse.vstack([cells.X, barcodes], format="csr"))
    both.obs["true_group"] = pd.Categorical([*cells.obs["true_group"], *[None] * 2000])
    nv.tl.nbvcp(both, outputs=(), **VARIANTS[variant])
    above_floor = (both.obs["nbvcp_total"] >= both.uns["nbvcp"]["depth_floor"]).to_numpy()
    assert 195 <= above_floor.sum() <= 200
    np.testing.assert_allclose(both.var["nbvcp_mean"], dense(both.X)[above_floor].mean(0))
    for name in ("nbvcp_dispersion", "nbvcp_r"):
        assert np.median(both.var[name].to_numpy() / cells.var[name]) == pytest.approx(1, abs=0.08)


def test_empty_components_are_dropped():
    adata = ad.AnnData(np.repeat([[300, 1, 5], [2, 400, 6]], 20, axis=0))
    nv.tl.nbvcp(adata, n_components=4, outputs=())
    assert list(adata.uns["nbvcp"]["groups"]) == list(adata.obs["nbvcp_component"].cat.categories) == ["0", "1"]
    assert adata.obsm["nbvcp_membership"].shape[1] == adata.varm["nbvcp_r"].shape[1] == 2


def test_denoising_invents_no_marker(pbmc):
    for gene, inside, outside in (("GNLY", "CD56+ NK", "CD19+ B"), ("LYZ", "Dendritic", "CD19+ B")):
        values = pd.Series(pbmc[:, gene].layers["nbvcp_denoised"].ravel(), pbmc.obs["label"])
        assert values[outside].median() < 0.02 * values[inside].median()


def test_intervals_cover_the_counts_from_before_thinning():
    adata = nv.datasets.pbmc()
    totals = np.asarray(adata.X.sum(1)).ravel()
    nv.pp.thin(adata, totals.min() / totals, key_added="truth")  # the model reads all differences in depth as capture
    nv.pp.thin(adata, 0.25, layer="truth")
    nv.tl.nbvcp(adata, layer="thinned", mean_capture=0.25, outputs=())
    summary = nv.get.expression(adata, "denoised", interval=0.95)
    truth = dense(adata.layers["truth"])
    covered = (summary["lower"] <= truth) & (truth <= summary["upper"])
    assert covered.loc[:, truth.mean(0) > 1].mean(axis=None) > 0.95

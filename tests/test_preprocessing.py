"""Normalising, thinning and splitting, and the closed forms."""

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from helpers import dense, theta
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

import nbvcp as nv
from nbvcp._normalise._resampling import resample


def test_normalize_writes_the_layer_into_x_and_scanpy_goes_on():
    adata = nv.datasets.pbmc()
    counts = adata.X.copy()
    expected = nv.tl.nbvcp(adata, copy=True)
    nv.pp.normalize(adata)
    assert (expected.layers["nbvcp_log1p"] != adata.X).nnz == 0
    assert (adata.layers["counts"] != counts).nnz == 0
    sc.pp.highly_variable_genes(adata)
    sc.pp.pca(adata)
    sc.tl.rank_genes_groups(adata, "label")
    assert "CD79A" in adata.uns["rank_genes_groups"]["names"]["CD19+ B"][:5]


def test_normalize_never_loses_counts(small):
    counts = small.X.copy()
    small.layers["counts"] = dense(counts).astype(float)
    nv.pp.normalize(small)
    nv.pp.normalize(small, reference_depth=10)
    assert (small.obs["nbvcp_reference_depth"] == 10).all()
    small.X = counts[:, ::-1]
    with pytest.raises(ValueError, match="differs from `X`"):
        nv.pp.normalize(small)
    np.testing.assert_array_equal(small.layers["counts"], dense(counts))


def test_normalize_keeps_a_fit_usable(fits):
    adata = fits("default")[50:, 20:].copy()
    nv.pp.normalize(adata, reference_depth=7)
    np.testing.assert_allclose(dense(adata.X), dense(adata.layers["nbvcp_log1p"]), rtol=1e-6)
    np.testing.assert_allclose(nv.get.expression(adata, "denoised"), adata.layers["nbvcp_denoised"], rtol=1e-6)


def test_pbmc_counts_are_exact():
    source = sc.datasets.pbmc68k_reduced()
    adata = nv.datasets.pbmc()
    logged = np.log1p(dense(adata.X) * 1e4 / source.obs["n_counts"].to_numpy()[:, None])
    np.testing.assert_allclose(logged, dense(source.raw.X), atol=2e-3)


@pytest.mark.parametrize("count", [1, 2, 9, 40, 1000, 10**8])
@pytest.mark.parametrize("q", [0.003, 0.3, 0.97, 1.2, 6])
def test_resampling_has_the_right_law(count, q):
    rng = np.random.default_rng(0)
    n = 40 if count > 1000 else 200
    seeds = rng.integers(2**32, size=(2, n), dtype=np.uint32)
    drawn = resample(sparse.csr_array(np.full((n, n), count, dtype=np.int32)), np.full(n, q), *seeds)
    law = stats.binom(count, q) if q < 1 else stats.poisson(count * (q - 1), loc=count)
    smoothed = law.cdf(drawn - 1) + rng.random(n * n) * law.pmf(drawn)
    assert stats.kstest(smoothed, "uniform").pvalue > 1e-3


def test_thin_takes_a_number_an_array_or_a_column(small):
    counts = dense(small.X)
    small.obs["keep"] = np.arange(120) % 2
    nv.pp.thin(small, "keep")
    np.testing.assert_array_equal(dense(small.layers["thinned"]), counts * small.obs["keep"].to_numpy()[:, None])
    assert small.layers["thinned"].data.all()
    np.testing.assert_array_equal(dense(small.X), counts)
    for capture in (1.5, -0.1, np.nan, [0.5, 0.5], "true_group"):
        with pytest.raises(ValueError, match="probability from 0 to 1"):
            nv.pp.thin(small, capture)
    with pytest.raises(ValueError, match="would be overwritten"):
        nv.pp.thin(small, 0.5, layer="thinned")


def test_thinning_twice_with_one_seed_multiplies():
    adata = ad.AnnData(np.ones((300, 300), dtype=int))
    nv.pp.thin(adata, 0.5)
    nv.pp.thin(adata, 0.5, layer="thinned", key_added="twice")
    assert adata.layers["twice"].mean() == pytest.approx(0.25, abs=0.01)


@given(st.lists(st.floats(0.05, 1), min_size=2, max_size=4), st.sampled_from(["binomial", "dirichlet-multinomial"]))
def test_folds_sum_to_the_counts(fits, weights, method):
    adata = fits("groups")
    shares = np.array(weights) / sum(weights)
    nv.pp.split(adata, [0.2] * 5)
    nv.pp.split(adata, shares, method=method)
    folds = [dense(layer) for name, layer in adata.layers.items() if str(name).startswith("split")]
    np.testing.assert_array_equal(sum(folds), dense(adata.X))
    np.testing.assert_allclose([fold.sum() / adata.X.sum() for fold in folds], shares, atol=0.02)


def test_only_dirichlet_multinomial_folds_are_uncorrelated_given_capture():
    adata = nv.datasets.simulate(1000, 300, p=0.97)
    nv.tl.nbvcp(adata, outputs=())
    half = adata.obs["true_capture"].to_numpy()[:, None] * adata.var["true_r"].to_numpy() * 0.97 / 0.03 / 2

    def correlation(method):
        nv.pp.split(adata, method=method)
        residuals = [(dense(adata.layers[f"split_{k}"]) - half) / np.sqrt(half * (1 + theta(adata))) for k in (0, 1)]
        return np.corrcoef(*(fold.ravel() for fold in residuals))[0, 1]

    assert abs(correlation("dirichlet-multinomial")) < 0.01
    assert correlation("binomial") > 0.4


@pytest.mark.parametrize("dispersion", [0, 0.3, 4])
def test_closed_forms_match_simulation(dispersion):
    rng = np.random.default_rng(0)
    mu = np.array([2.0, 15.0])
    capture = np.array([[0.1], [0.6]])
    n = 300_000
    rates = mu * (rng.gamma(1 / dispersion, dispersion, (n, 2, 2)) if dispersion else np.ones((n, 2, 2)))
    seen = rng.binomial(rng.poisson(rates), capture)
    np.testing.assert_allclose(nv.thinning.mean(mu, capture), seen.mean(0), rtol=0.02)
    np.testing.assert_allclose(nv.thinning.variance(mu, capture, dispersion), seen.var(0), rtol=0.04)
    np.testing.assert_allclose(nv.thinning.zero_probability(mu, capture, dispersion), (seen == 0).mean(0), atol=0.003)
    np.testing.assert_allclose(
        nv.thinning.generating_function(0.7, mu, capture, dispersion), (0.7**seen).mean(0), atol=0.003
    )
    missed = (rng.binomial([2, 15], capture, (n, 2, 2)) == 0).mean(0)
    np.testing.assert_allclose(nv.thinning.non_detection(mu, capture), missed, atol=0.003)
    with pytest.raises(ValueError, match="between 0 and 1"):
        nv.thinning.mean(1, 2)


def test_normalizing_a_layer_keeps_the_counts_of_x(small):
    counts = dense(small.X)
    nv.pp.thin(small, 0.5)
    nv.pp.normalize(small, layer="thinned")
    np.testing.assert_array_equal(dense(small.layers["counts"]), counts)


def test_normalize_after_a_fit_takes_its_mask_or_ignores_its_remains(small):
    mask = np.arange(60) < 40
    small.raw = small.copy()
    small.layers["umis"] = small.X.copy()
    nv.tl.nbvcp(small, mask_var=mask)
    from_raw = nv.pp.normalize(small.raw.to_adata(), copy=True)
    np.testing.assert_array_equal(from_raw.obs["nbvcp_total"], dense(small.X).sum(1))
    nv.pp.normalize(small, mask_var=mask, layer="umis")
    np.testing.assert_allclose(nv.get.expression(small, "log1p"), dense(small.X))

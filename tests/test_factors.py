"""The factor model, on counts simulated from it."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import N_FACTORS, NOISE_ALONE
from scipy import linalg, sparse
from sklearn.linear_model import LinearRegression
from tissues import cell_types, drawn, neighbours

import nbvcp as nv
from nbvcp._models.factors import _fitting, _selection


@pytest.fixture(scope="module")
def known():
    rng = np.random.default_rng(0)
    z, w = rng.normal(size=(500, 3)), rng.normal(size=(300, 3)) * [0.5, 0.35, 0.25]
    adata = drawn(rng.normal(0, 1, 300) + z @ w.T, rng, dispersion=np.tile([0.05, 0.05, 0.3], 100))
    adata.obsm["true"], adata.varm["true"] = z, w
    nv.tl.nbvcp(adata, n_factors=N_FACTORS, outputs="fractions")
    return adata


def test_a_known_subspace_is_recovered_and_spare_factors_fade(known):
    for name in ("nbvcp_factors", "X_nbvcp"):
        found = known.obsm[name][:, :3]
        assert LinearRegression().fit(found, known.obsm["true"]).score(found, known.obsm["true"]) > 0.9
    loadings = known.varm["nbvcp_loadings"][:, :3]
    centred = [values - values.mean(0) for values in (loadings, known.varm["true"])]
    assert np.degrees(linalg.subspace_angles(*centred)).max() < 15
    strength = known.uns["nbvcp"]["strength"]
    np.testing.assert_allclose(strength, known.obsm["X_nbvcp"].var(0), rtol=1e-4)
    assert (np.diff(strength) <= 0).all()
    assert strength[4:].sum() < 0.1 * strength[2]  # a fourth takes up the division by each cell's total
    assert ((loadings**3).sum(0) > 0).all()
    assert all(
        np.corrcoef(known.obsm["X_nbvcp"][:, k], known.obsm["nbvcp_factors"][:, k])[0, 1] > 0.9 for k in range(3)
    )
    assert (np.diff(known.uns["nbvcp"]["elbo"]) > 0).all()


def test_dispersions_are_what_the_factors_leave(known):
    measured = known.var["nbvcp_mean"] > 2
    ratio = known.var["nbvcp_dispersion"] / np.tile([0.05, 0.05, 0.3], 100)
    assert ratio[measured].between(0.5, 1.5).mean() > 0.9


@pytest.mark.filterwarnings("ignore:.*under half the reference")
def test_uncertainty_is_the_size_of_the_noise(known):
    halves = [ad.AnnData(layer) for layer in nv.pp.split(known, copy=True).layers.values() if layer.dtype == np.int32]
    first, second = (nv.tl.project(half, known, outputs=(), copy=True) for half in halves[-2:])
    distance = np.linalg.norm(first.obsm["X_nbvcp"] - second.obsm["X_nbvcp"], axis=1)
    assert 0.6 < np.sqrt(np.mean(distance**2) / 2 / np.mean(first.obs["nbvcp_uncertainty"] ** 2)) < 1.4
    assert (first.obs["nbvcp_uncertainty"] > known.obs["nbvcp_uncertainty"]).mean() > 0.95


def test_barcodes_change_nothing_and_get_finite_coordinates(known):
    barcodes = np.random.default_rng(0).poisson(0.01, (700, 300))
    both = ad.AnnData(sparse.vstack([known.X, sparse.csr_matrix(barcodes)], format="csr"))
    nv.tl.nbvcp(both, n_factors=N_FACTORS, outputs="fractions")
    np.testing.assert_allclose(both.obsm["X_nbvcp"][:500], known.obsm["X_nbvcp"], atol=1e-3)
    assert np.isfinite(both.obsm["X_nbvcp"]).all()
    np.testing.assert_allclose(both.layers["nbvcp_fractions"].sum(1), 1, rtol=1e-5)


def test_genes_outside_the_embedding_are_part_of_every_output(known, monkeypatch):
    monkeypatch.setattr(_selection, "_GENES", 200)
    unseen = ad.AnnData(sparse.hstack([known.X, sparse.csr_matrix((500, 5), dtype=int)], format="csr"))
    adata = nv.tl.nbvcp(unseen, n_factors=N_FACTORS, outputs=["fractions", "residuals"], copy=True)
    assert adata.var["nbvcp_in_embedding"].sum() == 200
    np.testing.assert_array_equal(adata.var["nbvcp_has_loadings"], np.arange(305) < 300)
    np.testing.assert_array_equal(adata.varm["nbvcp_loadings"].any(1), np.arange(305) < 300)
    np.testing.assert_allclose(adata.layers["nbvcp_fractions"].sum(1), 1, rtol=1e-5)
    nv.tl.goodness_of_fit(adata)
    squares = (adata.layers["nbvcp_residuals"] ** 2).mean(0)
    np.testing.assert_allclose(adata.var["nbvcp_residual_variance"], squares, rtol=1e-4)
    assert np.median(squares) == pytest.approx(1, abs=0.05)
    table = nv.tl.compare(adata, {"default": {}, "factors": {"n_factors": N_FACTORS}})
    assert table["lower_bound"].to_dict() == {"factors": True, "default": False}
    assert table.index[0] == "factors"


@NOISE_ALONE
def test_the_bound_is_just_below_the_true_models_score_where_there_are_no_factors():
    rng = np.random.default_rng(0)
    adata = drawn(np.tile(rng.normal(0, 1, 300), (600, 1)), rng, dispersion=0.05)
    table = nv.tl.compare(adata, {"own p": {"shared_p": False}, "factors": {"n_factors": N_FACTORS}})
    assert -5 < table.loc["factors", "difference"] < 0


def test_markers_outside_the_embedding_keep_their_change_and_flat_genes_gain_none(monkeypatch):
    monkeypatch.setattr(_selection, "_GENES", 100)
    rng = np.random.default_rng(0)
    kind = np.repeat([0, 1, 2], 300)
    strong = rng.normal(0.5, 0.5, 100) + 2 * (np.arange(100) // 20 == kind[:, None])
    faint = -3.5 + 2 * (np.arange(120) // 20 == kind[:, None])  # three types' markers, and then flat genes
    adata = drawn(np.hstack([strong, faint]), rng, depth=600)
    nv.tl.nbvcp(adata, n_factors=N_FACTORS, outputs="fractions")
    outside = ~adata.var["nbvcp_in_embedding"].to_numpy()[100:]
    shares = adata.layers["nbvcp_fractions"]
    changes = np.log(shares[kind == 0].mean(0) / shares[kind != 0].mean(0))
    changes = changes[100:] - np.median(changes[60:100])
    assert outside[:20].sum() > 10
    assert np.median(changes[:20][outside[:20]]) == pytest.approx(2, abs=0.3)
    in_counts = np.log((adata.X[kind == 0].mean(0) / adata.X[kind != 0].mean(0)).A1)
    in_counts = in_counts[160:] - np.median(in_counts[60:100])
    assert np.std(changes[60:]) < np.std(in_counts)
    assert abs(np.mean(changes[60:])) < 0.1
    assert np.median(adata.var["nbvcp_dispersion"][100:120]) < 0.3  # around the mean of all cells, it would be 0.9


def test_the_order_of_cells_matters_no_more_than_the_seed():
    by_type = cell_types(np.random.default_rng(0), (2500, 500, 500), n_genes=100)
    nv.tl.nbvcp(by_type, n_factors=N_FACTORS, outputs="fractions")
    table = nv.get.composition(by_type)
    pd.testing.assert_frame_equal(nv.get.composition(by_type[::-1]), table, rtol=1e-4)
    fractions = by_type.layers["nbvcp_fractions"]
    inside = (fractions >= table["lower"].to_numpy()) & (fractions <= table["upper"].to_numpy())
    assert inside[:, :60].mean() > 0.85  # of the markers, whose two modes no Beta distribution has
    backwards = nv.tl.nbvcp(by_type[::-1], n_factors=N_FACTORS, outputs="fractions", copy=True)[::-1]
    assert np.median(np.abs(np.log(backwards.layers["nbvcp_fractions"] / fractions))) < 0.02


@pytest.mark.parametrize("dispersion", [1e-4, 1.0])
def test_noise_alone_is_called_noise(known, dispersion):
    rng = np.random.default_rng(0)
    adata = drawn(np.tile(rng.normal(0, 1, 300), (500, 1)), rng, dispersion)
    with pytest.warns(UserWarning, match="No factor rises above noise"):
        nv.tl.nbvcp(adata, n_factors=N_FACTORS, outputs=())
    assert adata.uns["nbvcp"]["n_above_noise"] == 0
    assert "NONE rises above noise" in nv.get.verdict(adata)
    assert "4 of 6 rise" in nv.get.verdict(known)
    assert known.uns["nbvcp"]["n_above_noise"] == 4  # with the division by each cell's total


def test_genes_can_be_kept_out_of_the_embedding_without_changing_depth():
    rng = np.random.default_rng(0)
    clone = rng.integers(2, size=300)
    adata = drawn(rng.normal(0, 1, 200) + 2 * (np.arange(200) // 20 == np.arange(300)[:, None] % 2), rng)
    receptors = sparse.csr_matrix(rng.poisson(8 * (np.arange(6) % 2 == clone[:, None])))
    adata = ad.AnnData(sparse.hstack([adata.X, receptors], format="csr"))
    adata.var["ordinary"] = np.arange(206) < 200
    plain = nv.tl.nbvcp(adata, n_factors=N_FACTORS, copy=True)
    nv.tl.nbvcp(adata, n_factors=N_FACTORS, mask_embedding="ordinary")
    assert (clone[neighbours(plain)] == clone[:, None]).mean() > 0.9
    assert (clone[neighbours(adata)] == clone[:, None]).mean() < 0.55
    np.testing.assert_array_equal(adata.obs["nbvcp_total"], plain.obs["nbvcp_total"])
    assert adata.var["nbvcp_has_loadings"].all()
    with pytest.raises(ValueError, match="`mask_embedding` needs `n_factors`"):
        nv.tl.nbvcp(adata, mask_embedding="ordinary")


def test_a_rare_population_survives_the_sampling(monkeypatch):
    monkeypatch.setattr(_fitting, "_SUBSAMPLE", 500)
    adata = cell_types(np.random.default_rng(0), (10_000, 9980, 20))
    nv.tl.nbvcp(adata, n_factors=N_FACTORS, outputs=())
    assert (neighbours(adata)[-20:] >= 19_980).mean() > 0.95


@NOISE_ALONE
@pytest.mark.parametrize("counts", [[[7, 7, 7]] * 9, [[1, 0, 5], [1, 9, 1], [100_000, 1, 2], [3, 3, 3]]])
def test_too_few_genes_lower_the_number_of_factors(counts):
    adata = nv.tl.nbvcp(ad.AnnData(np.array(counts)), n_factors=30, outputs="denoised", copy=True)
    assert adata.obsm["X_nbvcp"].shape[1] <= 2
    assert np.isfinite(adata.obsm["X_nbvcp"]).all()
    assert np.isfinite(adata.layers["nbvcp_denoised"]).all()


def test_the_plot_shows_strengths_and_top_genes(known, fits):
    axes = nv.pl.factors(known, show=False).axes
    strength = known.uns["nbvcp"]["strength"]
    np.testing.assert_allclose(axes[0].containers[0].datavalues, strength / strength.sum())
    named = [label.get_text() for label in axes[2].get_yticklabels()]
    np.testing.assert_allclose(axes[2].containers[0].datavalues, known[:, named].varm["nbvcp_loadings"][:, 0])
    with pytest.raises(ValueError, match="has no factors"):
        nv.pl.factors(fits("default"))

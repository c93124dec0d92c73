"""The factor model, on counts simulated from it. One number of factors throughout saves compiling."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import N_FACTORS, dense
from scipy import linalg, sparse, stats
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

import nbvcp as nv
from nbvcp._math._distribution import log_coefficient
from nbvcp._models.factors import _model, _program
from nbvcp._models.factors._state import Cells, Gaussian, Genes


def drawn(log_rates, rng, dispersion=0.05, depth=1500):
    shares = np.exp(log_rates) / np.exp(log_rates).sum(1, keepdims=True)
    mean = shares * depth * rng.lognormal(0, 0.3, (len(shares), 1))
    return ad.AnnData(sparse.csr_matrix(rng.poisson(rng.gamma(1 / dispersion, dispersion * mean))))


def cell_types(rng, sizes=(200, 150, 150), n_genes=300):
    """Each type has 20 markers of its own."""
    kind = np.repeat(np.arange(len(sizes)), sizes)
    adata = drawn(rng.normal(0, 1, n_genes) + 2 * (np.arange(n_genes) // 20 == kind[:, None]), rng)
    adata.obs["type"] = kind
    return adata


def biased(adata, rng):
    return sparse.csr_matrix(rng.binomial(dense(adata.X), np.minimum(rng.lognormal(-0.7, 0.6, adata.n_vars), 1)))


def neighbours(adata):
    return NearestNeighbors(n_neighbors=15).fit(adata.obsm["X_nbvcp"]).kneighbors(return_distance=False)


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


def test_the_elbo_equals_the_monte_carlo_one():
    rng = np.random.default_rng(0)
    z, w, b = (Gaussian(rng.normal(0, 0.5, n), rng.uniform(0.002, 0.02, n)) for n in ((30, 2), (20, 3), (20, 2)))
    cells = Cells(rng.poisson(2, (30, 20)), rng.normal(0.5, 0.3, 30), rng.integers(2, size=30))
    r, w_sd = rng.uniform(2, 20, 20), rng.uniform(0.5, 2, (20, 3))
    draws = [rng.normal(q.mean, q.var**0.5, (20_000, *q.mean.shape)) for q in (z, w, b)]
    log_mean = draws[0] @ draws[1][..., 1:].mT + draws[1][:, None, :, 0] + draws[2].mT[:, cells.batch]
    sampled = stats.nbinom.logpmf(cells.counts, r, r / (r + np.exp(log_mean + cells.log_size[:, None]))).sum((1, 2))
    for values, q, sd in zip(draws, (z, w, b), (1, w_sd, 0.7), strict=True):
        sampled += (stats.norm.logpdf(values, 0, sd) - stats.norm.logpdf(values, q.mean, q.var**0.5)).sum((1, 2))
    data = _program.Data(cells, z, Genes(w, b, r, w_sd, 0.7))
    ours = _program.jax.jit(_program.elbo, static_argnums=(0, 1))(_program.model, _program.guide, data)
    assert stats.sem(sampled) < 0.15
    assert abs(ours + log_coefficient(cells.counts, r).sum() - sampled.mean()) < 4 * stats.sem(sampled)


def test_barcodes_change_nothing_and_get_finite_coordinates(known):
    barcodes = np.random.default_rng(0).poisson(0.01, (700, 300))
    both = ad.AnnData(sparse.vstack([known.X, sparse.csr_matrix(barcodes)], format="csr"))
    nv.tl.nbvcp(both, n_factors=N_FACTORS, outputs="fractions")
    np.testing.assert_allclose(both.obsm["X_nbvcp"][:500], known.obsm["X_nbvcp"], atol=1e-3)
    assert np.isfinite(both.obsm["X_nbvcp"]).all()
    np.testing.assert_allclose(both.layers["nbvcp_fractions"].sum(1), 1, rtol=1e-5)


def test_genes_without_loadings_are_part_of_every_output(known, monkeypatch):
    monkeypatch.setattr("nbvcp._models.factors._selection._GENES", 200)
    adata = nv.tl.nbvcp(known, n_factors=N_FACTORS, outputs=["fractions", "residuals"], copy=True)
    assert adata.var["nbvcp_has_loadings"].sum() == adata.varm["nbvcp_loadings"].any(1).sum() == 200
    np.testing.assert_allclose(adata.layers["nbvcp_fractions"].sum(1), 1, rtol=1e-5)
    nv.tl.goodness_of_fit(adata)
    squares = (adata.layers["nbvcp_residuals"] ** 2).mean(0)
    np.testing.assert_allclose(adata.var["nbvcp_residual_variance"], squares, rtol=1e-4)
    assert np.median(squares) == pytest.approx(1, abs=0.05)
    table = nv.tl.compare(adata, {"default": {}, "factors": {"n_factors": N_FACTORS}})
    assert table["lower_bound"].to_dict() == {"factors": True, "default": False}
    assert table.index[0] == "factors"


def test_the_bound_is_just_below_the_true_models_score_where_there_are_no_factors():
    rng = np.random.default_rng(0)
    adata = drawn(np.tile(rng.normal(0, 1, 300), (600, 1)), rng, dispersion=0.05)
    table = nv.tl.compare(adata, {"own p": {"shared_p": False}, "factors": {"n_factors": N_FACTORS}})
    assert -5 < table.loc["factors", "difference"] < 0


def test_a_planted_bias_is_left_out_and_a_type_of_one_batch_stays_apart():
    rng = np.random.default_rng(0)
    adata = cell_types(rng)
    kind = adata.obs["type"].to_numpy()
    second = (rng.random(500) < 0.5) & (kind != 2)
    adata.X = sparse.csr_matrix(np.where(second[:, None], dense(biased(adata, rng)), dense(adata.X)))
    adata.obs["batch"] = np.where(np.arange(500) == 0, "lone", np.where(second, "b", "a"))
    nv.tl.nbvcp(adata, n_factors=N_FACTORS, batch_key="batch", outputs=())
    nearest, shared = neighbours(adata), kind != 2
    assert (second[nearest] != second[:, None])[shared].mean() > 0.85 * 0.5
    assert (kind[nearest] == kind[:, None]).mean() > 0.99
    assert adata.varm["nbvcp_batch_bias"].shape == (300, 3)
    again = nv.tl.project(adata[::-1], adata, key_added="again", copy=True)
    np.testing.assert_allclose(again.obsm["X_again"][::-1], adata.obsm["X_nbvcp"], atol=1e-4)


def test_batches_are_matched_as_users_save_them_and_new_ones_make_a_new_fit():
    adata = cell_types(np.random.default_rng(0))
    adata.obs["batch"] = np.arange(500) % 3
    nv.tl.nbvcp(adata, n_factors=N_FACTORS, batch_key="batch", outputs=())
    for labels in (adata.obs["batch"].astype(float), [*map(str, adata.obs["batch"][:9]), *adata.obs["batch"][9:]]):
        query = ad.AnnData(adata.X, obs=pd.DataFrame({"batch": labels}, adata.obs_names))
        np.testing.assert_allclose(
            nv.tl.project(query, adata, copy=True).obsm["X_nbvcp"], adata.obsm["X_nbvcp"], atol=1e-4
        )
    queries = [nv.tl.project(ad.AnnData(adata.X[half::2]), adata, copy=True) for half in (0, 1)]
    with pytest.raises(ValueError, match="Not all cells belong"):
        nv.get.expression(ad.concat(queries, merge="first", uns_merge="first", index_unique="-"), "residuals")


def test_labels_transfer_to_a_new_batch_that_lacks_genes():
    rng = np.random.default_rng(0)
    adata = cell_types(rng, (300, 250, 200))[rng.permutation(750)].copy()
    reference, query = adata[:500].copy(), adata[500:, ::2].copy()
    query.X, query.obs["batch"] = biased(query, rng), "new"
    nv.tl.nbvcp(reference, n_factors=N_FACTORS, outputs=())
    with pytest.warns(UserWarning, match="genes that both objects have|under half the reference"):
        nv.tl.project(query, reference, batch_key="batch")
    vote = KNeighborsClassifier(15).fit(reference.obsm["X_nbvcp"], reference.obs["type"])
    assert vote.score(query.obsm["X_nbvcp"], query.obs["type"]) > 0.98
    centres = [pd.DataFrame(x.obsm["X_nbvcp"]).groupby(x.obs["type"].to_numpy()).mean() for x in (reference, query)]
    assert np.linalg.norm(centres[0] - centres[1], axis=1).max() < 0.25 * np.linalg.norm(centres[0], axis=1).min()


def test_a_rare_population_survives_the_sampling(monkeypatch):
    monkeypatch.setattr(_model, "_SAMPLE", 500)
    adata = cell_types(np.random.default_rng(0), (10_000, 9980, 20))
    nv.tl.nbvcp(adata, n_factors=N_FACTORS, outputs=())
    assert (neighbours(adata)[-20:] >= 19_980).mean() > 0.95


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

"""Capture and content from spike-ins, against planted values and numerical integration."""

import anndata as ad
import numpy as np
import pytest
from helpers import NOISE_ALONE, VARIANTS, assert_same_results
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import nbvcp as nv
from nbvcp._models._spike_ins import SpikeIns, _learn_trend

N_GENES = 150


def planted(*, added=5000, size_sd=0.5, capture_sd=0.4, mean_capture=0.1, n_cells=200, seed=0):
    """Return cells that differ in size and, apart from that, in capture. The last ten features are spike-ins."""
    rng = np.random.default_rng(seed)
    capture = mean_capture * rng.lognormal(0, capture_sd, n_cells)
    size = rng.lognormal(0, size_sd, n_cells)
    molecules = rng.poisson(np.outer(size, np.geomspace(5, 1000, N_GENES)) * rng.gamma(5, 0.2, (n_cells, N_GENES)))
    amounts = np.full(10, added / 10)
    adata = ad.AnnData(np.hstack([rng.binomial(molecules, capture[:, None]), rng.poisson(np.outer(capture, amounts))]))
    adata.var["input"] = np.r_[np.full(N_GENES, np.nan), amounts]
    adata.obs["capture"] = capture
    adata.obs["true_group"] = np.resize(["a", "b"], n_cells)
    adata.obsm["molecules"] = molecules
    return adata


def coverage(adata):
    return ((adata.obs["nbvcp_capture"] - adata.obs["capture"]).abs() < 1.96 * adata.obs["nbvcp_capture_sd"]).mean()


def log_error(adata):
    return np.log(adata.obs["nbvcp_capture"] / adata.obs["capture"])


@pytest.fixture(scope="module")
def reference():
    return nv.tl.nbvcp(planted(), spike_ins="input", outputs="denoised", copy=True)


@pytest.mark.parametrize("variant", ["default", "constant", "own_p_gates", "factors"])
@NOISE_ALONE
def test_every_model_tells_capture_from_size_in_fits_and_projections(variant):
    adata = nv.tl.nbvcp(
        planted(), spike_ins="input", outputs="denoised", reference_depth=300, copy=True, **VARIANTS[variant]
    )
    query = nv.tl.project(planted(mean_capture=0.04, seed=1), adata, copy=True)
    for cells in (adata, query):
        assert np.corrcoef(cells.obs["nbvcp_capture"], cells.obs["capture"])[0, 1] > 0.97
        assert coverage(cells) >= 0.9
        content = cells.obsm["molecules"].sum(1)
        for estimate in (cells.obs["nbvcp_molecules"], np.nansum(cells.layers["nbvcp_denoised"], axis=1)):
            assert np.median(np.abs(np.log(estimate / content))) < 0.08


@pytest.mark.parametrize("variant", ["default", "factors"])
@NOISE_ALONE
def test_all_else_is_as_if_the_spike_ins_were_masked(variant):
    options = {"outputs": ["log1p", "resampled", "fractions", "residuals"], "copy": True, **VARIANTS[variant]}
    measured = nv.tl.nbvcp(planted(), spike_ins="input", **options)
    masked = nv.tl.nbvcp(planted(), mask_var=measured.var["input"].isna(), **options)
    del measured.obs["nbvcp_molecules"]
    for adata in (measured, masked):
        nv.tl.goodness_of_fit(adata)
    assert_same_results(measured, masked, rtol=1e-5, skip=["capture", "capture_sd"])


def test_the_posterior_is_that_of_numerical_integration(reference):
    trend = reference.uns["nbvcp"]["spike_trend"]
    cell = reference.obs.iloc[0]
    from_middle = np.log1p(cell["nbvcp_total"]) - (trend["lowest"] + trend["highest"]) / 2
    mean = np.exp(trend["level"] + trend["slope"] * from_middle)
    grid = np.linspace(1e-4, 1, 20_000)
    density = stats.gamma.pdf(grid, 1 / trend["dispersion"], scale=mean * trend["dispersion"])
    density *= stats.poisson.pmf(reference.X[0, N_GENES:], grid[:, None] * 500).prod(1)
    assert cell["nbvcp_capture"] == pytest.approx(np.average(grid, weights=density))
    assert cell["nbvcp_capture_sd"] ** 2 == pytest.approx(np.cov(grid, aweights=density, ddof=0))


@pytest.mark.parametrize(("size_sd", "capture_sd"), [(0, 0.4), (0.5, 0.02), (0.5, 0.4)])
def test_few_spike_ins_are_pooled(size_sd, capture_sd):
    adata = planted(added=30, size_sd=size_sd, capture_sd=capture_sd)
    nv.tl.nbvcp(adata, spike_ins="input", outputs=())
    alone = np.log((adata.X[:, N_GENES:].sum(1) + 0.5) / 30 / adata.obs["capture"])
    assert log_error(adata).std() < (0.6 if size_sd and capture_sd > 0.1 else 0.25) * alone.std()
    assert coverage(adata) >= 0.9


@given(st.lists(st.tuples(st.integers(0, 1000), st.integers(1, 10**6)), min_size=1, max_size=8))
def test_any_few_cells_give_a_proper_trend(cells):
    seen, totals = np.array(cells).T
    trend = _learn_trend(SpikeIns(seen, np.full(len(seen), 1e4), np.log1p(totals)))
    assert np.isfinite(trend).all()
    assert trend.dispersion > 0
    assert (trend.mean(np.array([0.0, 50.0])) > 0).all()


def test_intervals_and_draws_allow_for_the_error_of_capture():
    adata = nv.tl.nbvcp(planted(added=200), spike_ins="input", outputs=(), copy=True)
    genes = np.arange(N_GENES - 20, N_GENES)
    truth = adata.obsm["molecules"][:, genes]
    summary = nv.get.expression(adata, "denoised", genes=genes, interval=0.95)
    assert 0.92 < ((summary["lower"] <= truth) & (truth <= summary["upper"])).mean(axis=None) < 0.98
    drawn = nv.get.expression(adata, "denoised", genes=genes, cells=0, n_draws=4000)
    np.testing.assert_allclose(drawn.quantile(0.975), summary["upper"].iloc[0], rtol=0.05)
    capture = nv.get.posterior(adata, genes=0, cells=0, n_draws=500).posterior["capture"]
    expected = adata.obs[["nbvcp_capture", "nbvcp_capture_sd"]].iloc[0]
    np.testing.assert_allclose([capture.mean(), capture.std()], expected, rtol=0.08)


def test_fitted_cells_keep_their_values_when_saved_sliced_or_projected(reference, tmp_path):
    reference.write_h5ad(tmp_path / "fit.h5ad")
    loaded = ad.read_h5ad(tmp_path / "fit.h5ad")
    expected = reference.layers["nbvcp_denoised"][:5, :N_GENES]
    np.testing.assert_allclose(nv.get.expression(loaded[:5, :N_GENES], "denoised"), expected, rtol=1e-6)
    # The amounts may come from either object.
    for query, fitted in ((ad.AnnData(reference.X[:5]), loaded), (planted()[:5].copy(), loaded[:, :N_GENES])):
        nv.tl.project(query, fitted)
        np.testing.assert_allclose(query.obs["nbvcp_molecules"], reference.obs["nbvcp_molecules"][:5])
    nv.tl.nbvcp(loaded, outputs=())
    assert "nbvcp_molecules" not in loaded.obs


def test_a_query_without_spike_ins_gets_no_content(reference):
    with pytest.warns(UserWarning, match="none of the reference's spike-ins"):
        query = nv.tl.project(planted()[:, :N_GENES], reference, copy=True)
    assert "nbvcp_molecules" not in query.obs
    by_depth = query.obs["nbvcp_relative_capture"] * reference.uns["nbvcp"]["mean_capture"]
    np.testing.assert_allclose(query.obs["nbvcp_capture"], by_depth)


def test_a_query_with_wrong_units_is_refused(reference):
    query = planted()
    query.var["input"] /= 1000
    with pytest.raises(ValueError, match="check the units"):
        nv.tl.project(query, reference)


def test_cells_that_were_not_spiked_are_not_taken_for_huge_ones():
    adata = planted()
    adata.X[:50, N_GENES:] = 0
    with pytest.warns(UserWarning, match="50 of 200 cells show no spike-in"):
        nv.tl.nbvcp(adata, spike_ins="input", outputs=())
    assert abs(log_error(adata)[:50].mean()) < 0.15
    assert coverage(adata[:50]) >= 0.9
    assert log_error(adata)[50:].std() < 0.06


def test_the_plot_shows_content_against_capture(reference):
    ax = nv.pl.capture(reference, show=False)
    np.testing.assert_allclose(ax.lines[1].get_xydata(), reference.obs[["nbvcp_capture", "nbvcp_molecules"]])
    assert nv.pl.dilution(reference, show=False).axes[0].get_xlabel().startswith("relative depth")
    x, y = nv.pl.posterior(reference, 0, 0, show=False).axes[-1].lines[0].get_xydata().T
    assert np.average(x, weights=y) == pytest.approx(reference.obs["nbvcp_capture"].iloc[0], rel=1e-3)

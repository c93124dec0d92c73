"""The layers, the scale of capture, and the getters."""

import io

import anndata as ad
import numpy as np
import oracle
import pandas as pd
import pytest
import scanpy as sc
from helpers import assert_same_results, dense, theta
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import sparse, stats

import nbvcp as nv
from nbvcp._analysis._layers import OUTPUTS
from nbvcp._counts import _blocks, open_counts
from nbvcp._normalise._expected_log import expected_log
from nbvcp._normalise._reference import default_reference_depth


def layer_of(counts, q):
    return expected_log(sparse.csr_array(np.array([counts], dtype=np.int32)), np.array([q]))


@given(st.lists(st.integers(1, 100_000), min_size=1, max_size=5), st.floats(1e-6, 1), st.sampled_from([0, 3000]))
def test_log1p_is_the_expected_log_of_the_thinned_count(counts, q, more):
    expected = [stats.binom.pmf(np.arange(u + 1), u, q) @ np.log1p(np.arange(u + 1)) for u in counts]
    np.testing.assert_allclose(layer_of(counts + [1] * more, q)[: len(counts)], expected, rtol=1e-6)


@given(st.floats(0.05, 30), st.floats(0.05, 2))
def test_log1p_is_unbiased_up_to_twice_the_depth(rate, q):
    u = np.arange(1, 300)
    at_the_other_depth = stats.poisson.pmf(u, rate * q) @ np.log1p(u)
    assert stats.poisson.pmf(u, rate) @ layer_of(u, q) == pytest.approx(at_the_other_depth, rel=1e-6)


def test_log1p_rises_with_the_count_and_the_ratio():
    table = np.array([layer_of(np.arange(1, 60), q) for q in np.geomspace(1e-3, 1e6, 300)])
    assert (np.diff(table, axis=1) > 0).all()
    assert (table[10:] > table[:-10]).all()
    assert layer_of([100_000_000], 0.5)[0] == pytest.approx(np.log(5e7), rel=1e-4)


@given(seed=st.integers(0, 1000), block_size=st.integers(1, 200), threshold=st.integers(0, 5))
@example(seed=0, block_size=10, threshold=100)  # nothing is left
def test_a_sparse_layer_stores_no_zeros_whatever_the_blocks(seed, block_size, threshold):
    counts = np.random.default_rng(seed).poisson(1.5, (30, 8))
    counts[10:20] = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_blocks, "BLOCK_SIZE", block_size)
        layer = open_counts(counts).sparse_layer(lambda block: np.maximum(block.data - threshold, 0), dtype=np.int32)
    expected = sparse.csr_matrix(np.maximum(counts - threshold, 0))
    for name in ("data", "indices", "indptr"):
        np.testing.assert_array_equal(getattr(layer, name), getattr(expected, name))


def test_the_reference_ignores_near_empty_barcodes_and_one_huge_cell():
    rng = np.random.default_rng(0)
    totals = rng.lognormal(7, 0.4, 2000).astype(int)
    reference = default_reference_depth(totals)
    assert reference == round(np.percentile(totals, 10))
    assert default_reference_depth(np.r_[totals, rng.integers(0, 21, 20_000)]) == reference
    assert default_reference_depth(np.r_[totals, 10**8]) == pytest.approx(reference, abs=1)
    assert default_reference_depth(np.r_[totals, totals[:100] // 5]) < reference / 1.5


@pytest.mark.parametrize("share", [0.3, 0.7])
def test_a_shallow_population_is_not_taken_for_barcodes(share):
    rng = np.random.default_rng(0)
    totals = (rng.lognormal(0, 0.2, 2000) * np.where(rng.random(2000) < share, 300, 30_000)).astype(int)
    assert default_reference_depth(totals) < 300
    deep = totals[totals > 3000]
    assert default_reference_depth(np.r_[deep, rng.geometric(0.02, 500)]) == default_reference_depth(deep)


def test_references_that_will_mislead_are_remarked_on(scanpy_settings):
    adata = nv.datasets.pbmc()
    log = io.StringIO()
    with pytest.warns(UserWarning, match="100% of the cells have under half.*`reference_depth=451`"):
        nv.pp.normalize(adata, reference_depth=1e4)
    scanpy_settings(logfile=log, verbosity=2)
    nv.pp.normalize(adata, reference_depth=50)
    assert "far below the median" in log.getvalue()


def test_scanpys_rank_test_and_fold_changes_are_right_on_resampled_log1p():
    adata = nv.datasets.pbmc()
    adata.obs["sample"] = pd.Categorical(np.tile(["deep", "shallow"], 350))
    nv.pp.thin(adata, np.tile([1, 0.25], 350))
    nv.tl.nbvcp(adata, layer="thinned", outputs=["resampled", "resampled_log1p"])
    logged = adata.layers["nbvcp_resampled_log1p"]
    np.testing.assert_allclose(dense(logged), np.log1p(dense(adata.layers["nbvcp_resampled"])), rtol=1e-6)
    assert logged.data.all()
    adata.X = logged
    sc.tl.rank_genes_groups(adata, "sample", method="wilcoxon")
    table = sc.get.rank_genes_groups_df(adata, "deep")
    assert (table["pvals_adj"] < 0.05).sum() == 0
    assert abs(table["logfoldchanges"].median()) < 0.1


def test_depth_makes_no_markers_in_log1p_or_resampled():
    adata = nv.datasets.simulate(1000, 600, p=0.95)
    thinned = np.arange(1000) % 2 == 0
    nv.pp.thin(adata, np.where(thinned, 0.25, 1))
    nv.tl.nbvcp(adata, layer="thinned", outputs=["norm", "log1p", "resampled"])
    genes = (dense(adata.X) > 0).mean(0) > 0.1

    def false_markers(values, test):
        values = dense(values)[:, genes].astype(float)
        return (stats.false_discovery_control(test(values[thinned], values[~thinned]).pvalue) < 0.05).sum()

    assert false_markers((adata.layers["nbvcp_norm"] * 10).log1p(), stats.ttest_ind) > 100
    assert false_markers(adata.layers["nbvcp_log1p"], stats.ttest_ind) <= 2
    assert false_markers(adata.layers["nbvcp_resampled"], stats.mannwhitneyu) <= 2


def own_law(adata):
    """Return the r and p that give each gene's molecules its own mean and dispersion."""
    r = 1 / adata.var["nbvcp_dispersion"]
    molecules = adata.var["nbvcp_mean"] / adata.uns["nbvcp"]["mean_capture"]
    molecules /= 1 - adata.var.get("nbvcp_gate", 0)
    return r.to_numpy(), (molecules / (molecules + r)).to_numpy()


def test_dense_outputs_follow_their_formulas(fits):
    adata = fits("default")
    u = dense(adata.X)
    r = adata.var["nbvcp_r"].to_numpy()
    odds = theta(adata)
    own_r, own_p = own_law(adata)
    missed = own_p * (1 - adata.obs["nbvcp_capture"].to_numpy()[:, None])
    np.testing.assert_allclose(adata.layers["nbvcp_denoised"], u + stats.nbinom.mean(own_r + u, 1 - missed), rtol=1e-6)
    np.testing.assert_allclose(adata.layers["nbvcp_fractions"], (r + u) / (r + u).sum(1, keepdims=True), rtol=1e-6)
    law = stats.nbinom(r, 1 / (1 + odds))
    np.testing.assert_allclose(adata.layers["nbvcp_residuals"], (u - law.mean()) / law.std(), rtol=1e-5)
    population = nv.get.composition(adata)
    np.testing.assert_allclose(population["sd"], np.sqrt(stats.dirichlet.var(r)))


def test_gated_outputs_equal_sums_over_the_molecules(fits):
    adata = fits("own_p_gates")[:5]
    gene = adata.var["nbvcp_mean"].sub(1).abs().argmin()
    r, p, gate = adata.var.iloc[gene][["nbvcp_r", "nbvcp_p", "nbvcp_gate"]].astype(float)
    capture = adata.obs["nbvcp_capture"].to_numpy()
    u = dense(adata.X)[:, gene]
    m = np.arange(3000)
    _, own_p = own_law(adata)
    of_molecules = np.exp(oracle.log_pmf(m, r, own_p[gene], 1.0, gate))
    joint = of_molecules * stats.binom.pmf(u[:, None], m, capture[:, None])
    np.testing.assert_allclose(adata.layers["nbvcp_denoised"][:, gene], joint @ m / joint.sum(1), rtol=1e-5)
    law = np.exp(oracle.log_pmf(m, r, p, capture, gate))
    mean = law @ m
    sd = np.sqrt(law @ m**2 - mean**2)
    np.testing.assert_allclose(adata.layers["nbvcp_residuals"][:, gene], (u - mean) / sd, rtol=1e-5)


def test_expression_equals_the_layers_after_slicing(fitted):
    np.testing.assert_allclose(fitted.layers["nbvcp_fractions"].sum(1), 1, rtol=1e-5)
    part = fitted[::-3, 10:90:2].copy()
    cells = part.obs_names[[7, 2, 2, 30]]
    genes = part.var_names[[9, 1, 5]]
    for kind in OUTPUTS:
        table = nv.get.expression(part, kind, cells=cells, genes=genes)
        expected = dense(part.layers[f"nbvcp_{kind}"])[np.ix_([7, 2, 2, 30], [9, 1, 5])]
        np.testing.assert_allclose(table, expected, rtol=1e-5)
        assert list(table.columns) == list(genes)


@pytest.mark.parametrize("kind", ["denoised", "fractions"])
@pytest.mark.parametrize("variant", ["default", "own_p_gates", "groups", "factors"])
def test_draws_agree_with_means_and_intervals(fits, variant, kind):
    adata = fits(variant)
    chosen = {"cells": [0, 1, 2], "genes": np.argsort(-adata.var["nbvcp_mean"].to_numpy())[[0, 10, 40]]}
    summary = nv.get.expression(adata, kind, interval=0.8, **chosen)
    drawn = nv.get.expression(adata, kind, n_draws=20_000, **chosen).groupby("cell", sort=False)
    np.testing.assert_allclose(drawn.mean(), summary["mean"], rtol=0.025)
    rounding = 1 if kind == "denoised" else 0  # molecules are whole
    np.testing.assert_allclose(drawn.quantile(0.9), summary["upper"], rtol=0.06, atol=rounding)


def test_denoised_is_unbiased_and_calibrated():
    adata = nv.datasets.simulate(400, 800, p=0.95, keep_molecules=True)
    nv.tl.nbvcp(adata, mean_capture=adata.obs["true_capture"].mean(), outputs="denoised")
    truth = dense(adata.layers["true_molecules"])
    for entries in (truth >= 0, dense(adata.X) == 0, dense(adata.X) > 5):
        assert adata.layers["nbvcp_denoised"][entries].mean() == pytest.approx(truth[entries].mean(), rel=0.02)
    top = adata.var["true_r"].to_numpy() > 3  # where the integers are fine enough for an interval to be exact
    summary = nv.get.expression(adata, "denoised", genes=top, interval=0.9)
    assert 0.88 < ((summary["lower"] <= truth[:, top]) & (truth[:, top] <= summary["upper"])).mean(axis=None) < 0.92


def test_expression_refuses_what_is_no_longer_counts(fits):
    adata = fits("default")
    adata.layers["umis"] = adata.X.copy()
    sc.pp.log1p(adata)
    with pytest.raises(ValueError, match="layer='umis'"):
        nv.get.expression(adata, "denoised", genes="gene3")
    assert nv.get.expression(adata, "denoised", genes="gene3", layer="umis").shape == (200, 1)
    with pytest.raises(KeyError, match="unknown names"):
        nv.get.expression(adata, "norm", genes="nope")


def test_the_assumed_scale_keeps_the_deepest_cell_below_one(small):
    nv.tl.nbvcp(small)
    assert small.uns["nbvcp"]["capture_scale"] == "assumed"
    assert small.obs["nbvcp_capture"].mean() == pytest.approx(0.1, rel=0.01)
    skewed = nv.datasets.simulate(200, 2000, p=0.99, capture=np.r_[0.9, np.full(199, 0.03)])
    nv.tl.nbvcp(skewed)
    assert skewed.obs["nbvcp_capture"].max() == pytest.approx(0.95)
    ratio = skewed.obs["nbvcp_capture"] / skewed.obs["nbvcp_total"]
    assert ratio.max() / ratio.min() < 1.01


def test_only_denoised_changes_with_the_scale(small):
    low = nv.tl.nbvcp(small, outputs=OUTPUTS, mean_capture=0.05, copy=True)
    capped = (low.obs["nbvcp_capture"] * 14 > 1).to_numpy()
    with pytest.warns(UserWarning, match=f"{capped.sum()} of 120 cells"):
        high = nv.tl.nbvcp(small, outputs=OUTPUTS, mean_capture=0.7, copy=True)
    assert_same_results(low, high, skip=["capture", "capture_sd", "denoised"])
    assert high.uns["nbvcp"]["capture_scale"] == "given"
    np.testing.assert_array_equal(high.layers["nbvcp_denoised"][capped], dense(small.X)[capped])
    np.testing.assert_allclose(nv.get.expression(high, "residuals"), low.layers["nbvcp_residuals"], rtol=1e-5)


def test_known_molecules_and_spike_ins_give_the_true_capture():
    rng = np.random.default_rng(0)
    adata = nv.datasets.simulate(300, 500, capture=rng.beta(8, 24, 300), keep_molecules=True)
    truth = adata.obs["true_capture"].to_numpy()
    known = nv.tl.nbvcp(adata, molecules_per_cell=adata.layers["true_molecules"].sum() / 300, copy=True)
    assert np.median(known.obs["nbvcp_capture"] / truth) == pytest.approx(1, abs=0.02)

    amounts = np.geomspace(1, 500, 20)
    spiked = ad.AnnData(np.hstack([dense(adata.X), rng.poisson(np.outer(truth, amounts))]))
    spiked.var["input"] = np.r_[np.full(500, np.nan), amounts]
    for part in (spiked, spiked[:, 500:]):
        fit = nv.tl.nbvcp(part, spike_ins="input", copy=True)
        assert fit.uns["nbvcp"]["capture_scale"] == "spike-ins"
        assert np.median(fit.obs["nbvcp_capture"] / truth) == pytest.approx(1, abs=0.02)
        fitted_counts = dense(part.X)[:, :500]
        np.testing.assert_array_equal(fit.obs["nbvcp_total"], fitted_counts.sum(1))


@pytest.mark.parametrize("variant", ["default", "constant", "gates", "own_p_gates", "mixture", "factors"])
def test_posterior_draws_match_the_stored_summaries(fits, variant):
    adata = fits(variant)
    genes = adata.var["nbvcp_mean"].nlargest(3).index
    cells = ["cell5", "cell1"]
    tree = nv.get.posterior(adata, genes=genes, cells=cells, n_draws=2000, predictive=True)
    r = adata[:, genes].varm["nbvcp_r"] if variant == "mixture" else adata.var["nbvcp_r"][genes]
    np.testing.assert_allclose(tree.posterior["r"].median(["chain", "draw"]), r, rtol=0.03)
    capture = tree.posterior["capture"].sel(cell="cell5")
    assert float(capture.mean()) == pytest.approx(adata.obs["nbvcp_capture"]["cell5"], rel=0.02)
    assert float(capture.std()) == pytest.approx(adata.obs["nbvcp_capture_sd"]["cell5"], rel=0.1)
    np.testing.assert_array_equal(tree.observed_data["counts"], dense(adata[cells, genes].X))
    counts = tree.posterior_predictive["counts"]
    z = (tree.observed_data["counts"] - counts.mean(["chain", "draw"])) / counts.std(["chain", "draw"])
    np.testing.assert_allclose(z, adata[cells, genes].layers["nbvcp_residuals"], atol=0.2)

"""The plots of a fit, checked against what they should draw."""

import io

import numpy as np
import pandas as pd
import pytest
from helpers import dense, theta
from matplotlib import pyplot as plt
from matplotlib.text import Text
from scipy import stats

import nbvcp as nv

PLOTS = [name for name in nv.pl.__all__ if name not in ("compare", "factors", "markers", "saturation")]


@pytest.fixture(scope="module")
def adata():
    return nv.tl.nbvcp(nv.datasets.simulate(1500, 200, p=0.95, capture=np.linspace(0.05, 0.3, 1500)), copy=True)


def line(ax, label):
    (found,) = [line for line in ax.lines if line.get_label() == label]
    return found.get_xydata().T


def test_elbo(adata):
    ax = nv.pl.elbo(adata, show=False)
    elbo = adata.uns["nbvcp"]["elbo"]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), -elbo)
    assert ax.get_title() == f"Converged after {len(elbo)} steps"


def test_capture(adata):
    ax = nv.pl.capture(adata, show=False)
    np.testing.assert_allclose(ax.lines[1].get_xydata(), adata.obs[["nbvcp_total", "nbvcp_relative_capture"]])
    low, high, _ = line(ax, "95% interval")[1].reshape(-1, 3).T
    np.testing.assert_allclose(high - low, 2 * 1.96 * adata.obs["nbvcp_capture_sd"] / 0.1, rtol=0.02)


def test_no_axis_shows_an_assumed_scale_as_a_probability(adata):
    given = nv.tl.nbvcp(adata, mean_capture=0.2, outputs=(), copy=True)
    for plot in (nv.pl.capture, nv.pl.dilution, nv.pl.posterior):
        for fitted, shown in ((adata, False), (given, True)):
            labels = [ax.get_xlabel() + ax.get_ylabel() for ax in plot(fitted, show=False).figure.axes]
            assert any("capture probability" in label for label in labels) == shown
            assert any("relative capture" in label for label in labels) != shown


def test_fifty_samples_get_a_row_each(adata):
    adata = adata.copy()
    adata.obs["sample"] = np.arange(adata.n_obs) // 30
    ax = nv.pl.capture(adata, groupby="sample", show=False)
    np.testing.assert_allclose(line(ax, "median")[0], adata.obs.groupby("sample")["nbvcp_relative_capture"].median())
    ax.figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert len(boxes) == 50
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_the_loss_is_drawn_without_regard_to_its_last_value(adata):
    adata = adata.copy()
    adata.uns["nbvcp"]["elbo"] = np.array([-100.0, -20, -60, -12, -12, -10])
    ax = nv.pl.elbo(adata, show=False)
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), [100, 20, 60, 12, 12, 10])
    np.testing.assert_array_equal(ax.child_axes[0].lines[0].get_xydata().T, [[2, 3, 4, 6], [80, 40, 48, 2]])


def test_text_labels_and_panels_share_one_measure_of_misfit():
    real = nv.tl.nbvcp(nv.datasets.pbmc(), outputs="residuals", copy=True)
    ratio = pd.Series((real.layers["nbvcp_residuals"] ** 2).mean(0), real.var_names)
    ratio = ratio[(dense(real.X) > 0).sum(0) >= 100]
    worst = ratio.idxmax()
    text = nv.get.verdict(real)
    assert "POOR fit" in text
    assert f"{(ratio > 2).sum()} vary over twice as much, and {(ratio < 0.5).sum()} under half" in text
    assert f"The worst is {worst}, at {ratio.max():.0f} times" in text
    *_, dispersion, misfit, gene = nv.pl.diagnostics(real, show=False).axes
    for ax in (dispersion, misfit):
        assert {label.get_text() for label in ax.texts} == set(ratio.nlargest(6).index)
    assert gene.get_title().startswith(f"Worst-fitted gene: {worst}\n{ratio.max():.0f} times")
    assert sum(drawn.get_ydata().sum() for drawn in gene.lines[:2]) == real[:, worst].X.sum()
    assert f"misfit (variance × {ratio['LYZ']:.0f})" in nv.pl.posterior(real, "LYZ", show=False).axes[1].get_title()


def test_a_gene_that_fits_gets_no_warning_and_posteriors_need_no_counts(adata):
    gene = adata.var["nbvcp_r"].idxmax()
    assert nv.pl.posterior(adata, gene, show=False).axes[1].get_title() == gene
    logged = adata.copy()
    logged.X = logged.layers["nbvcp_log1p"]
    assert "not checked" in nv.pl.posterior(logged, gene, show=False).axes[1].get_title()


def test_the_diagnostics_mark_the_reference_and_end_in_the_verdict(adata):
    figure = nv.pl.diagnostics(adata, show=False)
    assert figure.axes[0].lines[0].get_xdata()[0] == adata.uns["nbvcp"]["reference_depth"]
    assert figure.get_supxlabel().split() == nv.get.verdict(adata).split()
    assert "parent" not in figure.get_suptitle()
    assert "parent's fit of 1,500 cells" in nv.pl.diagnostics(adata[:100], show=False).get_suptitle()


def test_saturation_plot(adata):
    table = nv.tl.saturation(adata, [2, 1])
    np.testing.assert_array_equal(
        nv.pl.saturation(table, show=False).lines[0].get_xydata(), table[["molecules", "genes"]][::-1]
    )
    assert nv.pl.saturation(adata, show=False).lines[1].get_ydata()[0] == pytest.approx(adata.X.nnz / adata.n_obs)


def test_gene_plots(adata):
    counts = dense(adata.X)
    seen = counts.any(0)
    law = stats.nbinom(adata.var["nbvcp_r"].to_numpy(), 1 / (1 + theta(adata)))
    x, y = line(nv.pl.dispersion(adata, show=False), "the gene's own")
    np.testing.assert_allclose([x, y], [counts.mean(0)[seen], adata.var["nbvcp_dispersion"][seen]])
    ax = nv.pl.mean_variance(adata, show=False)
    np.testing.assert_allclose(line(ax, "observed")[1], counts.var(0)[seen] / x)
    model = (law.var().mean(0) + law.mean().var(0)) / law.mean().mean(0)
    np.testing.assert_allclose(line(ax, "model")[1], model[seen], rtol=1e-6)
    x, y = line(nv.pl.zeros(adata, show=False), "thinning alone")
    np.testing.assert_allclose([x, y], [law.pmf(0).mean(0), (counts == 0).mean(0)], atol=1e-6)


def test_ppc_bands_hold_the_models_own_counts(adata):
    gene = adata.var["nbvcp_mean"].sub(2).abs().idxmin()
    (ax,) = nv.pl.ppc(adata, gene, show=False).axes
    observed = line(ax, "observed")[1]
    counts = dense(adata[:, gene].X).ravel()
    width = int(np.diff(line(ax, "observed")[0])[0])
    np.testing.assert_array_equal(observed, np.bincount(counts // width, minlength=len(observed)))
    high, _, low = ax.patches[0].get_data()
    assert ((low <= observed) & (observed <= high)).mean() > 0.85
    assert high[0] - low[0] < 5 * np.sqrt(observed[0])


def test_dilution_follows_a_real_series():
    adata = nv.datasets.simulate(3000, 300, r=2, capture=np.repeat([0.05, 0.1, 0.4], 1000))
    nv.tl.nbvcp(adata, mean_capture=adata.obs["true_capture"].mean())
    axes = nv.pl.dilution(adata, "gene0", groupby="true_capture", show=False).axes
    q = np.array([0.05, 0.1, 0.4])
    law = stats.nbinom(2, 1 / (1 + 9 * q))
    for ax, expected in zip(axes, (law.mean(), law.var(), law.pmf(0)), strict=True):
        predicted, observed = ax.lines
        np.testing.assert_allclose(predicted.get_xydata().T, [q, expected], rtol=0.1)
        np.testing.assert_allclose(observed.get_ydata(), expected, rtol=0.25)


def test_posterior_peaks_at_the_estimates(adata):
    gene = adata.var["nbvcp_r"].idxmax()
    axes = nv.pl.posterior(adata, gene, "cell900", show=False).axes
    expected = adata.uns["nbvcp"]["p"], adata.var["nbvcp_r"][gene], adata.obs["nbvcp_relative_capture"]["cell900"]
    for ax, value in zip(axes, expected, strict=True):
        x, y = line(ax, "posterior")
        assert np.average(x, weights=y) == pytest.approx(value, rel=1e-3)
        assert len(line(ax, "prior")[0])


def test_depth_effect_shows_the_leak():
    adata = nv.datasets.simulate(600, 1000, capture=np.tile([0.05, 0.3], 300))
    nv.tl.nbvcp(adata)
    logged, ours = nv.pl.depth_effect(adata, show=False).containers
    assert logged.datavalues[0] > 0.9
    assert ours.datavalues.max() < 0.05


def test_compare_plot():
    table = pd.DataFrame({"difference": [0.0, -3.0], "difference_se": [0, 0.5], "chosen": [True, False]}, ["$a^$", "b"])
    ax = nv.pl.compare(table, show=False)
    np.testing.assert_array_equal(ax.containers[1][2][0].get_segments()[0], [[-4, 1], [-2, 1]])
    ax.figure.savefig(io.BytesIO())


def test_names_stay_text_and_misfits_are_named():
    adata = nv.datasets.simulate(300, 40, r=5, gate=np.r_[0.5, np.zeros(39)], n_groups=2)
    name = r"_$\nonsense^$"
    adata.var_names = [name, *adata.var_names[1:]]
    adata.obs_names = [name, *adata.obs_names[1:]]
    adata.obs["true_group"] = adata.obs["true_group"].cat.rename_categories([name, "other"])
    nv.tl.nbvcp(adata, groupby="true_group")
    arguments = {
        "capture": {"groupby": "true_group"},
        "saturation": {"groupby": "true_group"},
        "dilution": {"genes": name},
        "posterior": {"genes": name, "cells": name},
    }
    for plot in ("dispersion", "mean_variance", "ppc", "diagnostics", *arguments):
        figure = getattr(nv.pl, plot)(adata, show=False, **arguments.get(plot, {})).figure
        figure.savefig(io.BytesIO(), dpi=20)
        assert any(name in text.get_text() for text in figure.findobj(Text))


@pytest.mark.parametrize("variant", ["constant", "own_p_gates", "mixture", "factors"])
@pytest.mark.parametrize("plot", [name for name in PLOTS if name != "batches"])
def test_plots_work_on_slices_of_variants_and_are_labelled(fits, variant, plot):
    figure = getattr(nv.pl, plot)(fits(variant)[5:150, 20:], show=False).figure
    assert all(ax.get_xlabel() and ax.get_ylabel() and ax.has_data() for ax in figure.axes)


@pytest.mark.parametrize("plot", PLOTS)
def test_without_a_fit_plots_say_what_to_run(small, plot):
    with pytest.raises(ValueError, match=r"run `nv.tl.nbvcp\(adata\)` first"):
        getattr(nv.pl, plot)(small)
    assert not plt.get_fignums()


def test_autoshow_and_axes(adata, monkeypatch, scanpy_settings):
    shown = []
    monkeypatch.setattr(plt, "show", lambda: shown.append(True))
    assert nv.pl.elbo(adata) is None
    scanpy_settings(autoshow=False)
    ax = plt.subplots()[1]
    assert nv.pl.elbo(adata, ax=ax) is ax
    assert shown == [True]

"""Each related model recovers what it was simulated with."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import VARIANTS
from scipy import special
from sklearn.metrics import adjusted_rand_score

import nbvcp as nv
from nbvcp._counts import open_counts, scan
from nbvcp._math._distribution import CountDistribution
from nbvcp._models.genewise import _bases, _inference
from nbvcp._models.genewise._cells import place_cells


def test_own_p_recovers_dispersions_with_calibrated_intervals():
    rng = np.random.default_rng(0)
    adata = nv.datasets.simulate(1000, 1000, r=rng.lognormal(0, 1, 1000), p=special.expit(rng.normal(2.2, 0.8, 1000)))
    nv.tl.nbvcp(adata, shared_p=False, outputs=())
    var = adata.var
    assert np.corrcoef(np.log(var["nbvcp_dispersion"]), -np.log(var["true_r"]))[0, 1] > 0.95
    assert 0.92 < (abs(var["nbvcp_r"] - var["true_r"]) < 1.96 * var["nbvcp_r_sd"]).mean() < 0.98
    error = adata.obs["nbvcp_capture"] - adata.obs["true_capture"] * 0.1 / adata.obs["true_capture"].mean()
    assert 0.92 < (abs(error) < 1.96 * adata.obs["nbvcp_capture_sd"]).mean() < 0.98


@pytest.mark.parametrize("shared_p", [True, False])
def test_gates_are_recovered_or_flagged(shared_p):
    r = np.geomspace(0.01, 40, 240)
    gate = np.tile([0, 0.2, 0, 0.5], 60)
    adata = nv.datasets.simulate(1500, 240, r=r, gate=gate)
    nv.tl.nbvcp(adata, zero_inflated=True, shared_p=shared_p, outputs=())
    mean = np.asarray(adata.X.mean(0)).ravel()
    high = adata.var[mean >= 5]
    assert high["nbvcp_gate_identified"].all()
    np.testing.assert_allclose(high["nbvcp_gate"], high["true_gate"], atol=0.04)
    assert high["nbvcp_gate"][high["true_gate"] == 0].max() < 0.015
    assert not adata.var["nbvcp_gate_identified"][mean < 0.05].any()


def test_groups_recover_their_own_r():
    adata = nv.datasets.simulate(1500, 400, n_groups=3)
    nv.tl.nbvcp(adata, groupby="true_group", outputs=())
    assert list(adata.uns["nbvcp"]["groups"]) == ["0", "1", "2"]
    covered = abs(adata.varm["nbvcp_r"] - adata.varm["true_r"]) < 1.96 * adata.varm["nbvcp_r_sd"]
    assert 0.91 < covered.mean() < 0.98


def test_lone_empty_and_unlabelled_cells_get_groups(small, tmp_path):
    labels = pd.Series("a/b", index=small.obs_names, dtype=object)
    labels.iloc[0] = "lone"
    labels.iloc[1] = "empty"
    labels.iloc[2:20] = None
    small.obs["label"] = pd.Categorical(labels, categories=["a/b", "empty", "lone", "unused"])
    small.X = small.X.toarray() * (np.arange(120) != 1)[:, None]
    nv.tl.nbvcp(small, groupby="label", outputs="residuals")
    assert list(small.uns["nbvcp"]["groups"]) == ["a/b", "empty", "lone", "(unlabelled)"]
    assert np.isfinite(small.varm["nbvcp_r"]).all()
    assert np.isfinite(small.layers["nbvcp_residuals"]).all()
    cv = np.median(small.varm["nbvcp_r_sd"] / small.varm["nbvcp_r"], axis=0)
    assert cv[2] > 3 * cv[0]
    small.write_h5ad(tmp_path / "groups.h5ad")


def test_mixture_finds_the_groups():
    adata = nv.datasets.simulate(600, 500, n_groups=4)
    nv.tl.nbvcp(adata, n_components=4, outputs=())
    assert adjusted_rand_score(adata.obs["true_group"], adata.obs["nbvcp_component"]) > 0.95
    np.testing.assert_allclose(adata.obsm["nbvcp_membership"].sum(1), 1, rtol=1e-6)
    np.testing.assert_allclose(adata.uns["nbvcp"]["group_weights"], 0.25, atol=0.02)


def test_every_variant_converges_to_the_observed_means(fitted):
    assert fitted.uns["nbvcp"]["converged"]
    observed = np.asarray(fitted.X.mean(0)).ravel()
    assert np.median(fitted.var["nbvcp_mean"][observed > 1] / observed[observed > 1]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "arguments",
    [
        {"groupby": "true_group", "n_components": 2},
        {"groupby": "true_group", "shared_p": False},
        {"n_factors": 5, "zero_inflated": True},
        {"batch_key": "true_group"},
        {"n_components": 2, "zero_inflated": True},
        {"shared_p": False, "svi": nv.SVIOptions(batch_size=8)},
        {"shared_p": False, "priors": nv.Priors(p=(2, 2))},
        {"variable_capture": False, "priors": nv.Priors(capture=(2, 2))},
    ],
)
def test_other_combinations_are_refused(small, arguments):
    with pytest.raises(ValueError, match=r"combined|need|one of the two"):
        nv.tl.nbvcp(small, **arguments)


TRUTHS = {
    "constant": {"capture": 0.1},
    "default": {},
    "own_p": {"p": special.expit(np.random.default_rng(0).normal(2.2, 0.7, 250))},
    "gates": {"gate": np.tile([0, 0, 0.3, 0, 0.5], 50)},
    "mixture": {"n_groups": 2},
}


@pytest.mark.filterwarnings("ignore:In most cells, most of the molecules")  # true of one simulation
@pytest.mark.parametrize("truth", TRUTHS)
def test_compare_picks_the_true_model(truth):
    adata = nv.datasets.simulate(1000, 250, **TRUTHS[truth])
    table = nv.tl.compare(adata, {name: VARIANTS[name] for name in TRUTHS})
    assert table.index[0] == truth
    assert table["chosen"].tolist() == [True, False, False, False, False]
    assert table["difference"].max() == 0
    assert "nbvcp" not in adata.uns


def test_compare_refuses_what_is_not_a_model(small):
    with pytest.raises(TypeError, match="must be a dictionary with keys"):
        nv.tl.compare(small, {"typo": {"share_p": False}})
    with pytest.raises(ValueError, match="too few"):
        nv.tl.compare(small[:6], {"default": {}})


def test_the_steps_of_own_p_do_not_grow_with_the_number_of_features():
    steps = []
    rng = np.random.default_rng(0)
    for n_genes in (200, 4000):
        adata = ad.AnnData(rng.poisson(np.outer(rng.lognormal(0, 0.4, 150), rng.lognormal(-1, 1, n_genes))))
        nv.tl.nbvcp(adata, shared_p=False, outputs=())
        steps.append(len(adata.uns["nbvcp"]["elbo"]))
    assert max(steps) < 60


def test_the_few_long_rounds_of_large_data_end_where_many_short_ones_do(monkeypatch):
    adata = nv.datasets.pbmc()
    thorough = nv.tl.nbvcp(adata, shared_p=False, outputs=(), svi=nv.SVIOptions(tolerance=1e-8), copy=True)
    monkeypatch.setattr(_inference, "_CELLS_PER_STEP", 10)
    nv.tl.nbvcp(adata, shared_p=False, outputs=())
    for table, best, name in ((adata.var, thorough.var, "nbvcp_r"), (adata.obs, thorough.obs, "nbvcp_capture")):
        assert (abs(table[name] - best[name]) < 0.1 * best[f"{name}_sd"]).all()


@pytest.mark.parametrize("kind", ["own p", "gates", "both"])
def test_windows_place_cells_as_the_whole_range_does(kind, monkeypatch):
    rng = np.random.default_rng(0)
    odds = np.full(300, 400.0) if kind == "gates" else rng.lognormal(6, 1, 300)
    highest_gate = 0 if kind == "own p" else 0.3
    genes = CountDistribution(rng.gamma(1, 1, 300) + 0.05, odds, rng.random(300) * highest_gate)
    counts = genes._replace(theta=np.outer(rng.lognormal(-5, 1, 200), odds)).draw(rng)
    counts[:10, 0] += 3000  # like red cells, whose totals are a poor first guess
    statistics = scan(open_counts(counts), np.ones(300, dtype=bool), histogram=True)
    fast = place_cells(statistics, genes, (1, 20), for_genes=64)
    monkeypatch.setattr(_bases, "_LEAST_TOTAL", np.inf)
    whole = place_cells(statistics, genes, (1, 20), for_genes=64)
    assert not np.array_equal(fast.capture, whole.capture)
    np.testing.assert_allclose(fast[:3], whole[:3], rtol=2e-4)
    np.testing.assert_allclose(fast.log_evidence, whole.log_evidence, atol=1e-3)
    for name in whole.sums.keys() - {"constant"}:
        np.testing.assert_allclose(*(one.sums[name] @ np.exp(one.grid.nodes) for one in (fast, whole)), rtol=1e-4)

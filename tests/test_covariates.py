"""Covariates of the marker test, and the regression that fits them."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import FEW_GENES
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, optimize, stats
from studies import DESIGNS, by_donor, comparisons, study, with_lone_gene

import nbvcp as nv
from nbvcp._analysis.markers._glm import Regression
from nbvcp._analysis.markers._layout import Layout

TRUTH = np.r_[np.repeat([1, -1], 30), np.zeros(540)]
AGES = np.array([34, 61, 47, 29, 55, 72, 40, 66, 51, 38])


def described(design, seed=0):
    """A study in which sex and age do nothing. The batch is spread 4 to 1 over the conditions."""
    adata = study(design, seed)
    donor = adata.obs["donor"].to_numpy()
    sums = adata.obs.groupby(["condition", "donor"]).ngroup().to_numpy()
    adata.obs["sex"] = np.where(donor % 4 < 2, "F", "M")
    adata.obs["age"] = AGES[donor]
    adata.obs["late"] = np.isin(sums, [0, 5, 6, 7, 8])
    return adata


def with_effects(adata, seed):
    """Let the batch and age change every gene."""
    rng = np.random.default_rng(seed)
    logs = np.outer(adata.obs["late"], rng.normal(0, 0.5, 600)) + np.outer(adata.obs["age"], rng.normal(0, 0.005, 600))
    adata.X = rng.binomial(adata.X, np.exp(logs - logs.max(0)))
    return adata


def random_regression(seed, n_pairs, n_covariates):
    rng = np.random.default_rng(seed)
    n_sums = 2 * n_pairs + 8
    layout = Layout(np.arange(n_sums) % 2 == 0, n_pairs, rng.normal(size=(n_sums, n_covariates)))
    size = rng.lognormal(0, 1, n_sums)
    counts = 1.0 + rng.poisson(size * rng.gamma(3, 10, (1, n_sums)))
    dispersion = rng.uniform(0.05, 0.5, (1, n_sums))
    levels = np.eye(n_pairs + 1)[np.minimum(np.arange(n_sums) // 2, n_pairs)]
    dense_design = np.column_stack([levels, layout.covariates, layout.in_group])
    return Regression(counts, dispersion, size, layout), counts[0], dispersion[0], size, dense_design


def minus_twice_log_likelihood(counts, dispersion, means):
    return -2 * stats.nbinom.logpmf(counts, 1 / dispersion, 1 / (1 + dispersion * means)).sum()


@given(st.integers(0, 1000), st.sampled_from([0, 2, 3]), st.integers(0, 2))
def test_the_regression_finds_the_maximum_of_the_likelihood(seed, n_pairs, n_covariates):
    regression, counts, dispersion, size, design = random_regression(seed, n_pairs, n_covariates)

    def least(columns):
        start = linalg.lstsq(columns, np.log(counts / size))[0]
        return optimize.minimize(
            lambda x: minus_twice_log_likelihood(counts, dispersion, size * np.exp(columns @ x)), start
        )

    full = least(design)
    best = regression.fit(np.zeros(1))
    ratio = regression.deviance_at(np.zeros(1), np.arange(1), best) - best.deviance
    assert best.change[0] == pytest.approx(full.x[-1], abs=2e-3)
    assert ratio[0] == pytest.approx(least(design[:, :-1]).fun - full.fun, abs=1e-3)


@given(st.integers(0, 1000), st.sampled_from([0, 3]), st.integers(0, 2))
def test_the_adjustment_is_cox_and_reids_with_a_column_for_each_donor(seed, n_pairs, n_covariates):
    regression, counts, dispersion, _, design = random_regression(seed, n_pairs, n_covariates)
    means = regression.fit(np.zeros(1)).means
    added = np.array([0.001, 0.1, 2])
    expected = [
        -minus_twice_log_likelihood(counts, phi, means[0]) / 2
        - np.linalg.slogdet(design.T * (means[0] / (1 + phi * means[0])) @ design)[1] / 2
        for phi in dispersion + added[:, None]
    ]
    np.testing.assert_allclose(np.diff(regression.adjusted_likelihoods(means, added)[0]), np.diff(expected), atol=2e-3)


@pytest.mark.parametrize("n_covariates", [0, 2])
def test_the_best_change_is_found_beside_huge_counts(n_covariates):
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.lognormal(2, 4, (300, 12)).clip(max=1e6)).astype(float)
    layout = Layout(np.arange(12) % 2 == 1, 6, rng.normal(size=(12, n_covariates)))
    regression = Regression(counts, rng.lognormal(0, 1, (300, 1)) + 0 * counts, np.ones(12), layout)
    best = regression.fit(np.zeros(300))
    for step in (-1, -0.1, 0.1, 1):
        elsewhere = regression.deviance_at(best.change + step, np.arange(300), best)
        assert (best.deviance < elsewhere + 0.01).all()


@pytest.mark.parametrize(("design", "least_found"), [("paired", 60), ("unpaired", 40)])
def test_covariates_bring_back_the_error_rates_that_a_batch_spoils(design, least_found):
    """Ten samples have little to spare for covariates: of 240 changes, seeds give 66 to 119, and 46 to 60."""
    studies = [with_effects(described(design, seed), seed) for seed in range(4)]
    tables = [by_donor(adata, covariates=["late", "age"]) for adata in studies]
    called = np.array([table["pvals_adj"] < 0.05 for table in tables])
    unadjusted = np.array([by_donor(adata)["pvals_adj"] < 0.05 for adata in studies])
    assert called[:, 60:].sum() / called.sum() <= 0.07
    assert unadjusted[:, 60:].sum() / unadjusted.sum() > 0.1
    assert called[:, :60].sum() > least_found
    covered = [(t["logfoldchanges_lower"] < TRUTH) & (t["logfoldchanges_upper"] > TRUTH) for t in tables]
    assert 0.93 < np.mean(covered) < 0.99


def test_a_y_gene_is_no_hit_once_sex_is_a_covariate():
    male = np.array([0, 1, 0, 1, 0, 1, 0, 1, 0, 0])  # every control is female
    adata = with_lone_gene(study("unpaired"), 300 * male)
    adata.obs["male"] = male[adata.obs["donor"]] == 1
    assert by_donor(adata)["logfoldchanges"].iloc[-1] > 8
    gene = by_donor(adata, covariates="male").iloc[-1]
    assert gene["pvals"] > 0.9
    assert abs(gene["logfoldchanges"]) < 0.1


def test_covariates_that_add_nothing_change_nothing():
    paired = described("paired")
    pd.testing.assert_frame_equal(by_donor(paired, covariates=["sex", "age", "donor"]), by_donor(paired))
    unpaired = described("unpaired")
    unpaired.obs = unpaired.obs.assign(site="Leeds", months=12 * unpaired.obs["age"])
    redundant = by_donor(unpaired, covariates=["site", "age", "months", "age"])
    pd.testing.assert_frame_equal(redundant, by_donor(unpaired, covariates=["age"]), atol=1e-4)


@pytest.mark.parametrize(
    "recode",
    [
        lambda obs: obs.assign(sex=obs["sex"] == "M", age=obs["age"].astype("Int64")),
        lambda obs: obs.assign(sex=(obs["sex"] == "F").astype("boolean"), age=obs["age"].astype(object)),
        lambda obs: obs.assign(sex=pd.Categorical(obs["sex"], ["X", "M", "F"]), age=1e9 - 1e5 * obs["age"]),
        lambda obs: obs.assign(sex=obs["sex"].astype("string"), age=(obs["age"] * 1e-9).astype("Float64")),
    ],
    ids=["nullable integers", "nullable Booleans", "unused categories", "nullable text"],
)
def test_the_coding_of_covariates_does_not_matter(recode):
    adata = described("unpaired")
    expected = by_donor(adata, covariates=["sex", "age"])
    adata.obs = recode(adata.obs)
    pd.testing.assert_frame_equal(by_donor(adata, covariates=("age", "sex")), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (lambda obs: obs["condition"].str.upper(), "confounded with the covariate 'x'"),
        (lambda obs: obs["age"] + 5 * (obs["condition"] == "stim"), "confounded with the covariates 'age' and 'x' tog"),
        (lambda obs: obs["sex"].where(obs["donor"] != 3), "missing values of the covariate 'x', in 1 of its 10"),
        (lambda obs: obs["age"].astype("Int64").where(np.arange(len(obs)) > 0), "missing values of the covariate 'x'"),
        (lambda obs: np.where(obs["donor"] == 3, np.inf, 1), "missing values of the covariate 'x', in 1"),
        (lambda obs: obs["age"].astype(str), "too few degrees of freedom for the covariate 'x'.*10 categories"),
        (lambda obs: np.arange(len(obs)), "several values of the covariate 'x' within 10 of its 10"),
    ],
)
def test_a_covariate_that_cannot_be_used_is_named(values, message):
    adata = described("unpaired")
    adata.obs["x"] = values(adata.obs)
    with pytest.raises(ValueError, match=message):
        by_donor(adata, covariates=["age", "x"])
    assert not adata.uns


def test_covariates_must_be_columns_and_need_samples():
    adata = described("unpaired")
    with pytest.raises(KeyError, match="`covariates` must name a column"):
        by_donor(adata, covariates=["height"])
    with pytest.raises(ValueError, match="need `sample`"):
        nv.tl.markers(adata, "condition", covariates="sex")


def test_a_covariate_that_fails_in_one_cell_type_skips_only_that_type(tmp_path):
    usable = described("unpaired")
    confounded = described("unpaired", 1)
    confounded = confounded[(confounded.obs["sex"] == "F") == (confounded.obs["condition"] == "ctrl")]
    adata = ad.concat({"T": usable, "B": confounded}, label="type", index_unique="-")
    with pytest.warns(
        UserWarning, match="Not tested: 'B . stim' has groups that are confounded with the covariate 'sex'"
    ):
        nv.tl.markers(adata, "condition", reference="ctrl", sample="donor", within="type", covariates=["sex", "age"])
    adata.write_h5ad(tmp_path / "x.h5ad")
    adata = ad.read_h5ad(tmp_path / "x.h5ad")
    assert ["sex" in reason for reason in comparisons(adata)["skipped"]] == [False, True]
    assert adata.uns["nbvcp_markers"]["params"]["covariates"].tolist() == ["sex", "age"]
    found = nv.get.markers(adata).set_index("names").loc[usable.var_names]
    np.testing.assert_allclose(found["scores"], by_donor(usable, covariates=["sex", "age"])["scores"])


def test_unpaired_samples_beside_pairs_count_while_covariates_leave_them_a_variance():
    adata = described("partly paired")
    by_donor(adata, covariates="age")
    assert comparisons(adata)["n_group"].item() == sum(side for _, side in DESIGNS["partly paired"])
    with pytest.warns(UserWarning, match="without a partner.*'stim': 4"):
        by_donor(adata, covariates=["age", "sex"])
    assert comparisons(adata)["n_group"].item() == comparisons(adata)["n_pairs"].item() == 3


@FEW_GENES
@pytest.mark.filterwarnings("ignore:Many well-expressed genes are exactly zero")
@given(st.integers(0, 1000), st.booleans(), st.sampled_from([1, 1000]))
def test_scores_and_intervals_agree_whatever_zeros_the_covariates_separate(seed, paired, scale):
    rng = np.random.default_rng(seed)
    sums = np.arange(48) % 12
    counts = rng.poisson(scale * rng.lognormal(-3, 3, (12, 60))[sums] * (rng.random((12, 60)) < 0.6)[sums])
    obs = {
        "donor": sums // 2 if paired else sums,
        "condition": np.array(["ctrl", "stim"])[sums % 2],
        "late": sums % 3 == 0,
        "dose": rng.normal(size=12)[sums],
    }
    table = by_donor(ad.AnnData(np.c_[counts, np.ones(48)], obs=obs), covariates=["late", "dose"])
    change, lower, upper = (table[f"logfoldchanges{end}"] for end in ("", "_lower", "_upper"))
    assert not table.isna().any(axis=None)
    assert np.isfinite(change).all()
    assert ((lower <= change) & (change <= upper) & (change * table["scores"] >= 0)).all()
    np.testing.assert_array_equal(table["pvals"] < 0.05, (lower > 0) | (upper < 0))

"""The marker test with `sample` and `within`."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import DOMINATED
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from studies import by_donor, comparisons, study, with_lone_gene

import nbvcp as nv
from nbvcp._analysis.markers._correction import adjusted


def found_by_t_test(adata, paired):
    sums = sc.get.aggregate(adata, ["condition", "donor"], "sum").layers["sum"]
    sides = np.split(np.log((sums + 0.5) / sums.sum(1, keepdims=True)), 2)
    pvals = (stats.ttest_rel if paired else stats.ttest_ind)(*sides).pvalue
    return (stats.false_discovery_control(pvals)[:60] < 0.05).sum()


@pytest.mark.parametrize(
    ("design", "keep", "least_found"),
    [
        ("paired", 1, 278),
        ("paired", 0.25, 210),
        ("partly paired", 1, 255),
        ("partly paired", 0.25, 185),
        ("unpaired", 1, 155),
        ("unpaired", 0.25, 110),
    ],
)
def test_false_discoveries_are_controlled_and_intervals_cover(design, keep, least_found):
    """Of 300 changes, about 288, 235, 271, 206, 176 and 131 are found. The limits leave room for other seeds."""
    studies = [study(design, seed, keep) for seed in range(5)]
    tables = list(map(by_donor, studies))
    called = np.array([table["pvals_adj"] < 0.05 for table in tables])
    assert (called[:, 60:].sum(1) / called.sum(1)).mean() <= 0.07
    assert called[:, :60].sum() >= least_found
    assert called[:, :60].sum() > sum(found_by_t_test(adata, design == "paired") for adata in studies)
    truth = np.r_[np.repeat([1, -1], 30), np.zeros(540)]
    covered = [(t["logfoldchanges_lower"] < truth) & (truth < t["logfoldchanges_upper"]) for t in tables]
    assert 0.93 < np.mean(covered) < 0.99


def test_donors_that_only_differ_fool_cells_but_not_samples():
    adata = study("unpaired")[:, 60:].copy()
    assert (by_donor(adata)["pvals_adj"] < 0.05).sum() <= 1
    nv.tl.markers(adata, "condition", groups="stim")
    assert len(nv.get.markers(adata, pval_cutoff=0.05)) > 5


@pytest.mark.parametrize(("design", "n_pairs"), [("paired", 5), ("partly paired", 3)])
def test_pairs_are_found_and_add_power(design, n_pairs):
    adata = study(design)
    paired = by_donor(adata)["scores"][:60].abs().mean()
    assert adata.uns["nbvcp_markers"]["comparisons"][["n_group", "n_reference", "n_pairs"]].to_numpy().tolist() == [
        [5, 5, n_pairs]
    ]
    adata.obs["donor"] = adata.obs["donor"].astype(str) + adata.obs["condition"]
    assert paired > 1.2 * by_donor(adata)["scores"][:60].abs().mean()


@DOMINATED
def test_one_abundant_gene_moves_no_other():
    adata = study("paired")
    before = by_donor(adata)["logfoldchanges"]
    adata.X[:, -1] += (adata.obs["condition"] == "stim").to_numpy() * adata.X.sum(1)
    assert (by_donor(adata)["logfoldchanges"] - before).abs().median() < 0.01


@pytest.mark.parametrize("sample", ["donor", None])
def test_within_gives_each_cell_type_the_result_that_it_would_have_alone(sample, tmp_path):
    types = {"T": study("paired", 1), "B / plasma": study("partly paired", 2, keep=0.3), "rare": study("paired")[:3]}
    adata = ad.concat(types, label="type", index_unique="-")
    with pytest.warns(UserWarning, match="Not tested.*'rare [|] stim' has 0 against"):
        nv.tl.markers(adata, "condition", reference="ctrl", sample=sample, within="type")
    adata.write_h5ad(tmp_path / "x.h5ad")
    adata = ad.read_h5ad(tmp_path / "x.h5ad")
    assert adata.uns["nbvcp_markers"]["comparisons"].query("skipped != ''")["within"].tolist() == ["rare"]
    assert nv.get.markers(adata)["within"].unique().tolist() == ["T", "B / plasma"]
    for name in ("T", "B / plasma"):
        nv.tl.markers(types[name], "condition", reference="ctrl", sample=sample)
        only_with_within = ["within", "ambient_share", "ambient_explains"] if sample else ["within"]
        found = nv.get.markers(adata, within=name).drop(columns=only_with_within)
        pd.testing.assert_frame_equal(found, nv.get.markers(types[name]))
    assert sc.pl.rank_genes_groups_dotplot(adata, key="nbvcp_markers", n_genes=2, dendrogram=False, show=False)


def test_cells_without_a_sample_are_left_out():
    adata = study("paired")
    expected = by_donor(adata[5:].copy())
    adata.obs["donor"] = adata.obs["donor"].where(np.arange(adata.n_obs) >= 5)
    with pytest.warns(UserWarning, match="5 cells have no value"):
        pd.testing.assert_frame_equal(by_donor(adata), expected)


def test_samples_that_cannot_be_used_are_counted():
    adata = study("paired")
    with pytest.warns(UserWarning, match="without a partner.*'stim': 3"):
        by_donor(adata[(adata.obs["donor"] < 2) | (adata.obs["condition"] == "ctrl")].copy())


def test_too_few_replicates_are_refused():
    adata = study("unpaired")
    with pytest.raises(ValueError, match="'stim' has 1 against 2 samples, but each side needs 2"):
        by_donor(adata[adata.obs["donor"] < 3].copy())
    with pytest.raises(ValueError, match="must be different columns"):
        nv.tl.markers(adata, "condition", sample="condition")
    with pytest.raises(KeyError, match="`sample` must name a column"):
        nv.tl.markers(adata, "condition", sample="patient")


def test_sums_that_were_made_before_can_be_tested():
    adata = study("paired")
    sums = sc.get.aggregate(adata, ["donor", "condition"], "sum")
    summed = by_donor(sums, layer="sum")
    assert summed["logfoldchanges"][:60].corr(by_donor(adata)["logfoldchanges"][:60]) > 0.995
    assert (summed["pvals_adj"][:60] < 0.05).sum() > 50


@pytest.mark.parametrize("kept", [0.01, 0.1])
def test_a_sample_of_one_shallow_cell_changes_little(kept):
    adata = study("unpaired")
    extra = ad.AnnData(np.random.default_rng(0).binomial(adata.X[:1], kept), obs={"donor": [99], "condition": ["stim"]})
    changes = [by_donor(x)["logfoldchanges"][:60] for x in (adata, ad.concat([adata, extra], index_unique="-"))]
    np.testing.assert_allclose(*changes, atol=0.1)


def test_a_cell_type_without_the_genes_that_are_left_has_no_markers():
    adata = ad.concat({"T": study("paired", 1), "B": study("paired", 2)}, label="type", index_unique="-")
    adata.X[adata.obs["type"] == "B", :5] = 0
    part = nv.pp.normalize(adata, copy=True)[:, :5].copy()
    nv.tl.markers(part, "condition", sample="donor", within="type")
    assert (nv.get.markers(part, within="B")["pvals"] == 1).all()


def with_ninth_donor(adata, counts, conditions):
    ninth = ad.AnnData(counts, obs={"donor": [99] * len(counts), "condition": np.resize(conditions, len(counts))})
    return ad.concat([adata, ninth], index_unique="-")


def other_type(n_cells):
    return study("unpaired", seed=7).X[:n_cells]


@pytest.mark.parametrize(("design", "sides"), [("unpaired", ["ctrl"]), ("paired", ["ctrl", "stim"])])
@pytest.mark.parametrize("n_cells", [1, 3, 10])
def test_a_tiny_sample_of_mislabelled_cells_changes_no_test(design, sides, n_cells):
    adata = study(design)
    larger = with_ninth_donor(adata, other_type(n_cells * len(sides)), sides)
    columns = ["scores", "logfoldchanges", "pvals_adj"]
    pd.testing.assert_frame_equal(by_donor(larger)[columns], by_donor(adata)[columns], atol=0.01)
    assert comparisons(larger)[["fewest_cells", "n_group", "n_reference"]].to_numpy().tolist() == [[n_cells, 5, 5]]
    assert larger.uns["nbvcp_markers"]["left_out"]["sample"].tolist() == ["99"] * len(sides)


def test_a_small_sample_that_is_like_the_others_is_used():
    adata = study("unpaired")
    smaller = adata[(adata.obs["donor"] != 0) | (adata.obs.groupby("donor").cumcount() < 7)].copy()
    by_donor(smaller)
    assert comparisons(smaller)[["fewest_cells", "n_group", "n_reference"]].to_numpy().tolist() == [[7, 5, 5]]
    assert "left_out" not in smaller.uns["nbvcp_markers"]


def test_tiny_samples_stay_if_all_are_tiny_or_the_test_needs_them():
    adata = study("unpaired")
    rank = adata.obs.groupby("donor").cumcount()
    rare = adata[rank < 2 + adata.obs["donor"] % 3 // 2].copy()
    needed = adata[(adata.obs["donor"] < 4) & ((adata.obs["donor"] != 0) | (rank < 2))].copy()
    for cells, n_samples in ((rare, 5), (needed, 2)):
        by_donor(cells)
        assert comparisons(cells)[["n_group", "n_reference"]].to_numpy().tolist() == [[n_samples, n_samples]]


@pytest.mark.parametrize("stray", [0, 28, 148, 300])
def test_stray_molecules_in_one_sample_hide_no_gene_that_is_switched_on(stray):
    sums = [stray, 8_000, 0, 18_000, 0, 11_000, 0, 15_000]
    adata = study("unpaired")
    gene = by_donor(with_lone_gene(adata[adata.obs["donor"] < 8], sums)).iloc[-1]
    assert gene["pvals_adj"] < 0.01
    assert gene["logfoldchanges_lower"] > 4


def test_a_gene_that_is_on_or_off_by_donor_is_no_hit():
    sums = [9_000, 8_000, 0, 18_000, 0, 11_000, 0, 15_000]
    adata = study("unpaired")
    assert by_donor(with_lone_gene(adata[adata.obs["donor"] < 8], sums))["pvals_adj"].iloc[-1] > 0.2


@given(st.integers(0, 1000))
def test_the_weighted_correction_is_that_of_its_definition(seed):
    rng = np.random.default_rng(seed)
    pvals = rng.random(50) ** 4
    np.testing.assert_allclose(adjusted(pvals, np.full(50, 0.3)), stats.false_discovery_control(pvals))
    weights = rng.random(50)
    scaled = pvals * weights.mean() / weights
    passing = [value for rank, value in enumerate(np.sort(scaled), 1) if value <= 0.05 * rank / 50]
    expected = (scaled <= max(passing, default=-1)) & (pvals <= 0.05)
    np.testing.assert_array_equal(adjusted(pvals, weights) <= 0.05, expected)


def test_a_few_foreign_cells_in_a_full_sample_reverse_no_hit():
    adata = with_lone_gene(study("unpaired"), [2, 60] * 5)
    assert by_donor(adata)["logfoldchanges"].iloc[-1] > 4
    adata.X[0, -1] = 600
    assert by_donor(adata)["logfoldchanges"].iloc[-1] > 2

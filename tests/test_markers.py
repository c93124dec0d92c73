"""The marker test with cells as the replicates."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import DOMINATED, FEW_GENES, dense
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

import nbvcp as nv
from nbvcp._analysis.markers._offset import common_change


def planted(size, keep, seed):
    """Genes 0 to 49 are doubled in group a, and 50 to 99 in the rest."""
    rng = np.random.default_rng(seed)
    first = np.arange(1200) < size
    means = np.r_[np.tile(rng.lognormal(0, 1, 50), 2), rng.lognormal(-1, 1.5, 900)]
    fold = np.ones((1200, 1000))
    fold[first, :50] = fold[~first, 50:100] = 2
    depth = rng.lognormal(0, 0.4, 1200) * np.where(first, keep, 1)
    dispersion = rng.lognormal(-0.7, 0.8, 1000)
    adata = ad.AnnData(rng.poisson(rng.gamma(1 / dispersion, dispersion * means * fold * depth[:, None])))
    adata.obs["group"] = pd.Categorical(np.where(first, "a", "b"))
    nv.tl.markers(adata, "group")
    return nv.get.markers(adata, "a").set_index("names").loc[adata.var_names]


@pytest.mark.parametrize(("size", "keep", "least_found"), [(600, 1, 98), (600, 0.25, 95), (60, 1, 70), (20, 1, 12)])
def test_false_discoveries_are_controlled_and_intervals_cover(size, keep, least_found):
    """Of the 100 markers, 99.5, 97, 77 and 18 are found on average. The limits leave room for other seeds."""
    tables = [planted(size, keep, seed) for seed in range(4)]
    called = np.array([table["pvals_adj"] < 0.05 for table in tables])
    assert (called[:, 100:].sum(1) / np.maximum(called.sum(1), 1)).mean() <= 0.07
    assert called[:, :100].sum(1).mean() >= least_found
    truth = np.r_[np.ones(50), -np.ones(50), np.zeros(900)]
    covered = [(t["logfoldchanges_lower"] < truth) & (truth < t["logfoldchanges_upper"]) for t in tables]
    assert 0.93 < np.mean(covered) < 0.99


def test_scanpy_reads_the_results_also_from_a_file(tmp_path):
    adata = nv.datasets.pbmc()
    nv.pp.normalize(adata)
    nv.tl.markers(adata, "label", layer="counts")
    adata.write_h5ad(tmp_path / "markers.h5ad")
    adata = ad.read_h5ad(tmp_path / "markers.h5ad")
    table = sc.get.rank_genes_groups_df(adata, "CD56+ NK", key="nbvcp_markers")
    assert "GNLY" in table["names"][:10].tolist()
    assert table["scores"].is_monotonic_decreasing
    assert len(sc.pl.rank_genes_groups(adata, key="nbvcp_markers", show=False)) == 10
    assert sc.pl.rank_genes_groups_dotplot(adata, key="nbvcp_markers", n_genes=2, dendrogram=False, show=False)


def markers_of(counts, labels, group="a", **options):
    adata = ad.AnnData(sparse.csr_matrix(counts), obs={"group": labels})
    nv.tl.markers(adata, "group", groups=group, **options)
    return nv.get.markers(adata).set_index("names").reindex(adata.var_names).dropna(subset="scores")


def null_counts(n_cells, seed=0, n_genes=400):
    rng = np.random.default_rng(seed)
    means = np.outer(rng.lognormal(0, 0.4, n_cells), rng.lognormal(-0.5, 1.5, n_genes))
    return rng.poisson(rng.gamma(2, means / 2)), rng


def first(size, n_cells):
    return np.where(np.arange(n_cells) < size, "a", "b")


def n_called(table):
    return (table["pvals_adj"] < 0.05).sum()


@FEW_GENES
def test_without_dispersion_the_score_is_that_of_the_g_test():
    counts = np.zeros((400, 2), dtype=int)
    counts[:30, 0] = counts[100:140, 0] = 1
    counts[:, 1] = 50 - counts[:, 0]
    with pytest.warns(UserWarning, match="those of shares"):
        gene = markers_of(counts, first(100, 400)).iloc[0]
    assert gene["pvals"] == pytest.approx(stats.power_divergence([30, 40], [17.5, 52.5], lambda_=0).pvalue, rel=1e-3)
    assert gene["logfoldchanges"] == pytest.approx(np.log2(0.3 / (40 / 300)))
    for end in 2 ** gene[["logfoldchanges_lower", "logfoldchanges_upper"]].to_numpy(float):
        expected = 70 * np.array([end, 3]) / (end + 3)
        assert stats.power_divergence([30, 40], expected, lambda_=0).pvalue == pytest.approx(0.05, rel=0.01)


@pytest.mark.parametrize("count", [1, 8])
def test_stronger_evidence_never_scores_lower(count):
    counts, _ = null_counts(1180)
    cell = np.arange(1180)[:, None]
    more_inside = cell < [10, 20, 60, 200]
    more_outside = (cell < 60) | (cell >= 1180 - np.array([0, 1, 10, 30]))
    scores = markers_of(np.c_[counts, count * more_inside, count * more_outside], first(590, 1180))["scores"]
    assert scores[400:404].is_monotonic_increasing
    assert scores[404:].is_monotonic_decreasing
    assert scores.iloc[404] > 7


def test_a_small_groups_clean_marker_outranks_a_common_genes_rise():
    counts, rng = null_counts(1000)
    inside = np.arange(1000) < 8
    genes = rng.poisson(rng.gamma(4, np.where(inside[:, None], [40, 12], [0.02, 3]) / 4))
    scores = markers_of(np.c_[counts, genes], first(8, 1000))["scores"]
    assert scores.iloc[-2] > max(6, scores.iloc[-1])


def test_one_stray_count_hides_no_marker():
    counts, rng = null_counts(600)
    gene = rng.poisson(np.where(np.arange(600) < 300, 0.4, 0.1))
    gene[-1] = 80
    assert markers_of(np.c_[counts, gene], first(300, 600))["scores"].iloc[-1] > 4


def test_barcodes_among_the_rest_cost_no_markers():
    adata = nv.datasets.pbmc()
    counts = dense(adata.X)
    labels = adata.obs["label"].to_numpy(str)
    barcodes = np.random.default_rng(0).multinomial(5, counts.sum(0) / counts.sum(), 30)
    before = markers_of(counts, labels, "CD19+ B")["pvals_adj"] < 0.05
    after = markers_of(np.r_[counts, barcodes], [*labels, *["barcode"] * 30], "CD19+ B")["pvals_adj"] < 0.05
    assert after[before].mean() > 0.98


def test_a_reference_group_ignores_the_other_cells():
    counts, rng = null_counts(200)
    others = np.r_[np.eye(1, 400, dtype=int), rng.binomial(counts[:50], 0.05), 30 * counts[:5]]
    labels = [*first(100, 200), "one", *["shallow"] * 50, *[None] * 5]
    alone = markers_of(counts, first(100, 200))
    pd.testing.assert_frame_equal(markers_of(np.r_[counts, others], labels, reference="b"), alone)
    with pytest.raises(ValueError, match="has no group"):
        markers_of(counts, first(100, 200), reference="nope")
    with pytest.raises(ValueError, match="two groups"):
        markers_of(counts, first(200, 200))


def test_the_rest_may_be_one_group_or_many(monkeypatch):
    counts, rng = null_counts(300)
    counts[rng.integers(300, size=200), rng.integers(400, size=200)] += 60
    together = markers_of(counts, first(50, 300))
    monkeypatch.setattr("nbvcp._counts._blocks.MAX_BLOCK_CELLS", 70)
    apart = markers_of(counts, np.where(np.arange(300) < 50, "a", rng.integers(40, size=300).astype(str)))
    pd.testing.assert_frame_equal(apart, together, rtol=1e-4)


def test_a_mask_only_selects_genes():
    adata = nv.datasets.pbmc()
    nv.tl.markers(adata, "label", groups="CD14+ Monocyte")
    top = nv.get.markers(adata).head(10)
    nv.tl.markers(adata, "label", groups="CD14+ Monocyte", mask_var=adata.var_names.isin(top["names"]))
    pd.testing.assert_frame_equal(nv.get.markers(adata).drop(columns="pvals_adj"), top.drop(columns="pvals_adj"))


@DOMINATED
@pytest.mark.parametrize("share", [0.2, 0.6])
def test_one_abundant_gene_makes_no_markers_of_the_others(share):
    counts, rng = null_counts(1000)
    globin = rng.poisson((np.arange(1000) < 500) * counts.sum(1) * share / (1 - share))
    adata = ad.AnnData(np.c_[counts, globin], obs={"group": first(500, 1000)})
    nv.tl.markers(adata, "group", groups="a")
    assert nv.get.markers(adata, pval_cutoff=0.05)["names"].tolist() == ["400"]
    assert adata.uns["nbvcp_markers"]["comparisons"]["offset"].item() == pytest.approx(np.log2(1 - share), abs=0.02)


@pytest.mark.parametrize("size", [50, 15, 5])
@pytest.mark.parametrize("change", [5.9, -5.9])
def test_intervals_cover_large_changes_in_few_cells(size, change):
    counts, rng = null_counts(600, n_genes=1500)
    lower_side = (np.arange(600) < size) == (change < 0)
    counts[lower_side, :200] = rng.binomial(counts[lower_side, :200], 2**-5.9)
    table = markers_of(counts, first(size, 600))[:200]
    assert ((table["logfoldchanges_lower"] < change) & (change < table["logfoldchanges_upper"])).mean() >= 0.9


@pytest.mark.filterwarnings("ignore:.*look like read counts")
@pytest.mark.parametrize("size", [15, 300])
@pytest.mark.parametrize("kept", [(0.25, 1), (1, 0.25)], ids=["fewer molecules", "fewer reads"])
def test_read_counts_with_a_depth_gap_make_no_markers(size, kept):
    counts, rng = null_counts(600, n_genes=2000)
    counts = rng.binomial(counts, 0.1)  # so that a small side lacks most genes
    counts[:size] = rng.binomial(counts[:size], kept[0])
    counts[counts > 0] += rng.negative_binomial(counts[counts > 0], 0.1)
    counts[:size] = rng.binomial(counts[:size], kept[1])
    table = markers_of(counts, first(size, 600))
    assert n_called(table) <= 1
    assert (table["pvals"] < 0.05).mean() < 0.08


def test_tiny_groups_are_skipped_and_small_ones_calibrated():
    adata = nv.datasets.pbmc()
    sizes = [1, 3, *[4] * 100]
    adata.obs["few"] = np.random.default_rng(0).permutation([*np.repeat(range(102), sizes).astype(str), *[None] * 296])
    with pytest.warns(UserWarning, match="'0' has 1 against 699 cells.*'1' has 3 against"):
        nv.tl.markers(adata, "few")
    table = nv.get.markers(adata)
    assert table["group"].nunique() == 100
    assert table[table["pvals_adj"] < 0.05]["group"].nunique() <= 5
    with pytest.raises(ValueError, match="too few replicates for any test"):
        nv.tl.markers(adata, "few", groups="1")


@FEW_GENES
@pytest.mark.filterwarnings("ignore:Samples without a partner")
@given(st.integers(0, 1000), st.integers(4, 20), st.sampled_from([None, "donor"]), st.sampled_from([1, 1000]))
def test_scores_p_values_fold_changes_and_intervals_agree(seed, size, sample, scale):
    rng = np.random.default_rng(seed)
    means = scale * rng.lognormal(-2, 2, (2, 60))[1 * (np.arange(40) < size)]
    adata = ad.AnnData(np.c_[rng.poisson(rng.gamma(0.5, means)), np.ones(40), np.zeros(40)])
    adata.obs["group"] = first(size, 40)
    adata.obs["donor"] = np.arange(40) % 6
    nv.tl.markers(adata, "group", sample=sample)
    table = nv.get.markers(adata)
    change, lower, upper = (table[f"logfoldchanges{end}"] for end in ("", "_lower", "_upper"))
    assert not table.isna().any(axis=None)
    assert np.isfinite(change).all()
    assert ((lower <= change) & (change <= upper) & (change * table["scores"] >= 0)).all()
    np.testing.assert_array_equal(table["pvals"] < 0.05, (lower > 0) | (upper < 0))
    np.testing.assert_allclose(table["pvals"], 2 * stats.norm.sf(table["scores"].abs().astype(float)), rtol=1e-3)


def test_means_and_shares_of_cells_are_those_at_equal_depth():
    counts, rng = null_counts(2000)
    counts[:1000] = rng.binomial(counts[:1000], 0.25)
    adata = ad.AnnData(counts, obs={"group": first(1000, 2000)})
    nv.tl.markers(adata, "group", groups="a")
    table = nv.get.markers(adata).set_index("names")
    depth = adata.uns["nbvcp_markers"]["comparisons"]["depth"].item()
    thinned = rng.binomial(counts[1000:], np.minimum(depth / counts[1000:].sum(1, keepdims=True), 1))
    for side in ("group", "reference"):
        found = table.loc[adata.var_names]
        assert np.abs(found[f"pct_nz_{side}"] - (thinned > 0).mean(0)).mean() < 0.012
        np.testing.assert_allclose(found[f"mean_{side}"], thinned.mean(0), rtol=0.15, atol=0.06)


def test_cut_offs_are_those_of_scanpy():
    adata = nv.datasets.pbmc()
    adata.var["symbol"] = adata.var_names.str.lower()
    nv.tl.markers(adata, "label")
    options = {"pval_cutoff": 0.01, "log2fc_min": 1, "log2fc_max": 3, "gene_symbols": "symbol", "key": "nbvcp_markers"}
    theirs = sc.get.rank_genes_groups_df(adata, "CD19+ B", **options)
    assert len(theirs) > 10
    pd.testing.assert_frame_equal(
        nv.get.markers(adata, "CD19+ B", **options)[theirs.columns], theirs, check_dtype=False
    )


@pytest.mark.parametrize("kind", [int, bool, lambda x: pd.Categorical(x.astype(int))], ids=["int", "bool", "category"])
def test_scanpy_finds_groups_whose_labels_are_not_text(kind):
    adata = nv.datasets.pbmc()
    is_b = adata.obs["label"] == "CD19+ B"
    adata.obs["b"] = labels = is_b.astype(kind) if isinstance(kind, type) else kind(is_b)
    nv.tl.markers(adata, "b")
    assert adata.obs["b"].dtype == labels.dtype
    sc.tl.filter_rank_genes_groups(adata, key="nbvcp_markers")
    assert "CD79A" in set(adata.uns["rank_genes_groups_filtered"]["names"]["True" if kind is bool else "1"])
    assert sc.pl.rank_genes_groups_dotplot(adata, key="nbvcp_markers", n_genes=2, dendrogram=False, show=False)
    nv.tl.markers(adata, "label")
    assert "nbvcp_markers_groups" not in adata.obs


def test_a_number_and_its_text_are_one_group():
    counts, _ = null_counts(100)
    mixed = markers_of(counts, np.array([2] * 25 + ["2"] * 25 + ["b"] * 50, dtype=object), "2")
    pd.testing.assert_frame_equal(mixed, markers_of(counts, ["2"] * 50 + ["b"] * 50, "2"))


def test_results_without_the_newer_columns_still_open():
    adata = nv.tl.markers(nv.datasets.pbmc(), "label", copy=True)
    whole = nv.get.markers(adata)
    entry = adata.uns["nbvcp_markers"]
    adata.uns["nbvcp_markers"] = {name: entry[name] for name in entry if not name.startswith(("mean", "pct", "comp"))}
    pd.testing.assert_frame_equal(nv.get.markers(adata), whole.iloc[:, :8])


@pytest.mark.parametrize("molecules", [5, 100, 400, 5000])
def test_the_offset_holds_where_one_side_has_few_molecules(molecules):
    rng = np.random.default_rng(0)
    profile = rng.dirichlet(np.ones(15_000))
    found = [common_change(rng.multinomial(molecules, profile), rng.multinomial(200_000, profile)) for _ in range(20)]
    assert np.mean(found) == pytest.approx(np.log(molecules / 200_000), abs=0.05 + 1.5 / molecules**0.5)


def test_a_shallow_rest_has_its_shares_of_cells():
    counts, rng = null_counts(360)
    counts[-4:] = rng.binomial(counts[-4:], 0.2)
    assert markers_of(counts, first(356, 360))["pct_nz_reference"].notna().all()


def test_asking_for_no_group_is_a_clear_error():
    adata = nv.tl.markers(nv.datasets.pbmc(), "label", copy=True)
    with pytest.raises(ValueError, match="`group` selects nothing"):
        nv.get.markers(adata, [])


def test_an_abundant_defining_marker_outranks_steadier_but_scarcer_ones():
    """Shaped like platelets: PPBP is abundant, variable and spilt over other cells, and the others are not."""
    counts, rng = null_counts(1000)
    inside = np.arange(1000)[:, None] < 150
    steady = rng.poisson(rng.gamma(4, np.where(inside, 2, 0.03) * np.ones(20) / 4))
    defining = rng.poisson(rng.gamma(0.5, np.where(inside, 35, 1) / 0.5))  # by its plain z it would come after them
    assert markers_of(np.c_[counts, steady, defining], first(150, 1000))["scores"].idxmax() == "420"


def test_the_ranking_stretches_only_scores_that_are_beyond_doubt(monkeypatch):
    adata = nv.datasets.pbmc()
    arguments = dense(adata.X), adata.obs["label"].to_numpy(str), "CD19+ B"
    ranked = markers_of(*arguments)
    monkeypatch.setattr("nbvcp._analysis.markers._by_cell._CERTAIN", np.inf)
    plain = markers_of(*arguments)
    doubtful = plain["scores"].abs() < 5
    assert 0 < doubtful.mean() < 1
    pd.testing.assert_frame_equal(ranked[doubtful], plain[doubtful])


def joined(renamed):
    """Two halves of one population, with some genes named differently in the second."""
    counts, _ = null_counts(400, n_genes=600)
    adata = ad.AnnData(sparse.csr_matrix(counts), obs={"donor": np.arange(400) // 50, "arm": np.arange(400) // 50 % 2})
    second = adata[renamed(adata.obs)].copy()
    second.var_names = [f"{name}.1" if int(name) % 20 == 0 else name for name in second.var_names]
    return ad.concat([adata[~renamed(adata.obs)], second], join="outer")


def test_genes_that_an_outer_join_filled_with_zeros_are_noticed():
    with pytest.warns(UserWarning, match=r"exactly zero.*\d+ in '1'.*outer join"):
        nv.tl.markers(joined(lambda obs: obs["arm"] == 1), "arm", groups="1")
    with pytest.warns(UserWarning, match=r"exactly zero.*\d+ in sample '3' of '1'.*outer join"):
        nv.tl.markers(joined(lambda obs: obs["donor"] == 3), "arm", groups="1", sample="donor")


def test_genes_that_cells_turn_off_are_not_taken_for_a_join():
    counts, rng = null_counts(400, n_genes=600)
    counts[:200, :150] = rng.binomial(counts[:200, :150], np.geomspace(1e-4, 0.3, 150))
    well_expressed = counts[200:].sum(0) > 30
    assert (well_expressed & ~counts[:200].any(0)).sum() > 20
    assert n_called(markers_of(counts, first(200, 400))) > 100  # any warning would fail the test


def test_a_few_molecules_of_a_rare_lumpy_gene_make_no_marker_of_four_cells():
    counts, _ = null_counts(2000)
    gene = np.zeros(2000, dtype=int)
    gene[:2] = 3
    gene[100:140] = np.resize([1, 1, 1, 2], 40)
    # Two of its 42 cells are among four given ones with a chance of 0.0025, and its two largest with one of 3e-6.
    assert markers_of(np.c_[counts, gene], first(4, 2000))["pvals"].iloc[-1] > 3e-6

"""Batches mix where they hold the same cells, stay apart where they do not, and users are told which."""

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tissues import bias, cell_types, embed, mixing, neighbours, purity

import nbvcp as nv
from nbvcp._integration._groups import groups_of_batches
from nbvcp._models.factors import _fitting


def study(seed=0, n_batches=2, sizes=(200, 150, 150), **options):
    rng = np.random.default_rng(seed)
    adata = cell_types(rng, sizes, **options)
    adata.obs["batch"] = rng.integers(n_batches, size=adata.n_obs)
    bias(adata, adata.obs["batch"].to_numpy(), rng)
    return adata


@pytest.fixture(scope="module")
def integrated():
    return embed(study(n_batches=3), batch_key="batch")


def assert_same_embedding(first, second):
    np.testing.assert_allclose(first.obsm["X_nbvcp"], second.obsm["X_nbvcp"], atol=1e-4)


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_a_planted_bias_mixes_and_a_type_of_one_batch_stays_apart(seed):
    adata = study(seed)
    adata = embed(adata[(adata.obs["batch"] == 0) | (adata.obs["type"] != 2)].copy(), batch_key="batch")
    assert mixing(adata, (adata.obs["type"] != 2).to_numpy()) > 0.95
    assert purity(adata) > 0.99


def test_an_effect_that_differs_between_types_mixes():
    adata = study()
    batch = adata.obs["batch"].to_numpy()
    bias(adata, batch * (1 + adata.obs["type"].to_numpy()), np.random.default_rng(1), sd=0.15)
    assert mixing(embed(adata, n_factors=10)) < 0.1
    assert mixing(embed(adata, n_factors=10, batch_key="batch")) > 0.85
    assert purity(adata) > 0.99


def test_samples_that_share_a_kit_mix_with_the_other_kit():
    adata = study(sizes=(400, 300, 300))
    kit = adata.obs["batch"].to_numpy()
    bias(adata, kit * (1 + adata.obs["type"].to_numpy()), np.random.default_rng(1), sd=0.15)
    adata.obs["sample"] = 4 * kit + np.arange(adata.n_obs) % 4
    assert mixing(embed(adata, n_factors=10, batch_key="sample")) > 0.85
    assert purity(adata) > 0.99


@given(st.integers(0, 1000), st.integers(2, 40))
def test_only_batches_with_a_common_bias_form_groups(seed, n_batches):
    rng = np.random.default_rng(seed)
    own = rng.normal(size=(2 * n_batches, 100))
    assert groups_of_batches(own) is None
    kit = np.arange(len(own)) % 2
    groups = groups_of_batches(own + 3 * rng.normal(size=(2, 100))[kit])
    np.testing.assert_array_equal(groups == groups[0], kit == 0)


def test_one_pair_of_replicates_makes_no_groups():
    shifts = np.random.default_rng(0).normal(size=(8, 30))
    shifts[1] = shifts[0]
    assert groups_of_batches(shifts) is None


def test_batches_without_an_effect_are_hardly_moved():
    adata = cell_types(np.random.default_rng(0))
    adata.obs["batch"] = np.arange(500) % 2
    plain = embed(adata.copy()).obsm["X_nbvcp"]
    corrected = embed(adata, batch_key="batch").obsm["X_nbvcp"]
    aligned = corrected @ np.linalg.lstsq(corrected, plain)[0]  # spare factors may come in another order
    assert np.median(np.linalg.norm(aligned - plain, axis=1) / adata.obs["nbvcp_uncertainty"]) < 0.5


def test_many_tiny_batches_mix():
    adata = embed(study(n_batches=40), batch_key="batch")
    assert mixing(adata) > 0.95
    assert purity(adata) > 0.99


def test_small_batches_in_a_large_study_are_corrected(monkeypatch):
    monkeypatch.setattr(_fitting, "_SUBSAMPLE", 300)
    rng = np.random.default_rng(0)
    adata = cell_types(rng, (2000, 2000, 2000), n_genes=100)[rng.permutation(6000)].copy()
    adata.obs["batch"] = batch = np.where(np.arange(6000) < 120, 1 + np.arange(6000) // 30, 0)
    bias(adata, batch, rng)

    def offsets():
        points = pd.DataFrame(adata.obsm["X_nbvcp"])
        residuals = points - points.groupby(adata.obs["type"].to_numpy()).transform("mean")
        return np.linalg.norm(residuals.groupby(batch).mean()[1:], axis=1)

    embed(adata)
    before = offsets()
    embed(adata, batch_key="batch")
    assert (offsets() < 0.35 * before).all()


def test_sorted_lanes_stay_in_place_and_are_named():
    adata = cell_types(np.random.default_rng(0), change=3)
    adata.obs["batch"] = np.array(["whole", "whole", "sorted"])[adata.obs["type"]]
    with pytest.warns(UserWarning, match="match no other, and stay in place: 'sorted', 'whole'"):
        embed(adata, batch_key="batch")
    assert purity(adata) == 1
    assert not adata.uns["nbvcp"]["batch_map"]["shift"].any()
    assert "'sorted'" in nv.get.verdict(adata)


def test_replicates_of_a_sorted_lane_mix_with_one_another_only():
    rng = np.random.default_rng(0)
    adata = cell_types(rng, (200, 200, 200), change=3)
    in_lane = (adata.obs["type"] == 2).to_numpy()
    adata.obs["batch"] = batch = np.where(in_lane, 1 + np.arange(600) % 2, 0)
    bias(adata, np.maximum(batch - 1, 0), rng, sd=0.3)
    with pytest.warns(UserWarning, match="stay in place: '0'"), pytest.warns(UserWarning, match="single population"):
        embed(adata, batch_key="batch")
    assert mixing(adata, in_lane) > 0.9
    assert purity(adata) == 1


def test_a_slice_is_sub_clustered_with_its_parents_matches(integrated):
    part = integrated[integrated.obs["type"] == 0].copy()
    with pytest.warns(UserWarning, match="single population|match no other"):
        embed(ad.AnnData(part.X, part.obs[["type", "batch"]]), batch_key="batch")
    embed(part, batch_key="batch")
    assert part.uns["nbvcp"]["n_cells"] == 200
    assert mixing(part) > 0.9


def test_the_stored_map_serves_any_block_of_cells(integrated):
    for cells in (slice(None, None, -1), slice(7, 8)):
        query = ad.AnnData(integrated.X[cells], integrated.obs[["batch"]][cells])
        assert_same_embedding(nv.tl.project(query, integrated, copy=True), integrated[cells])
    lazy = ad.AnnData(da.from_array(integrated.X.toarray(), chunks=(77, -1)), integrated.obs[["batch"]])
    assert_same_embedding(embed(lazy, batch_key="batch"), integrated)


def test_batches_are_matched_as_users_save_them_and_new_ones_make_a_new_fit(integrated):
    batch = integrated.obs["batch"]
    for labels in (batch.astype(float), [*map(str, batch[:9]), *batch[9:]]):
        query = ad.AnnData(integrated.X, obs=pd.DataFrame({"batch": labels}, integrated.obs_names))
        assert_same_embedding(nv.tl.project(query, integrated, copy=True), integrated)
    halves = [ad.AnnData(integrated.X[batch.to_numpy() == number]) for number in (0, 1)]
    queries = [nv.tl.project(half, integrated, copy=True) for half in halves]
    with pytest.raises(ValueError, match="Not all cells belong"):
        nv.get.expression(ad.concat(queries, merge="first", uns_merge="first", index_unique="-"), "residuals")


def test_renaming_and_reordering_batches_breaks_nothing(integrated):
    adata = integrated.copy()
    swapped = adata.obs["batch"].map({0: "1", 1: "0", 2: "$x_2"})
    adata.obs["batch"] = pd.Categorical(swapped, ["$x_2", "0", "1"])
    adata.obs["nbvcp_batch"] = (
        adata.obs["nbvcp_batch"].cat.rename_categories(list("abc")).cat.reorder_categories(list("cab"))
    )
    pd.testing.assert_frame_equal(nv.get.expression(adata, "fractions"), nv.get.expression(integrated, "fractions"))
    assert_same_embedding(nv.tl.project(ad.AnnData(adata.X, adata.obs[["batch"]]), adata, copy=True), integrated)
    figure = nv.pl.batches(adata, show=False)
    figure.canvas.draw()
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["1", "0", "$x_2"]


def test_several_columns_make_one_batch_of_each_combination(tmp_path):
    adata = study(n_batches=4)
    adata.obs["donor"], adata.obs["kit"] = divmod(adata.obs["batch"], 2)
    assert_same_embedding(embed(adata.copy(), batch_key="batch"), embed(adata, batch_key=("donor", "kit")))
    assert list(adata.obs["nbvcp_batch"].cat.categories) == ["0 / 0", "0 / 1", "1 / 0", "1 / 1"]
    adata.write_h5ad(tmp_path / "fit.h5ad")
    query = ad.AnnData(adata.X, adata.obs[["donor", "kit"]])
    assert_same_embedding(nv.tl.project(query, ad.read_h5ad(tmp_path / "fit.h5ad"), copy=True), adata)
    with pytest.raises(ValueError, match="at least one column"):
        embed(adata, batch_key=[])
    with pytest.raises(KeyError, match="`batch_key` must name a column"):
        embed(adata, batch_key=["donor", "lane"])


def test_odd_columns_get_a_warning():
    adata = study()
    adata.obs["batch"] = adata.obs["batch"].where(adata.obs["batch"] == 0)
    with pytest.warns(UserWarning, match=f"{adata.obs['batch'].isna().sum()} cells have no label"):
        embed(adata, batch_key="batch")
    adata.obs["barcode"] = adata.obs_names
    with pytest.warns(UserWarning, match="its own batch"), pytest.warns(UserWarning, match="and 492 more"):
        embed(adata, batch_key="barcode")
    assert purity(adata) > 0.99


def test_the_plot_and_the_verdict_report_the_mixing(integrated, fits):
    adata = integrated[(integrated.obs["batch"] != 1) | (integrated.obs["type"] != 2)]
    batch = adata.obs["batch"].to_numpy()
    foreign = (batch[neighbours(adata)] != batch[:, None]).mean(1)
    expected = (len(batch) - np.bincount(batch)[batch]) / (len(batch) - 1)
    of_mixing, of_moves, of_populations, _ = nv.pl.batches(adata, groupby="type", show=False).axes
    before, after = (line.get_xdata() for line in of_mixing.lines[1:])
    np.testing.assert_allclose(after, pd.Series(foreign / expected).groupby(batch).mean(), atol=0.005)
    assert (before < 0.1).all()
    assert (of_moves.containers[0].datavalues > 1).all()
    np.testing.assert_array_equal(of_populations.lines[0].get_xydata(), [[2, 1]])
    assert f"Mixing is {np.mean(foreign / expected):.2f}" in nv.get.verdict(adata)
    with pytest.raises(ValueError, match="has no batches"):
        nv.pl.batches(fits("factors"))

"""Which counts and which totals each function uses."""

import anndata as ad
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import FEW_GENES, assert_same_results, dense
from scipy import sparse

import nbvcp as nv


@pytest.fixture
def pbmc():
    return nv.datasets.pbmc()


def fresh(matrix):
    return nv.pp.normalize(ad.AnnData(matrix), copy=True)


@pytest.mark.parametrize("in_place", [False, True])
def test_thinned_counts_get_their_own_totals_after_a_gene_is_dropped(pbmc, in_place):
    part = nv.tl.nbvcp(pbmc, copy=True)[:, 1:].copy()
    nv.pp.thin(part, np.tile([1, 0.25], 350))
    expected = fresh(part.layers["thinned"])
    if in_place:
        part.X = part.layers.pop("thinned")
    with pytest.warns(UserWarning, match="is of other counts"):
        nv.pp.normalize(part, layer=None if in_place else "thinned")
    np.testing.assert_array_equal(dense(part.X), dense(expected.X))
    assert "nbvcp_capture" in part.obs
    with pytest.raises(ValueError, match="other counts"):
        nv.get.expression(part, "denoised")


def test_a_layer_that_differs_in_one_count_is_not_taken_for_the_recorded_one(pbmc):
    part = nv.pp.normalize(pbmc, copy=True)[:, 1:].copy()
    part.layers["edited"] = part.layers["counts"].copy()
    part.layers["edited"].data[part.layers["edited"].data.argmax()] -= 50
    nv.pp.normalize(part, layer="edited")
    np.testing.assert_array_equal(dense(part.X), dense(fresh(part.layers["edited"]).X))


@pytest.mark.parametrize("model", [{}, {"shared_p": False}, {"n_components": 3}])
@pytest.mark.parametrize("key", ["nbvcp", "other"])
def test_dropping_genes_changes_no_depth(pbmc, model, key):
    nv.pp.normalize(pbmc)
    part = pbmc[:, ::4].copy()
    nv.tl.nbvcp(part, key_added=key, **model)
    np.testing.assert_array_equal(dense(part.layers[f"{key}_log1p"]), dense(part.X))
    cells = part.obs
    if "n_components" in model:  # capture follows the total within a component
        cells = cells[cells[f"{key}_component"] == "0"]
    assert cells[f"{key}_capture"].corr(pbmc.obs["nbvcp_total"]) > (0.8 if "shared_p" in model else 0.9999)


def test_dropping_genes_changes_no_ratio_of_shares(pbmc):
    nv.pp.normalize(pbmc)
    part = pbmc[:, ::4].copy()
    changes = []
    for adata in (part, pbmc):
        nv.tl.markers(adata, "label", groups="CD19+ B")
        table = nv.get.markers(adata).set_index("names").loc[part.var_names].query("mean_group > 0")
        changes.append(table["logfoldchanges"] + adata.uns["nbvcp_markers"]["comparisons"]["offset"].item())
    np.testing.assert_allclose(*changes, atol=1e-5)
    assert part.uns["nbvcp_markers"]["comparisons"]["offset"].item() == 0  # a selection of genes cannot show it


def test_samples_that_were_summed_over_different_genes_are_summed_again(pbmc):
    joined = ad.concat([nv.pp.normalize(part, copy=True) for part in (pbmc[:300], pbmc[300:, :400])])
    nv.pp.normalize(joined)
    np.testing.assert_array_equal(dense(joined.X), dense(fresh(pbmc.X[:, :400]).X))


def test_such_samples_keep_their_totals_once_most_genes_are_dropped(pbmc):
    joined = ad.concat([nv.pp.normalize(part, copy=True) for part in (pbmc[:300, 1:], pbmc[300:, :-1])])[:, ::4].copy()
    assert nv.pp.normalize(joined, copy=True).obs["nbvcp_total"].equals(joined.obs["nbvcp_total"])


def test_masking_and_dropping_genes_commute(pbmc):
    mask = pd.Series(np.arange(765) != 4, pbmc.var_names)
    expected = nv.pp.normalize(pbmc, mask_var=mask, copy=True)
    part = nv.tl.nbvcp(nv.pp.normalize(pbmc, copy=True)[:, ::4], mask_var=mask, copy=True)
    assert part.obs["nbvcp_total"].equals(expected.obs["nbvcp_total"])
    np.testing.assert_array_equal(nv.get.expression(part, "log1p"), dense(expected.X[:, ::4]))


@pytest.mark.parametrize("merge", [None, "same"])
def test_masked_totals_outlast_dropping_genes_and_concat(pbmc, merge):
    mask = pd.Series(np.arange(765) % 5 > 0, pbmc.var_names)
    parts = [nv.pp.normalize(part, mask_var=mask, copy=True)[:, ::4] for part in (pbmc[:300], pbmc[300:])]
    joined = nv.pp.normalize(ad.concat(parts, merge=merge), mask_var=mask, copy=True)
    np.testing.assert_array_equal(joined.obs["nbvcp_total"], dense(pbmc.X)[:, mask].sum(1))


def test_a_fits_mask_does_not_outlive_it(pbmc):
    nv.tl.nbvcp(pbmc, mask_var=np.arange(765) < 300)
    nv.pp.normalize(pbmc)
    nv.tl.nbvcp(pbmc)
    assert pbmc.var["nbvcp_r"].notna().all()


def test_counts_that_are_back_in_x_are_found(fits):
    adata = nv.pp.normalize(fits("default"), copy=True)
    adata.X = adata.layers.pop("counts")
    np.testing.assert_array_equal(nv.get.expression(adata, "log1p"), dense(adata.layers["nbvcp_log1p"]))


def test_another_matrix_with_the_same_obs_has_its_own_depths(pbmc):
    nv.pp.normalize(pbmc)
    other = nv.pp.normalize(ad.AnnData(pbmc.layers["counts"][:, :300], obs=pbmc.obs.copy()), copy=True)
    np.testing.assert_array_equal(dense(other.X), dense(fresh(pbmc.layers["counts"][:, :300]).X))


def test_a_query_with_all_the_genes_has_exact_depths_under_a_cut_reference(pbmc):
    reference = nv.tl.nbvcp(pbmc, copy=True)
    nv.tl.project(pbmc, reference[:, ::4])
    np.testing.assert_array_equal(dense(pbmc.layers["nbvcp_log1p"]), dense(reference.layers["nbvcp_log1p"]))


@pytest.mark.parametrize("first", [nv.pp.normalize, nv.tl.nbvcp])
def test_a_sub_cluster_gets_a_new_reference(pbmc, first):
    deep = np.asarray(pbmc.X.sum(1)).ravel() > 700
    expected = fresh(pbmc.X[deep])
    part = nv.pp.normalize(first(pbmc, reference_depth=100, copy=True)[deep], copy=True)
    np.testing.assert_array_equal(dense(part.X), dense(expected.X))
    if first is nv.tl.nbvcp:
        np.testing.assert_array_equal(nv.get.expression(part, "log1p"), dense(expected.X))
        np.testing.assert_array_equal(dense(part.layers["nbvcp_log1p"]), dense(expected.X))


def test_a_projection_keeps_its_units_in_x(pbmc):
    query = nv.tl.project(pbmc[500:, 100:], nv.tl.nbvcp(pbmc[:500], reference_depth=300, copy=True), copy=True)
    layer = query.layers["nbvcp_log1p"]
    nv.pp.normalize(query)
    assert (layer != query.X).nnz == 0


def test_x_has_one_record_of_its_units(pbmc):
    nv.pp.normalize(pbmc, reference_depth=100)
    nv.pp.normalize(pbmc, reference_depth=300, key_added="second")
    assert "nbvcp_X_reference_depth" not in pbmc.obs
    nv.tl.nbvcp(pbmc)
    assert (pbmc.layers["nbvcp_log1p"] != pbmc.X).nnz == 0


@FEW_GENES
def test_every_function_finds_the_counts_after_they_have_moved(small):
    def everything(adata):
        nv.pp.thin(adata, 0.5)
        nv.pp.split(adata)
        nv.tl.markers(adata, "true_group")
        nv.tl.nbvcp(adata, key_added="second")
        nv.tl.project(adata, small, key_added="third")
        nv.tl.goodness_of_fit(adata)
        tables = nv.get.expression(adata, "denoised"), nv.tl.compare(adata, {"default": {}}), nv.get.markers(adata)
        return [*tables, *(pd.DataFrame(dense(adata.layers[name])) for name in ("thinned", "split_0", "third_norm"))]

    nv.tl.nbvcp(small)
    moved = nv.pp.normalize(small, key_added="x", copy=True)
    for before, after in zip(everything(small.copy()), everything(moved), strict=True):
        pd.testing.assert_frame_equal(before, after)


def test_series_are_aligned_on_their_index(small):
    mask = pd.Series(np.arange(60) < 40, small.var_names)
    expected = nv.tl.nbvcp(small, mask_var=mask.to_numpy(), copy=True)
    assert_same_results(nv.tl.nbvcp(small, mask_var=mask[::-1], copy=True), expected, rtol=0)
    assert list(nv.get.expression(expected, "norm", genes=mask[::-1])) == list(small.var_names[:40])
    nv.pp.thin(small, pd.Series(np.arange(120) < 50, small.obs_names, dtype=float)[::-1])
    assert (small.layers["thinned"][:50] != small.X[:50]).nnz == small.layers["thinned"][50:].nnz == 0
    with pytest.raises(ValueError, match="by its index"):
        nv.pp.normalize(small, mask_var=mask.rename(str.upper))


def with_antibodies(adata, values):
    names = [*adata.var_names, *(f"antibody{k}" for k in range(values.shape[1]))]
    return ad.AnnData(sparse.hstack([adata.X, values], format="csr"), obs=adata.obs, var=pd.DataFrame(index=names))


def test_antibodies_do_not_count_as_depth_or_are_named(pbmc):
    both = with_antibodies(pbmc, np.random.default_rng(0).poisson([900, 300, 5], (700, 3)))
    with pytest.warns(UserWarning, match='decide the depth: antibody0, antibody1.*merge="same"'):
        nv.pp.normalize(both, copy=True)
    both.var["feature_type"] = ["Gene Expression"] * 765 + ["Antibody Capture"] * 3
    nv.pp.normalize(both)
    np.testing.assert_array_equal(dense(both.X)[:, :765], dense(fresh(pbmc.X).X))


def test_features_outside_the_fit_may_be_fractional(small):
    both = with_antibodies(small, np.tile([1, 1.25, 2, 0.5], (120, 1)))
    nv.tl.nbvcp(both, mask_var=np.arange(64) < 60)
    assert_same_results(both[:, :60], nv.tl.nbvcp(small, copy=True), skip=["seed"])
    one, between, two, half = dense(both.layers["nbvcp_log1p"])[:, 60:].T
    np.testing.assert_allclose([between, half], [0.75 * one + 0.25 * two, one / 2], rtol=1e-6)
    np.testing.assert_allclose(nv.get.expression(both, "norm"), dense(both.layers["nbvcp_norm"]))
    nv.pp.normalize(both)
    np.testing.assert_array_equal(nv.get.expression(both, "log1p"), dense(both.X))
    assert "previous_X" not in nv.pp.normalize(both, copy=True).layers


def test_estimated_counts_are_rounded_without_bias():
    values = np.tile([0.2, 1.5, 3, 0], (5000, 1))
    adata = ad.AnnData(values.copy())
    with pytest.raises(ValueError, match="round_counts"):
        nv.pp.normalize(adata)
    nv.pp.round_counts(adata)
    np.testing.assert_array_equal(adata.layers["unrounded"], values)
    np.testing.assert_allclose(dense(adata.X).mean(0), values[0], atol=0.02)
    assert (np.abs(dense(adata.X) - values) < 1).all()
    with pytest.raises(ValueError, match="would be overwritten"):
        nv.pp.round_counts(adata)
    with pytest.raises(ValueError, match="log-transformed"):
        nv.pp.round_counts(nv.pp.normalize(adata, copy=True), key_added="again")


def test_a_jax_array_is_in_memory(small):
    expected = nv.tl.nbvcp(small, copy=True)
    try:
        small.X = jnp.asarray(dense(small.X))
    except ValueError:
        pytest.skip("this anndata takes no JAX arrays")
    nv.tl.nbvcp(small)
    assert sparse.issparse(small.layers["nbvcp_log1p"])
    assert_same_results(small, expected, rtol=0)


def test_transposed_matrices_and_read_counts_are_noticed(pbmc):
    with pytest.raises(ValueError, match="looks transposed"):
        nv.pp.normalize(pbmc.T)
    pbmc.X.data = np.random.default_rng(0).poisson(8 * pbmc.X.data)
    with pytest.warns(UserWarning, match="read counts without UMIs") as caught:
        nv.pp.normalize(pbmc)
    assert caught[0].filename == __file__

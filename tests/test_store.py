"""Stored results: saving, refitting, and projecting."""

from pathlib import Path

import anndata as ad
import numpy as np
import pytest
from helpers import assert_same_results, dense, results

import nbvcp as nv
from nbvcp._analysis._layers import OUTPUTS


@pytest.mark.filterwarnings("ignore:.*(zarr|Zarr|shard)")
@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
@pytest.mark.parametrize("variant", ["default", "constant", "own_p_gates", "groups", "mixture", "factors"])
def test_results_survive_a_file(fits, variant, kind, tmp_path):
    adata = fits(variant)
    nv.tl.goodness_of_fit(adata)
    getattr(adata, f"write_{kind}")(tmp_path / f"fit.{kind}")
    again = getattr(ad, f"read_{kind}")(tmp_path / f"fit.{kind}")
    assert_same_results(again, adata, rtol=0)
    np.testing.assert_equal(again.uns["nbvcp"], adata.uns["nbvcp"])
    np.testing.assert_allclose(nv.get.expression(again, "denoised"), adata.layers["nbvcp_denoised"], rtol=1e-6)


def test_a_second_fit_leaves_nothing_of_the_first_but_its_embedding(fitted):
    embedding = {name: fitted.obsm[name].copy() for name in {"X_nbvcp"} & set(fitted.obsm)}
    nv.tl.goodness_of_fit(fitted)
    nv.tl.nbvcp(fitted, outputs="log1p")
    fresh = nv.tl.nbvcp(ad.AnnData(fitted.X), outputs="log1p", copy=True)
    fresh.obsm.update(embedding)
    assert_same_results(fitted, fresh, rtol=0)
    np.testing.assert_equal(fitted.uns["nbvcp"], fresh.uns["nbvcp"])


def test_keys_do_not_disturb_each_other(small):
    nv.tl.nbvcp(small, key_added="nbvcp_other", outputs="resampled")
    nv.tl.nbvcp(small, layer="nbvcp_other_resampled")
    assert "nbvcp_other_r" in small.var
    with pytest.raises(ValueError, match="would be overwritten"):
        nv.tl.nbvcp(small, layer="nbvcp_other_resampled", key_added="nbvcp_other")


def test_the_seed_decides_what_is_random(small):
    first, same, other = (
        nv.tl.nbvcp(small, n_components=2, outputs="resampled", rng=rng, copy=True) for rng in (1, 1, 2)
    )
    assert_same_results(first, same, rtol=0)
    assert (first.layers["nbvcp_resampled"] != other.layers["nbvcp_resampled"]).nnz


def test_format_1_opens_and_plots():
    adata = ad.read_h5ad(Path(__file__).parent / "data" / "format_1.h5ad")
    for key in ("nbvcp", "genewise", "mixture"):
        for kind in set(OUTPUTS) - {"resampled_log1p"}:
            computed = nv.get.expression(adata, kind, key=key)
            np.testing.assert_allclose(computed, dense(adata.layers[f"{key}_{kind}"]), rtol=1e-5, atol=1e-7)
        assert len(nv.pl.diagnostics(adata, key=key, show=False).axes) == 6
    adata.uns["nbvcp"]["format"] += 99
    with pytest.raises(ValueError, match="newer nbvcp"):
        nv.pl.elbo(adata)


def test_every_variant_of_format_1_keeps_its_values():
    adata = ad.read_h5ad(Path(__file__).parent / "data" / "format_1_variants.h5ad")
    layers = [name for name in adata.layers if name not in (None, "counts")]
    assert len(layers) == 9 * 3 + 2 * 6
    for name in layers:
        key, kind = name.split("_")
        np.testing.assert_allclose(nv.get.expression(adata, kind, key=key), dense(adata.layers[name]), 1e-5, 1e-7)
    np.testing.assert_array_equal(dense(nv.pp.normalize(adata, copy=True).X), dense(adata.X))
    nv.tl.nbvcp(adata, outputs="log1p", mask_var=adata.var["nbvcp_r"].notna())
    np.testing.assert_array_equal(dense(adata.layers["nbvcp_log1p"]), dense(adata.X))
    assert "nbvcp_misfit" not in adata.var
    assert "nbvcp_denoised" not in adata.layers


def test_format_2_keeps_its_values_and_its_embedding():
    adata = ad.read_h5ad(Path(__file__).parent / "data" / "format_2.h5ad")
    layers = [name for name in adata.layers if name not in (None, "counts")]
    assert len(layers) == 7 + 3 * 3
    for name in layers:
        key, kind = name.split("_", 1)
        np.testing.assert_allclose(nv.get.expression(adata, kind, key=key), dense(adata.layers[name]), 1e-5, 1e-6)
    nv.tl.project(adata, adata, key="factors", key_added="again")
    # Cells are now placed without their batch's bias, which moves them by a small part of their own uncertainty.
    moved = np.linalg.norm(adata.obsm["X_again"] - adata.obsm["X_factors"], axis=1) / adata.obs["factors_uncertainty"]
    assert np.median(moved) < 0.3
    assert moved.max() < 1
    renamed = ad.read_h5ad(Path(__file__).parent / "data" / "format_2.h5ad")
    renamed.obs["factors_batch"] = renamed.obs["factors_batch"].cat.rename_categories(lambda name: f"lane {name}")
    computed = nv.get.expression(renamed, "residuals", key="factors")
    np.testing.assert_allclose(computed, adata.layers["factors_residuals"], 1e-5, 1e-6)


def test_format_3_keeps_its_values_and_its_map():
    adata = ad.read_h5ad(Path(__file__).parent / "data" / "format_3.h5ad")
    layers = [name for name in adata.layers if name is not None]
    assert len(layers) == 7 + 3
    for name in layers:
        key, kind = name.split("_", 1)
        np.testing.assert_allclose(nv.get.expression(adata, kind, key=key), dense(adata.layers[name]), 1e-5, 1e-5)
    nv.tl.project(adata, adata, key="factors", key_added="again")
    np.testing.assert_allclose(adata.obsm["X_again"], adata.obsm["X_factors"], atol=1e-3)


def test_projecting_the_fitted_cells_reproduces_them(fitted):
    query = ad.AnnData(fitted.X, obs=fitted.obs[["true_group"]], var=fitted.var[[]])[:, ::-1].copy()
    nv.tl.project(query, fitted)
    query.obs = query.obs.drop(columns="nbvcp_novelty", errors="ignore")
    # Factors are summed over the genes in float32, here in another order.
    assert_same_results(query[:, ::-1], fitted, rtol=1e-3 if "X_nbvcp" in fitted.obsm else 1e-5)


@pytest.mark.parametrize("shared_p", [True, False])
def test_projection_allows_for_missing_and_new_genes(shared_p):
    adata = nv.datasets.simulate(400, 1000, p=0.95)
    reference = adata[:300, :950].copy()
    query = adata[300:]
    nv.tl.nbvcp(reference, shared_p=shared_p)
    whole, part = (nv.tl.project(cells, reference, copy=True) for cells in (query, query[:, 300:]))
    for column in ("nbvcp_capture", "nbvcp_total"):
        assert np.median(part.obs[column] / whole.obs[column]) == pytest.approx(1, abs=0.02)
    assert dense(part.layers["nbvcp_log1p"]).mean() == pytest.approx(
        dense(whole.layers["nbvcp_log1p"])[:, 300:].mean(), rel=0.02
    )
    assert part.var["nbvcp_r"][-50:].isna().all()
    assert part.layers["nbvcp_log1p"].nnz == part.X.nnz


@pytest.mark.filterwarnings("ignore:.*names are not unique")
def test_projection_says_why_genes_or_groups_do_not_match(fits):
    reference = fits("groups")
    query = ad.AnnData(reference.X, obs=reference.obs[["true_group"]])
    with pytest.raises(ValueError, match="shares no expressed gene"):
        nv.tl.project(query, reference)
    query.var_names = ["gene0", *reference.var_names[:-1]]
    with pytest.raises(ValueError, match="repeated"):
        nv.tl.project(query, reference)
    query.var_names = reference.var_names
    query.obs["true_group"] = "new"
    with pytest.raises(ValueError, match="no groups named"):
        nv.tl.project(query, reference)
    assert not results(query)


def test_groups_that_were_named_as_floats_still_match(small):
    small.obs["group"] = small.obs["true_group"].astype(float).astype(str)
    nv.tl.nbvcp(small, groupby="group")
    query = ad.AnnData(small.X, small.obs[["group"]].astype(float), small.var[[]])
    nv.tl.project(query, small)
    np.testing.assert_allclose(query.obs["nbvcp_capture"], small.obs["nbvcp_capture"], rtol=1e-5)


@pytest.mark.parametrize("merge", [None, "first"])
def test_mixed_references_are_noticed(small, merge):
    parts = [
        nv.tl.nbvcp(part, reference_depth=depth, copy=True) for part, depth in ((small[:60], 10), (small[60:], 15))
    ]
    joined = ad.concat(parts, merge=merge, uns_merge=merge)
    with pytest.raises(ValueError, match=r"from 10 to 15 UMIs.*once on the counts of all"):
        nv.get.expression(joined, "log1p")
    nv.tl.nbvcp(joined)
    assert joined.obs["nbvcp_reference_depth"].nunique() == 1


def test_separate_fits_with_one_reference_are_not_read_as_one(small):
    parts = [nv.tl.nbvcp(part, reference_depth=20, copy=True) for part in (small[:60], small[60:])]
    with pytest.raises(ValueError, match="Not all cells belong"):
        nv.get.expression(ad.concat(parts, merge="first", uns_merge="first"), "residuals")


def test_mending_one_thing_does_not_hide_the_other(small):
    halves = (small[:60], 10), (small[60:], 15)
    joined = ad.concat([nv.pp.normalize(part, reference_depth=depth, copy=True) for part, depth in halves])
    with pytest.warns(UserWarning, match="`X` stays as it is"):
        nv.tl.nbvcp(joined, layer="counts")
    joined = ad.concat([nv.tl.nbvcp(part, reference_depth=depth, copy=True) for part, depth in halves])
    nv.pp.normalize(joined, reference_depth=13)
    assert (joined.layers["nbvcp_log1p"] != joined.X).nnz == 0
    nv.tl.nbvcp(joined, layer="counts")
    assert (joined.layers["nbvcp_log1p"] != joined.X).nnz == 0


@pytest.mark.parametrize("step", [nv.tl.goodness_of_fit, nv.pl.zeros, lambda a: nv.get.expression(a, "norm")])
@pytest.mark.parametrize("genes", [slice(None), slice(1, None)], ids=["all genes", "one dropped"])
def test_counts_that_changed_since_the_fit_are_refused(fits, step, genes):
    adata = fits("default")[:, genes].copy()
    nv.pp.thin(adata, np.where(np.arange(200) < 190, 1, 0.5))
    adata.X = adata.layers.pop("thinned")
    with pytest.raises(ValueError, match="not the counts that were fitted"):
        step(adata)

"""Nothing of the user's is removed or replaced, in memory or on disk."""

from itertools import count

import anndata as ad
import h5py
import numpy as np
import pytest
from helpers import FEW_GENES, assert_same_results, dense

import nbvcp as nv

pytestmark = pytest.mark.filterwarnings("ignore:.*(zarr|Zarr|shard)")


@pytest.mark.parametrize("step", [nv.pp.normalize, nv.tl.nbvcp])
def test_keys_that_only_look_like_ours_stay(small, step):
    small.obs["rna_group"] = "mine"
    small.var["rna_p"] = 1.0
    small.layers["rna_denoised"] = small.X.copy()
    for _ in range(2):
        step(small, key_added="rna")
        small = ad.concat([small[:50], small[50:]], merge="same")
    assert (small.obs["rna_group"] == "mine").all()
    assert "rna_p" in small.var
    assert small.layers["rna_denoised"].dtype == np.int32


@pytest.mark.parametrize(
    "step",
    [
        lambda adata: nv.pp.normalize(adata, key_added="mine"),
        lambda adata: nv.tl.nbvcp(adata, key_added="mine"),
        lambda adata: nv.tl.nbvcp(adata, key_added="nbvcp_relative"),
        lambda adata: nv.tl.nbvcp(adata, key_added="notes"),
        lambda adata: nv.tl.markers(adata, "true_group", key_added="notes"),
        lambda adata: nv.tl.markers(adata, "true_group", key_added="nbvcp"),
        lambda adata: nv.pp.thin(adata, 0.5, key_added="spliced"),
        lambda adata: nv.pp.thin(adata, 0.5, key_added="nbvcp_norm"),
    ],
    ids=count(),
)
def test_what_is_in_the_way_is_named_and_kept(fits, step):
    adata = fits("default")
    adata.obs["mine_total"] = 1
    adata.uns["notes"] = "mine"
    adata.layers["spliced"] = adata.X.copy()
    before = adata.copy()
    with pytest.raises(ValueError, match="would be overwritten"):
        step(adata)
    assert adata.obs.equals(before.obs)
    assert_same_results(adata, before, rtol=0)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("step", [nv.pp.normalize, nv.tl.nbvcp])
def test_keys_that_would_share_a_private_array_are_refused(small, step, order):
    steps = [lambda: nv.pp.thin(small, 0.5, key_added="half"), lambda: step(small, key_added="half_thin")]
    first, second = steps[::order]
    first()
    with pytest.raises(ValueError, match="serves another result"):
        second()
    first()


def test_a_fit_keeps_the_column_that_it_is_grouped_by(fits):
    adata = fits("mixture")
    components = adata.obs["nbvcp_component"].copy()
    nv.tl.nbvcp(adata, groupby="nbvcp_component")
    assert adata.obs["nbvcp_component"].equals(components)
    assert "nbvcp_membership" not in adata.obsm


def test_a_fit_can_be_replaced_after_obs_was(fits):
    adata = fits("own_p")
    adata.obs = adata.obs[[]]
    nv.tl.nbvcp(adata)
    assert_same_results(adata, nv.tl.nbvcp(ad.AnnData(adata.X), copy=True), rtol=0)


def scanpy_normalised(adata, copy):
    adata = adata.copy()
    adata.layers["counts"] = adata.X.copy()
    adata.X = adata.X.log1p()
    return adata


@pytest.mark.parametrize("layer", [None, "counts"])
@pytest.mark.parametrize("normalise", [nv.pp.normalize, scanpy_normalised])
@pytest.mark.parametrize("step", [nv.pp.normalize, nv.tl.nbvcp, nv.pp.split])
def test_a_raw_sample_joined_to_a_normalised_one_is_not_erased(small, step, normalise, layer):
    joined = ad.concat([normalise(small[:60], copy=True), small[60:]], join="outer")
    with pytest.raises(ValueError, match="60 cells have counts in `X` but none in"):
        step(joined, layer=layer)
    np.testing.assert_array_equal(dense(joined.X[60:]), dense(small.X[60:]))


@pytest.mark.parametrize("kind", ["zarr", "h5ad"])
@pytest.mark.parametrize("step", [nv.pp.normalize, nv.tl.nbvcp, lambda adata: nv.pp.thin(adata, 0.5)])
def test_a_lazy_object_cannot_erase_its_source(small, tmp_path, kind, step):
    source = tmp_path / f"x.{kind}"
    read = getattr(ad, f"read_{kind}")
    small.obsm["table"] = small.obs.copy()
    small.uns["table"] = {"inner": small.var.copy()}
    getattr(small, f"write_{kind}")(source)
    lazy = ad.experimental.read_lazy(source)
    for adata in (lazy, lazy, small):
        step(adata)
    with pytest.raises(NotImplementedError):
        getattr(lazy, f"write_{kind}")(source)
    with pytest.raises(FileExistsError):
        nv.io.write(lazy, source)
    assert read(source).X.sum() == small.layers.get("counts", small.X).sum()
    nv.io.write(lazy, tmp_path / f"new.{kind}")
    saved = read(tmp_path / f"new.{kind}")
    np.testing.assert_array_equal(dense(saved.X), dense(small.X))
    assert set(saved.layers) == set(small.layers)
    assert saved.obsm["table"].shape == small.obsm["table"].shape
    assert saved.uns["table"]["inner"].shape == small.uns["table"]["inner"].shape


@pytest.mark.filterwarnings("ignore:.*not unique")
@FEW_GENES
def test_names_are_read_even_if_the_index_was_not_loaded(small, tmp_path):
    small.write_h5ad(tmp_path / "x.h5ad")
    lazy = ad.experimental.read_lazy(tmp_path / "x.h5ad", load_annotation_index=False)
    reference = nv.tl.nbvcp(small, copy=True)
    for adata in (lazy, small):
        nv.tl.markers(adata, "true_group")
        nv.tl.project(adata, reference)
    assert nv.get.markers(lazy)["names"].equals(nv.get.markers(small)["names"])
    tables = [nv.get.expression(adata, "norm", genes="gene3", cells="cell7") for adata in (lazy, small)]
    assert tables[0].to_dict() == tables[1].to_dict()


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
@pytest.mark.parametrize("step", [nv.pp.normalize, nv.tl.nbvcp])
def test_lazy_tables_without_columns_give_no_warning(small, tmp_path, step):
    ad.AnnData(small.X).write_h5ad(tmp_path / "bare.h5ad")
    lazy = ad.experimental.read_lazy(tmp_path / "bare.h5ad")
    step(lazy)
    np.testing.assert_array_equal(lazy.obs["nbvcp_total"], dense(small.X).sum(1))


def test_an_old_dense_file_gets_lazy_layers(small, tmp_path):
    small.X = dense(small.X)
    small.write_h5ad(tmp_path / "old.h5ad")
    with h5py.File(tmp_path / "old.h5ad", "r+") as file:
        file["X"].attrs.clear()
    backed = ad.read_h5ad(tmp_path / "old.h5ad", backed="r")
    nv.tl.nbvcp(backed)
    assert_same_results(backed, nv.tl.nbvcp(small, copy=True), rtol=0)


def test_a_long_seed_can_be_saved(small, tmp_path):
    nv.tl.nbvcp(small, rng=2**127)
    small.write_h5ad(tmp_path / "x.h5ad")
    assert int(ad.read_h5ad(tmp_path / "x.h5ad").uns["nbvcp"]["params"]["rng"]) == 2**127

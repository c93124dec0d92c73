"""The names under which the marker test stores its comparisons."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from hypothesis import given
from hypothesis import strategies as st
from studies import comparisons, study

import nbvcp as nv
from nbvcp._analysis.markers import Design
from nbvcp._anndata._marker_names import comparison_names
from nbvcp._models import Labels

AWKWARD = st.lists(st.sampled_from(["a", ":", "_", " | ", " (2)"]), min_size=1, max_size=3).map("".join)


@pytest.fixture
def adata():
    adata = study("paired", n_genes=150)
    adata.obs["type"] = np.array(["CD4: naive", "CD4_ naive"])[np.arange(adata.n_obs) % 2]
    return adata


@given(st.lists(AWKWARD, min_size=1, unique=True), st.lists(AWKWARD, min_size=2, unique=True))
def test_names_differ_and_have_no_colon(strata, groups):
    codes = np.zeros(1, dtype=int)
    names = comparison_names(Design(Labels(codes, groups), Labels(codes, strata), None, None, codes, True, ())).ravel()
    assert len(set(names)) == len(strata) * len(groups)
    assert ":" not in "".join(names)


@pytest.mark.filterwarnings("ignore:.*[zZ]arr")
@pytest.mark.parametrize(
    "options", [{"groupby": "type"}, {"groupby": "condition", "within": "type", "sample": "donor"}]
)
def test_results_survive_zarr_with_the_users_labels(adata, options, tmp_path):
    nv.tl.markers(adata, **options)
    adata.write_zarr(tmp_path / "x.zarr")
    saved = ad.read_zarr(tmp_path / "x.zarr")
    table = nv.get.markers(saved)
    pd.testing.assert_frame_equal(table, nv.get.markers(adata))
    assert set(table["within" if "within" in options else "group"]) == set(adata.obs["type"])
    assert sc.pl.rank_genes_groups_dotplot(saved, key="nbvcp_markers", n_genes=2, dendrogram=False, show=False)


def test_scanpy_finds_a_reference_whose_label_has_a_colon(adata):
    nv.tl.markers(adata, "type", reference="CD4: naive")
    params = adata.uns["nbvcp_markers"]["params"]
    in_reference = adata.obs[params["groupby"]] == params["reference"]
    np.testing.assert_array_equal(in_reference, adata.obs["type"] == "CD4: naive")


def test_names_that_would_collide_under_within_stay_apart(adata):
    adata.obs["type"] = adata.obs["type"].map({"CD4: naive": "a | b", "CD4_ naive": "a"})
    adata.obs["condition"] = adata.obs["condition"].map({"ctrl": "c", "stim": "b | c"})
    nv.tl.markers(adata, "condition", within="type")
    assert adata.obs["nbvcp_markers_groups"].nunique() == 4
    alone = nv.tl.markers(adata[adata.obs["type"] == "a"], "condition", copy=True)
    np.testing.assert_array_equal(
        nv.get.markers(adata, "b | c", within="a")["scores"], nv.get.markers(alone, "b | c")["scores"]
    )


@pytest.mark.parametrize("kind", ["float64", "float32", "Int64", "category", object])
def test_whole_numbers_keep_their_names_beside_a_missing_label(adata, kind):
    adata.obs["cluster"] = (adata.obs["donor"] % 2).where(np.arange(adata.n_obs) > 0).astype(kind)
    for group, reference in (("1", "0"), (1, 0), ("1.0", "0.0")):
        nv.tl.markers(adata, "cluster", groups=group, reference=reference)
        assert nv.get.markers(adata, group)["group"].unique().tolist() == ["1"]
        assert adata.uns["nbvcp_markers"]["params"]["reference"] == "0"


def test_whole_numbers_keep_their_names_as_cell_types_and_samples(adata):
    labelled = np.arange(adata.n_obs) > 0
    adata.obs["type"] = np.where(labelled, np.arange(adata.n_obs) % 2, np.nan)
    adata.obs["donor"] = adata.obs["donor"].where(labelled)
    with pytest.warns(UserWarning, match="have no value"):
        nv.tl.markers(adata, "condition", reference="ctrl", sample="donor", within="type")
    assert comparisons(adata)["name"].tolist() == ["0 | stim", "1 | stim"]
    assert set(adata.uns["nbvcp_markers"]["samples"]["sample"]) == set("01234")


def test_fractions_keep_their_names(adata):
    adata.obs["dose"] = adata.obs["donor"] % 2 / 2
    nv.tl.markers(adata, "dose")
    assert comparisons(adata)["group"].tolist() == ["0.0", "0.5"]


@pytest.mark.filterwarnings("ignore:The method rename_categories is deprecated")
def test_renamed_groups_are_followed(adata):
    adata.obs["condition"] = adata.obs["condition"].astype("category")
    nv.tl.markers(adata, "condition", sample="donor")
    before = nv.get.markers(adata, "stim")
    adata.rename_categories("condition", ["stim", "IFN"])
    pd.testing.assert_frame_equal(nv.get.markers(adata, "IFN"), before.assign(group="IFN"), check_dtype=False)
    assert comparisons(adata)["name"].tolist() == comparisons(adata)["group"].tolist() == ["stim", "IFN"]
    assert set(adata.uns["nbvcp_markers"]["samples"]["group"]) == {"stim", "IFN"}


@pytest.mark.filterwarnings("ignore:The method rename_categories is deprecated")
def test_renamed_comparisons_keep_their_cell_types(adata):
    nv.tl.markers(adata, "condition", within="type")
    before = nv.get.markers(adata)
    adata.rename_categories("nbvcp_markers_groups", list("abcd"))
    pd.testing.assert_frame_equal(nv.get.markers(adata), before)
    assert comparisons(adata)["name"].tolist() == list("abcd")

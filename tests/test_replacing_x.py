"""What happens to `X` after `normalize`, and where the counts are then found."""

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from helpers import dense
from scipy import sparse

import nbvcp as nv


@pytest.fixture
def pbmc():
    return nv.datasets.pbmc()


def corrected(counts):
    """Take away some ambient molecules, as SoupX does."""
    counts = dense(counts)
    soup = 0.05 * np.outer(counts.sum(1), counts.sum(0) / counts.sum())
    return sparse.csr_matrix(np.maximum(counts - soup, 0))


def log_normalised(counts, **options):
    adata = ad.AnnData(counts.astype(np.float32))
    sc.pp.normalize_total(adata, **options)
    return adata.X.log1p()


@pytest.mark.parametrize("correct", [corrected, lambda counts: 0.9 * counts], ids=["soup", "share"])
def test_corrected_counts_in_x_are_asked_about_and_can_be_rounded(pbmc, correct):
    nv.pp.normalize(pbmc)
    pbmc.X = matrix = correct(pbmc.layers["counts"])
    for step in (nv.pp.normalize, nv.tl.nbvcp, nv.pp.split, nv.get.summary, lambda a: nv.tl.markers(a, "label")):
        with pytest.raises(ValueError, match="either could be the counts"):
            step(pbmc)
    assert (matrix != pbmc.X).nnz == 0
    nv.pp.round_counts(pbmc)
    np.testing.assert_array_equal(nv.tl.nbvcp(pbmc, copy=True).obs["nbvcp_total"], dense(pbmc.X).sum(1))


def test_corrected_counts_that_repeat_by_chance_are_not_taken_for_logs():
    """Few molecules measure the soup, so rare genes lose exactly the same amount."""
    counts = nv.datasets.simulate(100, 5000, r=np.geomspace(0.003, 3, 5000), p=0.9).X
    adata = ad.AnnData(corrected(counts))
    nv.pp.round_counts(adata)
    assert adata.X.sum() == pytest.approx(adata.layers["unrounded"].sum(), rel=0.01)


@pytest.mark.parametrize("first", [True, False])
def test_normalizing_a_layer_keeps_whatever_else_x_held(pbmc, first):
    if first:
        pbmc.layers["counts"] = pbmc.X.copy()
    else:
        nv.pp.normalize(pbmc)
    matrices = {"previous_X": corrected(pbmc.layers["counts"]), "previous_X_2": 2 * pbmc.layers["counts"]}
    for matrix in matrices.values():
        pbmc.X = matrix.copy()
        nv.pp.normalize(pbmc, layer="counts")
    for name, matrix in matrices.items():
        assert (pbmc.layers[name] != matrix).nnz == 0


def test_our_own_x_is_discarded_unless_one_value_was_changed(pbmc):
    part = nv.pp.normalize(pbmc, copy=True)[::-2, ::-3].copy()
    nv.tl.nbvcp(part, mask_var=np.arange(part.n_vars) > 5, outputs=())
    nv.pp.normalize(part, reference_depth=100)
    assert set(part.layers) - {None} == {"counts"}
    part.X.data[-1] *= 1.001
    edited = part.X.copy()
    nv.pp.normalize(part)
    assert (part.layers["previous_X"] != edited).nnz == 0


@pytest.mark.filterwarnings("ignore:zero-centering")
@pytest.mark.parametrize("options", [{}, {"zero_center": False}, {"zero_center": False, "max_value": 3}])
def test_the_counts_are_found_after_scaling(pbmc, options):
    expected = nv.pp.normalize(pbmc, copy=True)[:, ::2]
    part = expected.copy()
    sc.pp.scale(part, **options)
    assert nv.get.summary(part).equals(nv.get.summary(expected))
    with pytest.raises(ValueError, match=r"looks normalised|negative value"):
        nv.pp.round_counts(part)
    nv.pp.normalize(part)
    np.testing.assert_array_equal(dense(part.X), dense(expected.X))


@pytest.mark.parametrize("genes", [slice(None), slice(None, None, 3)], ids=["all genes", "a third"])
def test_the_getters_find_the_fitted_counts_after_scanpys_normalisation(fits, genes):
    adata = fits("default")
    summary = nv.get.summary(adata[:, genes])
    adata.layers["counts"] = adata.X.copy()
    adata.X = log_normalised(adata.X)
    adata = adata[:, genes].copy()
    np.testing.assert_allclose(nv.get.expression(adata, "denoised"), adata.layers["nbvcp_denoised"], rtol=1e-6)
    assert nv.get.summary(adata).equals(summary)


@pytest.mark.parametrize("key_added", [None, "placed"])
def test_projecting_brings_a_normalised_x_to_the_references_units(pbmc, key_added):
    reference = nv.pp.normalize(nv.tl.nbvcp(pbmc, reference_depth=250, copy=True), copy=True)
    query = nv.pp.normalize(pbmc[400:], copy=True)
    nv.tl.project(query, reference, key_added=key_added)
    np.testing.assert_array_equal(dense(query.X), dense(reference.X[400:]))
    assert query.obs.filter(like="_X_reference_depth").stack().unique() == [250]


def test_projecting_leaves_an_x_that_is_not_ours_and_says_how_to_mend_it(pbmc):
    reference = nv.tl.nbvcp(pbmc, reference_depth=250, copy=True)
    query = nv.pp.normalize(pbmc[400:], copy=True)
    query.X = scaled = sc.pp.scale(dense(query.X))
    with pytest.warns(UserWarning, match="`X` stays as it is"):
        nv.tl.project(query, reference)
    np.testing.assert_array_equal(query.X, scaled)
    nv.pp.normalize(query)
    np.testing.assert_array_equal(dense(query.X), dense(reference.layers["nbvcp_log1p"][400:]))


NORMALISED = {
    "Scanpy's": log_normalised,
    "per 10,000": lambda counts: log_normalised(counts, target_sum=1e4),
    "some genes": lambda counts: log_normalised(counts)[:, ::3],
    "base 2": lambda counts: log_normalised(counts) / np.log(2),
    "only logged": lambda counts: counts.log1p(),
    "not logged": lambda counts: log_normalised(counts, target_sum=1e6).expm1(),
    "corrected first": lambda counts: log_normalised(corrected(counts)),
    "ours": lambda counts: nv.pp.normalize(ad.AnnData(counts), copy=True).X,
    "after empty rows": lambda counts: sparse.vstack([0 * counts, log_normalised(counts)], format="csr"),
}


@pytest.mark.parametrize("kind", NORMALISED)
def test_normalised_values_are_not_rounded_even_without_scanpys_mark(pbmc, kind):
    adata = ad.AnnData(NORMALISED[kind](pbmc.X))
    adata.layers["values"] = adata.X.copy()
    for layer in (None, "values"):
        with pytest.raises(ValueError, match="looks normalised or log-transformed"):
            nv.pp.round_counts(adata, layer=layer)
    assert "unrounded" not in adata.layers

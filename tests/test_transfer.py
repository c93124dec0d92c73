"""Labels and novelty for new cells."""

import io

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from helpers import NOISE_ALONE, dense
from scipy import sparse
from sklearn.metrics import roc_auc_score
from tissues import bias, cell_types, embed

import nbvcp as nv

pytestmark = pytest.mark.filterwarnings("ignore:.*under half the reference")


@pytest.fixture(scope="module")
def cells():
    """A reference that lacks the fourth type, and a query of another batch."""
    rng = np.random.default_rng(0)
    adata = cell_types(rng, (400, 300, 250, 150), change=2.5)[rng.permutation(1100)].copy()
    adata.var_names = [f"Gene{i}" for i in range(300)]
    reference = adata[:700][adata.obs["type"][:700] != 3].copy()
    query = adata[700:].copy()
    bias(query, np.ones(400, int), rng)
    return embed(reference), query


@pytest.fixture
def reference(cells):
    return cells[0].copy()


@pytest.fixture
def known(cells):
    return cells[1][cells[1].obs["type"] != 3].copy()


def labelled(query, reference, **options):
    return nv.tl.project(query, reference, labels="type", copy=True, **options).obs


def accuracy(obs):
    return np.mean(obs["nbvcp_label"].astype(str) == obs["type"].astype(str))


def test_a_missing_type_is_unknown_and_the_others_are_right(cells):
    reference, query = cells
    with pytest.warns(UserWarning, match="unlike anything in the reference, and are labelled 'unknown'"):
        obs = labelled(query, reference)
    novel = obs["type"] == 3
    assert roc_auc_score(novel, obs["nbvcp_novelty"]) > 0.98
    assert (obs["nbvcp_label"][novel] == "unknown").mean() > 0.9
    assert (obs["nbvcp_label_confidence"][obs["nbvcp_label"] == "unknown"] == 0).all()
    assert accuracy(obs[~novel]) > 0.97


@pytest.mark.filterwarnings("ignore:The genes that both objects have")
def test_a_new_batch_is_aligned_by_default_even_with_half_the_genes(reference, known):
    query = nv.tl.project(known[:, ::2], reference, labels="type", copy=True)
    assert accuracy(query.obs) > 0.98
    centres = [pd.DataFrame(x.obsm["X_nbvcp"]).groupby(x.obs["type"].to_numpy()).mean() for x in (reference, query)]
    assert np.linalg.norm(centres[0] - centres[1], axis=1).max() < 0.25 * np.linalg.norm(centres[0], axis=1).min()


def test_cells_like_the_references_are_not_moved(reference):
    part = reference[reference.obs["type"] == 1][:40]
    query = nv.tl.project(ad.AnnData(part.X, var=part.var[[]]), reference, copy=True)
    np.testing.assert_allclose(query.obsm["X_nbvcp"], part.obsm["X_nbvcp"], atol=1e-4)
    assert (query.obs["nbvcp_novelty"] < 0.3).all()
    assert "nbvcp_label" not in query.obs


@pytest.mark.filterwarnings("ignore:These batches", "ignore:Batches of under", "ignore:.*unlike anything")
@pytest.mark.parametrize("n_cells", [1, 8, 1000])
def test_one_population_alone_keeps_its_label_or_its_novelty(cells, n_cells):
    reference, query = cells
    for kind, label in enumerate(["0", "1", "2", "unknown"]):
        obs = labelled(query[query.obs["type"] == kind][:n_cells], reference)
        assert (obs["nbvcp_label"] == label).mean() > 0.85


@NOISE_ALONE  # the types differ that little
def test_confidence_is_calibrated_where_types_overlap():
    rng = np.random.default_rng(0)
    adata = cell_types(rng, (900, 900), change=0.22)[rng.permutation(1800)].copy()
    obs = labelled(adata[1000:], embed(adata[:1000].copy()))
    confidence = obs["nbvcp_label_confidence"]
    assert 0.7 < accuracy(obs) < 0.97
    assert accuracy(obs[confidence >= 0.9]) >= 0.9
    assert confidence.mean() == pytest.approx(accuracy(obs), abs=0.05)


def test_unlabelled_cells_and_a_label_called_unknown(reference, known):
    plain = labelled(known, reference)
    kind = reference.obs["type"]
    reference.obs["type"] = kind.where((kind != 2) & (np.arange(len(kind)) % 4 == 0))
    partial = labelled(known, reference)
    assert accuracy(partial[partial["type"] != 2]) > 0.97
    assert (partial["nbvcp_label"][partial["type"] == 2] == "unknown").mean() > 0.95
    np.testing.assert_allclose(partial["nbvcp_novelty"], plain["nbvcp_novelty"])
    reference.obs["type"] = kind.map({0: "a", 1: "unknown", 2: "c"})
    named = labelled(known, reference)
    assert list(named["nbvcp_label"].cat.categories) == ["a", "c", "unknown"]
    assert named["nbvcp_label_confidence"][named["type"] == 1].mean() > 0.9
    reference.obs["type"] = np.nan
    with pytest.raises(ValueError, match="labels fewer than"):
        labelled(known, reference)


def test_genes_are_matched_in_another_letter_case(reference, known, scanpy_settings):
    plain = labelled(known, reference)
    scanpy_settings(logfile=(log := io.StringIO()), verbosity=2)
    known.var_names = [known.var_names[0], *known.var_names[1:].str.upper()]
    pd.testing.assert_frame_equal(labelled(known, reference), plain)
    assert "matching 299 genes in another letter case, such as 'GENE1' as 'Gene1'" in log.getvalue()
    known.var_names = ["gene1", *known.var_names[1:]]
    assert nv.tl.project(known, reference, copy=True).var["nbvcp_r"].isna().sum() == 2


def test_a_slice_of_the_reference_places_cells_alike_or_says_what_it_lacks(reference, known):
    whole = nv.tl.project(known, reference, copy=True)
    for n_cells in (300, 1):
        of_slice = nv.tl.project(known, reference[:n_cells], copy=True)
        np.testing.assert_array_equal(of_slice.obsm["X_nbvcp"], whole.obsm["X_nbvcp"])
    with pytest.warns(UserWarning, match="has lost 50 of the 300 genes"):
        nv.tl.project(known, reference[:, :250], copy=True)


def test_a_query_streams(reference, known, monkeypatch):
    plain = labelled(known, reference)
    monkeypatch.setattr("nbvcp._analysis.transfer._labels._CELLS_AT_ONCE", 90)
    known.X = da.from_array(dense(known.X), chunks=(70, -1))
    pd.testing.assert_frame_equal(labelled(known, reference), plain, atol=1e-3)


def test_barcodes_in_the_query_change_no_cell(reference, known):
    barcodes = ad.AnnData(sparse.csr_matrix(np.random.default_rng(0).poisson(0.01, (200, 300))), var=known.var[[]])
    obs = labelled(ad.concat([known, barcodes], join="outer", index_unique="-"), reference)
    np.testing.assert_allclose(
        obs["nbvcp_novelty"][: known.n_obs], labelled(known, reference)["nbvcp_novelty"], atol=1e-3
    )
    assert np.isfinite(obs["nbvcp_novelty"]).all()


def test_the_columns_are_ours_and_go_with_the_fit(reference, known, fits, tmp_path):
    known.obs["nbvcp_label"] = "mine"
    with pytest.raises(ValueError, match="would be overwritten"):
        labelled(known, reference)
    nv.tl.project(known, reference)
    assert (known.obs.pop("nbvcp_label") == "mine").all()
    nv.tl.project(known, reference, labels="type")
    known.write_h5ad(tmp_path / "query.h5ad")
    again = embed(ad.read_h5ad(tmp_path / "query.h5ad"))
    assert not again.obs.columns.str.contains("label|novelty").any()
    with pytest.raises(KeyError, match="`labels` must name a column"):
        nv.tl.project(known, reference, labels="kind")
    with pytest.raises(ValueError, match="`labels` need an embedding"):
        nv.tl.project(known, fits("default"), labels="true_group")

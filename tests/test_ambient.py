"""The marker test's bound on ambient RNA."""

import io

import anndata as ad
import numpy as np
import pytest
from studies import study

import nbvcp as nv

INDUCED = [str(gene) for gene in range(540, 560)]


def tissue(contamination):
    """B cells respond in genes 0 to 59. Monocytes alone have genes 540 to 599, and induce the first 20 of those."""
    rng = np.random.default_rng(0)
    cells = study("paired", 1)
    monocytes = study("paired", 2)
    cells.X[:, 540:] = 0
    monocytes.X[:, 540:] = rng.poisson(10, (monocytes.n_obs, 60))
    resting = (monocytes.obs["condition"] == "ctrl").to_numpy()
    monocytes.X[resting, 540:560] = rng.poisson(0.3, (resting.sum(), 20))
    adata = ad.concat({"B": cells, "monocyte": monocytes}, label="type", index_unique="-")
    clean = adata.X.copy()
    for condition in ("ctrl", "stim"):
        arm = (adata.obs["condition"] == condition).to_numpy()
        pool = clean[arm].sum(0) / clean[arm].sum()
        adata.X[arm] += rng.poisson(contamination * clean[arm].sum(1, keepdims=True) * pool)
    return adata


def analysed(adata):
    return nv.tl.markers(adata, "condition", reference="ctrl", sample="donor", within="type", copy=True)


def hits(adata, **options):
    return set(nv.get.markers(adata, within="B", pval_cutoff=0.05, **options)["names"])


@pytest.mark.parametrize("contamination", [0.05, 0.2])
def test_hits_from_the_soup_are_left_out_and_the_real_ones_stay(contamination, scanpy_settings):
    adata = analysed(tissue(contamination))
    log = io.StringIO()
    scanpy_settings(logfile=log, verbosity=2)
    everything = hits(adata, keep_ambient=True)
    assert not log.getvalue()
    kept = hits(adata)
    assert "ambient RNA could explain" in log.getvalue()
    assert set(INDUCED) <= everything - kept
    real = {gene for gene in everything if int(gene) < 60}
    assert len(real & kept) >= 0.95 * len(real) > 40
    assert len(nv.get.markers(adata, within="B")) == adata.n_vars
    assert set(INDUCED) <= set(nv.get.markers(adata, within="monocyte", pval_cutoff=0.05)["names"])


def test_the_share_is_a_close_upper_bound_on_the_true_one():
    clean = tissue(0)
    dirty = tissue(0.05)
    stim = (clean.obs["condition"] == "stim").to_numpy()
    of_b = (clean.obs["type"] == "B").to_numpy()
    share = nv.get.markers(analysed(dirty), within="B").set_index("names")["ambient_share"][clean.var_names]
    expected = 0
    for arm in (stim, ~stim):
        from_monocytes = 0.05 * clean.X[arm & of_b].sum() * clean.X[arm & ~of_b].sum(0) / clean.X[arm].sum()
        expected = np.maximum(expected, np.minimum(from_monocytes / np.maximum(dirty.X[arm & of_b].sum(0), 1), 1))
    abundant = dirty.X[of_b].sum(0) > 100
    ratio = share[abundant] / expected[abundant]
    assert ratio.min() > 0.9
    assert ratio.median() < 1.3


def test_without_contamination_nothing_is_left_out():
    adata = analysed(tissue(0))
    assert hits(adata) == hits(adata, keep_ambient=True)
    assert nv.get.markers(adata, within="B", pval_cutoff=0.05)["ambient_share"].max() < 0.02


@pytest.mark.parametrize("n_types", [1, 2])
def test_without_a_different_cell_type_there_is_no_bound(n_types):
    adata = study("paired")
    adata.obs["type"] = np.array(["B", "subtype"])[np.arange(adata.n_obs) % n_types]
    adata = analysed(adata)
    assert nv.get.markers(adata)["ambient_share"].isna().all()
    assert len(hits(adata)) == len(hits(adata, keep_ambient=True)) > 20


def test_cells_without_a_type_count_towards_the_pool():
    adata = tissue(0.05)
    adata.obs["type"] = adata.obs["type"].cat.remove_categories("monocyte")
    with pytest.warns(UserWarning, match="have no value"):
        assert not hits(analysed(adata)) & set(INDUCED)

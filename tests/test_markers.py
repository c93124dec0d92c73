import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc

import nbvcp as nv


def planted(size, keep, seed):
    """Genes 0 to 49 are doubled in group a, and 50 to 99 in the rest."""
    rng = np.random.default_rng(seed)
    first = np.arange(1200) < size
    means = np.r_[np.tile(rng.lognormal(0, 1, 50), 2), rng.lognormal(-1, 1.5, 900)]
    fold = np.ones((1200, 1000))
    fold[first, :50] = fold[~first, 50:100] = 2
    depth, dispersion = rng.lognormal(0, 0.4, 1200) * np.where(first, keep, 1), rng.lognormal(-0.7, 0.8, 1000)
    adata = ad.AnnData(rng.poisson(rng.gamma(1 / dispersion, dispersion * means * fold * depth[:, None])))
    adata.obs["group"] = pd.Categorical(np.where(first, "a", "b"))
    nv.tl.markers(adata, "group")
    return nv.get.markers(adata, "a").set_index("names").loc[adata.var_names]


@pytest.mark.parametrize(("size", "keep", "least_found"), [(600, 1, 95), (600, 0.25, 90), (20, 1, 1)])
def test_false_discoveries_are_controlled_and_intervals_cover(size, keep, least_found):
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


def test_a_reference_group_ignores_the_other_cells():
    adata = nv.datasets.simulate(300, 100, n_groups=3)
    adata.obs.loc[adata.obs_names[:3], "true_group"] = np.nan
    pair = adata[adata.obs["true_group"].isin(["0", "1"])].copy()
    nv.tl.markers(adata, "true_group", reference="1")
    nv.tl.markers(pair, "true_group")
    assert adata.uns["nbvcp_markers"]["names"].dtype.names == ("0", "2")
    changes = [nv.get.markers(x, "0").set_index("names")["logfoldchanges"].sort_index() for x in (adata, pair)]
    np.testing.assert_allclose(*changes, rtol=1e-5)
    with pytest.raises(ValueError, match="no cells with molecules in"):
        nv.tl.markers(adata, "true_group", reference="nope")
    with pytest.raises(ValueError, match="two groups"):
        nv.tl.markers(pair[pair.obs["true_group"] == "0"], "true_group")

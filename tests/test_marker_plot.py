"""The plot of a marker test."""

from pathlib import Path

import anndata as ad
import numpy as np
import pytest
from studies import comparisons, study

import nbvcp as nv


def points(ax, marker):
    return np.concatenate([line.get_xydata() for line in ax.lines if line.get_marker() == marker] or [np.empty((0, 2))])


def n_joined(ax):
    return sum(line.get_linestyle() == "-" and line.get_marker() == "None" for line in ax.lines)


@pytest.mark.parametrize(("design", "n_pairs"), [("paired", 5), ("partly paired", 3), ("unpaired", 0)])
@pytest.mark.parametrize("reference", ["ctrl", "rest"])
def test_the_plot_shows_the_stored_test_and_each_donors_value(design, n_pairs, reference):
    adata = study(design, n_genes=150)
    nv.tl.markers(adata, "condition", groups="stim", reference=reference, sample="donor")
    volcano, panel = nv.pl.markers(adata[:3, 5:], genes="0", show=False).axes

    table = nv.get.markers(adata)
    drawn = points(volcano, ".")
    np.testing.assert_allclose(np.sort(drawn[:, 0]), np.sort(table["logfoldchanges"]))
    np.testing.assert_allclose(np.sort(drawn[:, 1]), np.sort(-np.log10(table["pvals"])), rtol=1e-4, atol=1e-6)

    cells = adata.obs.assign(gene=adata.X[:, 0], total=adata.X.sum(1))
    sums = cells.groupby(["condition", "donor"])[["gene", "total"]].sum()
    means = sums["gene"] / sums["total"] * comparisons(adata)["depth"].item()
    x, y = points(panel, "o").T
    np.testing.assert_allclose(np.sort(y[x < 0.5]), np.sort(means["ctrl"]))
    np.testing.assert_allclose(np.sort(y[x > 0.5]), np.sort(means["stim"]) / 2 ** comparisons(adata)["offset"].item())
    assert n_joined(panel) == n_pairs


def test_one_cell_type_is_chosen_its_labels_stay_text_and_unused_samples_are_marked(tmp_path):
    adata = ad.concat({"$\\T$": study("paired", 1), "B": study("paired", 2)}, label="type", index_unique="-")
    adata.obs["condition"] = adata.obs["condition"].replace("stim", "$\\dose: 5$")
    adata.obs.loc[adata.obs_names[:2], "donor"] = 99
    adata.var_names = "$\\" + adata.var_names + "$"
    with pytest.warns(UserWarning, match="without a partner"):
        nv.tl.markers(adata, "condition", reference="ctrl", sample="donor", within="type")
    adata.write_h5ad(tmp_path / "x.h5ad")
    adata = ad.read_h5ad(tmp_path / "x.h5ad")
    figure = nv.pl.markers(adata, within="$\\T$", genes=adata.var_names[:2], show=False)
    figure.canvas.draw()
    assert figure.axes[0].get_title() == "$\\T$: $\\dose: 5$ against ctrl"
    assert [len(points(figure.axes[2], marker)) for marker in "ox"] == [10, 1]
    with pytest.raises(ValueError, match=r"one comparison: pass one of .* as `within`"):
        nv.pl.markers(adata)
    with pytest.raises(KeyError, match=r"not tested: \['XIST'"):
        nv.pl.markers(adata, within="B", genes=["XIST"])


def test_a_test_of_cells_gets_a_volcano_with_its_best_hits_named():
    adata = nv.tl.markers(nv.datasets.pbmc(), "label", copy=True)
    (volcano,) = nv.pl.markers(adata, "CD19+ B", show=False).axes
    assert "CD79A" in [text.get_text() for text in volcano.texts]
    (volcano,) = nv.pl.markers(adata, "CD19+ B", genes=["LYZ"], show=False).axes
    assert [text.get_text() for text in volcano.texts] == ["LYZ"]


def test_results_of_release_0_3_open_and_get_a_volcano():
    adata = ad.read_h5ad(Path(__file__).parent / "data" / "markers_0.3.h5ad")
    hits = nv.get.markers(adata, "stim", within="T", pval_cutoff=0.05)
    assert hits["names"].tolist()[0] == adata.uns["nbvcp_markers"]["names"]["T: stim"][0]
    with pytest.warns(UserWarning, match="run `nv.tl.markers` again"):
        (volcano,) = nv.pl.markers(adata, within="T", genes=hits["names"][:2], show=False).axes
    assert len(points(volcano, ".")) == len(adata.uns["nbvcp_markers"]["names"])

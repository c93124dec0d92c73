"""The marker test with `sample` and `within`."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import DOMINATED
from scipy import optimize, stats

import nbvcp as nv
from nbvcp._analysis.markers._glm import Regression

DESIGNS = {
    "paired": [(donor, side) for donor in range(5) for side in (0, 1)],
    "partly paired": [(donor, side) for donor in range(3) for side in (0, 1)] + [(3, 0), (4, 0), (5, 1), (6, 1)],
    "unpaired": [(donor, donor % 2) for donor in range(10)],
}


def study(design, seed=0, keep=1, n_genes=600):
    """Treatment doubles genes 0 to 29 and halves 30 to 59. Donors differ more than a donor's two samples do."""
    rng, (donor, side) = np.random.default_rng(seed), np.transpose(DESIGNS[design])
    levels = np.r_[rng.lognormal(0.5, 0.5, 60), rng.lognormal(-1, 1.5, n_genes - 60)]
    spread = rng.lognormal(0, 0.4, n_genes)
    means = (
        levels * rng.lognormal(0, 0.25 * spread, (10, n_genes))[donor] * rng.lognormal(0, 0.08 * spread, (10, n_genes))
    )
    means[side == 1] *= keep * np.r_[np.repeat([2, 0.5], 30), np.ones(n_genes - 60)]
    of_cell = np.repeat(np.arange(10), rng.integers(10, 60, 10))
    counts = rng.poisson(rng.gamma(2, means[of_cell] * rng.lognormal(0, 0.3, (len(of_cell), 1)) / 2))
    return ad.AnnData(counts, obs={"donor": donor[of_cell], "condition": np.array(["ctrl", "stim"])[side[of_cell]]})


def by_donor(adata, **options):
    nv.tl.markers(adata, "condition", groups="stim", sample="donor", **options)
    return nv.get.markers(adata).set_index("names").loc[adata.var_names]


def found_by_t_test(adata, paired):
    sums = sc.get.aggregate(adata, ["condition", "donor"], "sum").layers["sum"]
    sides = np.split(np.log((sums + 0.5) / sums.sum(1, keepdims=True)), 2)
    pvals = (stats.ttest_rel if paired else stats.ttest_ind)(*sides).pvalue
    return (stats.false_discovery_control(pvals)[:60] < 0.05).sum()


@pytest.mark.parametrize("keep", [1, 0.25])
@pytest.mark.parametrize("design", DESIGNS)
def test_false_discoveries_are_controlled_and_intervals_cover(design, keep):
    studies = [study(design, seed, keep) for seed in range(5)]
    tables = list(map(by_donor, studies))
    called = np.array([table["pvals_adj"] < 0.05 for table in tables])
    assert (called[:, 60:].sum(1) / called.sum(1)).mean() <= 0.07
    assert called[:, :60].sum() > max(25, sum(found_by_t_test(adata, design == "paired") for adata in studies))
    truth = np.r_[np.repeat([1, -1], 30), np.zeros(540)]
    covered = [(t["logfoldchanges_lower"] < truth) & (truth < t["logfoldchanges_upper"]) for t in tables]
    assert 0.93 < np.mean(covered) < 0.99


def test_donors_that_only_differ_fool_cells_but_not_samples():
    adata = study("unpaired")[:, 60:].copy()
    assert (by_donor(adata)["pvals_adj"] < 0.05).sum() <= 1
    nv.tl.markers(adata, "condition", groups="stim")
    assert len(nv.get.markers(adata, pval_cutoff=0.05)) > 5


@pytest.mark.parametrize(("design", "n_pairs"), [("paired", 5), ("partly paired", 3)])
def test_pairs_are_found_and_add_power(design, n_pairs):
    adata = study(design)
    paired = by_donor(adata)["scores"][:60].abs().mean()
    assert adata.uns["nbvcp_markers"]["comparisons"][["n_group", "n_reference", "n_pairs"]].to_numpy().tolist() == [
        [5, 5, n_pairs]
    ]
    adata.obs["donor"] = adata.obs["donor"].astype(str) + adata.obs["condition"]
    assert paired > 1.2 * by_donor(adata)["scores"][:60].abs().mean()


@DOMINATED
def test_one_abundant_gene_moves_no_other():
    adata = study("paired")
    before = by_donor(adata)["logfoldchanges"]
    adata.X[:, -1] += (adata.obs["condition"] == "stim").to_numpy() * adata.X.sum(1)
    assert (by_donor(adata)["logfoldchanges"] - before).abs().median() < 0.01


def test_the_regression_finds_the_maximum_of_the_likelihood():
    rng = np.random.default_rng(0)
    size, side, block = rng.lognormal(0, 1, 9), np.array([1, 0, 1, 0, 1, 1, 0, 0, 0.0]), [0, 0, 1, 1, 2, 2, 2, 2, 2]
    counts, dispersion = rng.poisson(size * rng.gamma(3, 10, (1, 9))).astype(float), rng.uniform(0.05, 0.5, (1, 9))

    def loss(levels, change):
        mean = size * np.exp(levels[block] + change * side)
        return -2 * stats.nbinom.logpmf(counts, 1 / dispersion, 1 / (1 + dispersion * mean)).sum()

    full, null = (
        optimize.minimize(lambda x: loss(x, x[3]), np.full(4, 2.0)),
        optimize.minimize(loss, np.full(3, 2.0), (0,)),
    )
    regression = Regression(counts, dispersion, size, side, np.array([0, 2, 4, 9]))
    best, gene = regression.best_change(np.zeros(1)), np.arange(1)
    assert best[0] == pytest.approx(full.x[3], abs=2e-3)
    assert (regression.at(0 * best, gene) - regression.at(best, gene))[0, 0] == pytest.approx(
        null.fun - full.fun, abs=1e-3
    )


@pytest.mark.parametrize("sample", ["donor", None])
def test_within_gives_each_cell_type_the_result_that_it_would_have_alone(sample, tmp_path):
    types = {"T": study("paired", 1), "B / plasma": study("partly paired", 2, keep=0.3), "rare": study("paired")[:3]}
    adata = ad.concat(types, label="type", index_unique="-")
    with pytest.warns(UserWarning, match="Not tested.*'rare: stim' has 0 against"):
        nv.tl.markers(adata, "condition", reference="ctrl", sample=sample, within="type")
    adata.write_h5ad(tmp_path / "x.h5ad")
    adata = ad.read_h5ad(tmp_path / "x.h5ad")
    assert adata.uns["nbvcp_markers"]["comparisons"].query("skipped != ''")["within"].tolist() == ["rare"]
    assert nv.get.markers(adata)["within"].unique().tolist() == ["T", "B / plasma"]
    for name in ("T", "B / plasma"):
        nv.tl.markers(types[name], "condition", reference="ctrl", sample=sample)
        found = nv.get.markers(adata, within=name).drop(columns="within")
        pd.testing.assert_frame_equal(found, nv.get.markers(types[name]))
    assert sc.pl.rank_genes_groups_dotplot(adata, key="nbvcp_markers", n_genes=2, dendrogram=False, show=False)


def test_cells_without_a_sample_are_left_out():
    adata = study("paired")
    expected = by_donor(adata[5:].copy())
    adata.obs["donor"] = adata.obs["donor"].where(np.arange(adata.n_obs) >= 5)
    with pytest.warns(UserWarning, match="5 cells have no value"):
        pd.testing.assert_frame_equal(by_donor(adata), expected)


def test_samples_that_cannot_be_used_are_counted():
    adata = study("paired")
    with pytest.warns(UserWarning, match="without a partner.*'stim': 3"):
        by_donor(adata[(adata.obs["donor"] < 2) | (adata.obs["condition"] == "ctrl")].copy())


def test_too_few_replicates_are_refused():
    adata = study("unpaired")
    with pytest.raises(ValueError, match="'stim' has 1 against 2 samples, but each side needs 2"):
        by_donor(adata[adata.obs["donor"] < 3].copy())
    with pytest.raises(ValueError, match="must be different columns"):
        nv.tl.markers(adata, "condition", sample="condition")
    with pytest.raises(KeyError, match="`sample` must name a column"):
        nv.tl.markers(adata, "condition", sample="patient")


def test_sums_that_were_made_before_can_be_tested():
    adata = study("paired")
    sums = sc.get.aggregate(adata, ["donor", "condition"], "sum")
    summed = by_donor(sums, layer="sum")
    assert summed["logfoldchanges"][:60].corr(by_donor(adata)["logfoldchanges"][:60]) > 0.995
    assert (summed["pvals_adj"][:60] < 0.05).sum() > 50


@pytest.mark.parametrize("kept", [0.01, 0.1])
def test_a_sample_of_one_shallow_cell_changes_little(kept):
    adata = study("unpaired")
    extra = ad.AnnData(np.random.default_rng(0).binomial(adata.X[:1], kept), obs={"donor": [99], "condition": ["stim"]})
    changes = [by_donor(x)["logfoldchanges"][:60] for x in (adata, ad.concat([adata, extra], index_unique="-"))]
    np.testing.assert_allclose(*changes, atol=0.1)


def test_the_best_change_is_found_beside_huge_counts():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.lognormal(2, 4, (300, 12)).clip(max=1e6)).astype(float)
    regression = Regression(
        counts, rng.lognormal(0, 1, (300, 1)) + 0 * counts, np.ones(12), np.arange(12.0) % 2, np.arange(0, 13, 2)
    )
    best, genes = regression.best_change(np.zeros(300)), np.arange(300)
    for step in (-1, -0.1, 0.1, 1):
        assert (regression.at(best, genes)[0] < regression.at(best + step, genes)[0] + 0.01).all()


def test_a_cell_type_without_the_genes_that_are_left_has_no_markers():
    adata = ad.concat({"T": study("paired", 1), "B": study("paired", 2)}, label="type", index_unique="-")
    adata.X[adata.obs["type"] == "B", :5] = 0
    part = nv.pp.normalize(adata, copy=True)[:, :5].copy()
    nv.tl.markers(part, "condition", sample="donor", within="type")
    assert (nv.get.markers(part, within="B")["pvals"] == 1).all()

"""The summary, saturation, and the verdict."""

import anndata as ad
import numpy as np
import pytest
from helpers import dense
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import nbvcp as nv


def with_barcodes(adata):
    ambient = np.random.default_rng(0).multinomial(4, np.full(adata.n_vars, 1 / adata.n_vars), 300)
    joined = ad.AnnData(np.r_[dense(adata.X), ambient], var=adata.var[[]])
    joined.obs["label"] = [*adata.obs["label"], *[adata.obs["label"].iloc[0]] * 300]
    return joined


def test_the_summary_describes_each_sample_whatever_the_scale():
    adata = nv.datasets.pbmc()
    counts = dense(adata.X)
    table = nv.get.summary(adata, "label")
    own = counts[adata.obs["label"] == "CD19+ B"]
    row = table.loc["CD19+ B"]
    reference = nv.pp.normalize(adata, copy=True).obs["nbvcp_reference_depth"].iloc[0]
    medians = np.median(own.sum(1)), np.median((own > 0).sum(1))
    relative = own.sum(1).mean() / counts.sum(1).mean()
    np.testing.assert_allclose(row, [len(own), 0, *medians, relative, reference, np.mean(own.sum(1) < reference)])
    raw = nv.get.summary(with_barcodes(adata), "label").loc[table.index]
    assert raw["barcodes"].sum() == 300
    assert raw.drop(columns="barcodes").equals(table.drop(columns="barcodes"))
    assert nv.get.summary(nv.tl.nbvcp(adata, mean_capture=0.02, copy=True), "label").equals(table)
    nv.pp.normalize(adata, reference_depth=300)
    assert nv.get.summary(adata[:50])["reference_depth"].to_dict() == {"all": 300}


@pytest.mark.parametrize("others_are_raw", [False, True])
def test_a_failed_sample_is_not_flattered(others_are_raw):
    rng = np.random.default_rng(0)
    failed = np.round(rng.lognormal(np.log(46), 0.45, 348)).astype(int)
    totals = np.r_[failed, np.full(400, 5000), np.full(1000 * others_are_raw, 3)]
    adata = ad.AnnData(rng.multinomial(totals, np.full(200, 1 / 200)))
    adata.obs["sample"] = np.where(np.arange(len(totals)) < 348, "failed", "good")
    table = nv.get.summary(adata, "sample")
    assert table["cells"].to_dict() == {"failed": 348, "good": 400}
    assert table["median_molecules"].to_dict() == {"failed": np.median(failed), "good": 5000}
    assert table.loc["failed", "share_below_reference"] == 1
    np.testing.assert_allclose(nv.tl.saturation(adata, [1], "sample")["molecules"], [failed.mean(), 5000])


@pytest.mark.filterwarnings("ignore:These batches")
@pytest.mark.filterwarnings("ignore:(No factor rises|These batches)")
def test_the_verdict_of_a_fit_with_batches_names_the_least_mixed():
    adata = nv.datasets.simulate(200, 150, n_groups=2, rng=2)
    adata.obs["sample"] = np.resize(["a", "b"], 200)
    nv.tl.nbvcp(adata, n_factors=6, batch_key="sample", outputs=())
    assert "The least mixed is" in nv.get.verdict(adata)


@given(st.floats(0.01, 1), st.integers(0, 100))
def test_fewer_molecules_show_exactly_what_thinning_would(factor, seed):
    counts = np.random.default_rng(seed).negative_binomial(0.3, 0.01, (20, 30))
    counts[0, 0] = 3000
    (row,) = nv.tl.saturation(ad.AnnData(counts), [factor]).itertuples()
    assert row.genes == pytest.approx(stats.binom.sf(0, counts, factor).sum(1).mean())
    assert row.molecules == pytest.approx(factor * counts.sum(1).mean())


@pytest.mark.parametrize("factor", [1.5, 2, 3, 4])
def test_a_pilot_predicts_the_whole_experiment(factor):
    adata = nv.datasets.pbmc()
    nv.pp.thin(adata, 1 / factor)
    predicted = nv.tl.saturation(adata, [factor], layer="thinned")["genes"].item()
    assert predicted == pytest.approx(adata.X.nnz / adata.n_obs, rel=0.03)


def test_saturation_by_group_leaves_out_barcodes():
    adata = nv.datasets.pbmc()
    table = nv.tl.saturation(with_barcodes(adata), groupby="label").set_index("group")
    label = adata.obs["label"].iloc[0]
    np.testing.assert_allclose(table.loc[label], nv.tl.saturation(adata[adata.obs["label"] == label]))


@pytest.mark.parametrize("factors", [[5], [0], [], [np.nan], "2", [[1]]])
def test_factors_that_were_not_validated_are_refused(small, factors):
    with pytest.raises(ValueError, match="validated"):
        nv.tl.saturation(small, factors)


@pytest.mark.filterwarnings("ignore:.*(half the reference|did not converge)")
@pytest.mark.parametrize(
    ("options", "barcodes", "says"),
    [
        ({"reference_depth": 1e4, "key_added": "deep"}, False, "NOT removed"),
        ({"svi": nv.SVIOptions(max_steps=2)}, False, "NOT reached"),
        ({}, True, "300 near-empty rows"),
    ],
)
def test_following_the_verdicts_advice_ends_the_complaint(options, barcodes, says):
    adata = with_barcodes(nv.datasets.pbmc()) if barcodes else nv.datasets.pbmc()
    key = options.get("key_added", "nbvcp")
    nv.tl.nbvcp(adata, outputs=(), **options)
    text = nv.get.verdict(adata, key=key)
    assert says in text
    names = {"nv": nv, "adata": adata}
    exec(text.rpartition(": ")[2], names)
    assert says not in nv.get.verdict(names["adata"], key=key)


def test_the_verdict_gives_the_size_of_the_misfit(fits):
    good = nv.get.verdict(nv.tl.nbvcp(nv.datasets.simulate(700, 765), outputs=(), copy=True))
    assert "good fit" in good
    assert good.endswith("nv.pp.normalize(adata)")
    real = nv.tl.nbvcp(nv.datasets.pbmc(), outputs="residuals", copy=True)
    variance = (real.layers["nbvcp_residuals"] ** 2).mean(0)[(dense(real.X) > 0).sum(0) >= 100]
    assert f"the median varies {np.median(variance):.2f} times" in nv.get.verdict(real)
    assert nv.get.verdict(fits("factors")).endswith("as one population.")
    assert nv.get.verdict(nv.tl.nbvcp(nv.datasets.pbmc(), n_factors=6, copy=True)).endswith('use="obsm.X_nbvcp")')
    assert nv.get.verdict(fits("groups")[:90]).endswith("nv.tl.nbvcp(adata, groupby='true_group')")


def test_data_that_are_too_shallow_are_not_called_a_good_fit():
    text = nv.get.verdict(nv.tl.nbvcp(nv.datasets.simulate(60, 100, r=0.03, p=0.9), outputs=(), copy=True))
    assert "too sparse" in text
    assert "too few to analyse" in text


@pytest.mark.filterwarnings("ignore:The fit did not converge")
@pytest.mark.parametrize("max_steps", [2, 500])
def test_the_suggested_fit_keeps_the_users_choices(max_steps):
    adata = nv.datasets.simulate(200, 150, n_groups=2, rng=2)
    priors = nv.Priors(r=(0.1, 0.02), p=(2, 1))
    svi = nv.SVIOptions(max_steps=max_steps, tolerance=1e-4)
    nv.tl.nbvcp(adata, priors=priors, svi=svi, rng=2**40, outputs=())
    part = adata[:150].copy()
    exec(nv.get.verdict(part).rpartition(": ")[2], {"nv": nv, "adata": part})
    expected = adata.uns["nbvcp"]["params"]
    expected["svi"]["max_steps"] = 2000 if max_steps == 2 else max_steps
    assert part.uns["nbvcp"]["n_cells"] == 150
    for name in ("priors", "svi", "rng"):
        np.testing.assert_equal(part.uns["nbvcp"]["params"][name], expected[name])

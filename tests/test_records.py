"""What a fit leaves in the user's tables, and what survives other tools."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import FEW_GENES, N_FACTORS, assert_same_results, dense

import nbvcp as nv
from nbvcp import _anndata
from nbvcp._analysis._layers import OUTPUTS
from nbvcp._anndata._ledger import read_entry, write_entry
from nbvcp._anndata._schema import fields_of, values_of
from nbvcp._base._fields import Record, private, stored
from nbvcp._math._distribution import CountDistribution
from nbvcp._models import Fit, Plan, _fitting

DATA = Path(__file__).parent / "data"


@pytest.fixture(scope="module")
def batched():
    adata = nv.datasets.simulate(200, 150, n_groups=2, rng=2)
    adata.obs["lane"] = np.array(["01", "02", "NA"])[np.arange(200) % 3]
    with pytest.warns(UserWarning, match="No factor rises|single population"):
        return nv.tl.nbvcp(adata, n_factors=N_FACTORS, batch_key="lane", outputs="residuals", copy=True)


def through_csv(adata):
    adata = adata.copy()
    adata.obs = pd.read_csv(io.StringIO(adata.obs.to_csv()), index_col=0).rename(index=str)
    return adata


def through_r(adata):
    """Lose the integers that R cannot hold."""

    def read(value):
        if isinstance(value, dict):
            return {name: read(entry) for name, entry in value.items()}
        too_large = np.asarray(value).dtype.kind in "iu" and np.max(value, initial=0) >= 2**31
        return np.where(np.asarray(value) >= 2**31, np.nan, value) if too_large else value

    adata = adata.copy()
    for entries in (adata.obs, adata.var, adata.obsm, adata.varm, adata.uns):
        for name in list(entries):
            entries[name] = read(entries[name] if entries is adata.uns else np.asarray(entries[name]))
    return adata


def test_a_plain_fit_adds_five_readable_columns_and_two_private_arrays(small):
    before = set(small.obs)
    nv.tl.nbvcp(small)
    names = {"total", "reference_depth", "capture", "capture_sd", "relative_capture"}
    assert set(small.obs) - before == {f"nbvcp_{name}" for name in names}
    assert set(small.obsm) == set(small.varm) - {"true_r"} == {"_nbvcp"}
    assert not small.var.columns.str.contains("^_|seed").any()


def test_each_rule_names_the_function_that_keeps_it():
    rules = re.findall(r"(\d+)\. `(\w+)\.(\w+)`", _anndata.__doc__)
    assert len(rules) == 10
    for number, module, name in rules:
        function = getattr(import_module(f"nbvcp._anndata.{module}"), name)
        assert function.__doc__.startswith(f"Rule {number}.")


def test_factors_store_no_p(fits):
    adata = fits("factors")
    assert "nbvcp_p" not in adata.var
    assert not {"p", "r_total", "prior_scale"} & set(adata.uns["nbvcp"])


def test_a_round_trip_through_r_changes_nothing(small):
    nv.tl.nbvcp(small, outputs="resampled", rng=2**40)
    nv.pp.normalize(small)
    part = through_r(small[:, ::5])
    assert part.uns["nbvcp"]["params"]["rng"] == 2**40
    np.testing.assert_array_equal(nv.get.expression(part, "resampled"), dense(part.layers["nbvcp_resampled"]))
    np.testing.assert_array_equal(dense(nv.pp.normalize(part, copy=True).X), dense(part.X))


def test_totals_beyond_the_integers_of_r_are_stored_as_floats():
    adata = ad.AnnData(np.random.default_rng(0).integers(5 * 10**7, 10**8, (12, 60)))
    nv.pp.normalize(adata, reference_depth=100)
    part = through_r(adata[:, :9])
    nv.pp.normalize(part, reference_depth=100)
    np.testing.assert_array_equal(part.obs["nbvcp_total"], dense(adata.layers["counts"]).sum(1))


def largest_integer(value):
    if isinstance(value, Mapping | pd.DataFrame):
        return max((largest_integer(value[name]) for name in value), default=0)
    values = dense(value)
    if values.dtype.names:
        return max(largest_integer(values[name]) for name in values.dtype.names)
    return values.max(initial=0) if values.dtype.kind in "iu" else 0


@FEW_GENES
@pytest.mark.parametrize("variant", ["own_p_gates", "mixture", "factors"])
def test_no_function_stores_an_integer_that_r_cannot_read(fits, variant):
    adata = fits(variant)
    nv.tl.goodness_of_fit(adata)
    nv.tl.project(adata, adata, key_added="placed", rng=2**40)
    nv.pp.thin(adata, 0.5, rng=2**40)
    nv.pp.split(adata, rng=2**40)
    nv.pp.normalize(adata)
    nv.tl.markers(adata, "true_group")
    for attribute in ("obs", "var", "obsm", "varm", "layers", "uns"):
        assert largest_integer(getattr(adata, attribute)) < 2**31


@pytest.mark.parametrize("step", [nv.pp.normalize, nv.tl.nbvcp])
def test_a_gene_slice_that_has_lost_its_records_is_not_summed_afresh_in_silence(small, step):
    step(small)
    part = small[:, ::6].copy()
    part.obsm.clear()
    part.varm.clear()
    part.uns.clear()
    with pytest.warns(UserWarning, match=r"only \d+% of the molecules in `obs\['nbvcp_total'\]`"):
        nv.pp.normalize(part)


def test_format_2_keeps_its_totals_after_a_round_trip_through_r():
    part = through_r(ad.read_h5ad(DATA / "format_2.h5ad")[:, ::4])
    np.testing.assert_array_equal(dense(nv.pp.normalize(part, copy=True).X), dense(part.X))


def test_labels_may_go_through_csv_or_be_renamed(batched, fits):
    renamed = batched.copy()
    renamed.obs["nbvcp_batch"] = renamed.obs["nbvcp_batch"].cat.rename_categories(["NA", "02", "01"])
    for adata in (through_csv(batched), renamed, through_csv(fits("groups")), through_csv(fits("mixture"))):
        np.testing.assert_allclose(nv.get.expression(adata, "residuals"), adata.layers["nbvcp_residuals"], 1e-5, 1e-6)


@pytest.mark.parametrize("key", ["factors", "groups"])
def test_the_labels_of_format_2_may_go_through_csv(key):
    adata = through_csv(ad.read_h5ad(DATA / "format_2.h5ad"))
    computed = nv.get.expression(adata, "residuals", key=key)
    np.testing.assert_allclose(computed, adata.layers[f"{key}_residuals"], 1e-5, 1e-6)


@pytest.mark.parametrize("name", ["format_1", "format_1_variants", "format_2"])
def test_writing_to_an_old_file_brings_it_to_format_3_with_the_same_values(name):
    adata = ad.read_h5ad(DATA / f"{name}.h5ad")
    keys = [key for key, entry in adata.uns.items() if "capture_scale" in entry]
    expected = {key: [nv.get.expression(adata, kind, key=key) for kind in ("resampled", "fractions")] for key in keys}
    for key in keys:
        nv.pp.add_layers(adata, "denoised", key=key)
    assert not adata.obs.columns.str.contains("^_|_seed|_mass|_fit_id").any()
    adata = through_r(adata)
    for key in keys:
        assert adata.uns[key]["format"] == 3
        assert nv.get.expression(adata, "resampled", key=key).equals(expected[key][0])
        assert nv.get.expression(adata, "fractions", key=key).equals(expected[key][1])


def test_an_old_and_a_new_object_can_be_joined_and_fitted():
    old = ad.read_h5ad(DATA / "format_2.h5ad")
    joined = ad.concat([old[:15], nv.tl.nbvcp(old, copy=True)[15:]])
    nv.tl.nbvcp(joined)
    assert_same_results(joined, nv.tl.nbvcp(old, copy=True), rtol=0)


@pytest.mark.parametrize("other", [{"mean_capture": 0.05}, {"priors": nv.Priors(r=(2, 1))}, {"rng": 1}])
def test_halves_of_two_fits_of_the_same_cells_are_not_read_as_one(fits, other):
    first = fits("default")
    second = nv.tl.nbvcp(first, copy=True, **other)
    with pytest.raises(ValueError, match="Not all cells belong"):
        nv.get.expression(ad.concat([first[:100], second[100:]], merge="first", uns_merge="first"), "denoised")


@pytest.mark.parametrize("other", [{"reference_depth": 20}, {"rng": 1}, {"outputs": "norm"}, {"n_components": 2}])
def test_two_fits_are_noticed_when_concat_keeps_only_what_they_agree_on(fits, other):
    first = fits("default")
    second = nv.tl.nbvcp(first, copy=True, **{"outputs": OUTPUTS} | other)
    joined = ad.concat([first[:100], second[100:]], merge="same", uns_merge="same")
    with pytest.raises(ValueError, match="Not all cells belong"):
        nv.get.expression(joined, "denoised")
    assert nv.get.summary(joined)["cells"].item() == 200
    nv.pp.normalize(joined)
    nv.tl.nbvcp(joined, outputs=OUTPUTS)
    np.testing.assert_array_equal(joined.layers["nbvcp_denoised"], first.layers["nbvcp_denoised"])


def test_a_fit_can_be_redone_after_concat_has_dropped_part_of_its_layout(fits):
    adata = fits("default")
    del adata.uns["nbvcp"]["private"]["obs"]["mass"]["start"]
    with pytest.raises(ValueError, match="has lost nbvcp_mass"):
        nv.get.expression(adata, "denoised")
    nv.tl.nbvcp(adata, outputs=OUTPUTS)
    assert_same_results(adata, fits("default"), rtol=0)


@pytest.mark.parametrize("name", ["format_1", "format_2"])
@pytest.mark.parametrize("differing", ["elbo", "reference_depth", "params"])
def test_old_fits_are_noticed_when_concat_keeps_only_what_they_agree_on(name, differing):
    first = ad.read_h5ad(DATA / f"{name}.h5ad")
    second = first.copy()
    second.uns["nbvcp"][differing] = {"rng": 0} if differing == "params" else 0
    joined = ad.concat([first[:15], second[15:]], merge="same", uns_merge="same")
    with pytest.raises(ValueError, match="Not all cells belong"):
        nv.get.expression(joined, "denoised")
    nv.pp.normalize(joined)
    np.testing.assert_array_equal(joined.obs["nbvcp_total"], first.obs["nbvcp_total"])


@pytest.mark.parametrize("variant", ["default", "mixture", "factors"])
def test_a_reference_and_its_projection_are_one_fit(fits, variant):
    adata = fits(variant)
    joined = ad.concat([adata[:100], nv.tl.project(adata[100:], adata, copy=True)], merge="first", uns_merge="first")
    np.testing.assert_allclose(nv.get.expression(joined, "residuals"), adata.layers["nbvcp_residuals"], atol=1e-3)


def test_an_embedding_is_only_replaced_by_another(fits):
    adata = fits("factors")
    embedding = adata.obsm["X_nbvcp"].copy()
    nv.tl.nbvcp(adata, outputs=["resampled_log1p"])
    nv.tl.project(adata, fits("default"))
    np.testing.assert_array_equal(adata.obsm["X_nbvcp"], embedding)
    adata.obsm["X_nbvcp"] = 0 * embedding
    nv.tl.project(adata, fits("factors"))
    np.testing.assert_allclose(adata.obsm["X_nbvcp"], embedding, atol=1e-4)


@pytest.mark.parametrize("variant", ["default", "own_p_gates", "mixture", "factors"])
def test_added_layers_are_those_of_the_fit(fits, variant):
    expected = fits(variant)[20:, ::2].copy()
    adata = expected.copy()
    for name in OUTPUTS:
        del adata.layers[f"nbvcp_{name}"]
    nv.pp.add_layers(adata, OUTPUTS)
    assert_same_results(adata, expected, rtol=1e-4)


def test_added_layers_belong_to_the_fit_and_spare_the_users(small):
    with pytest.raises(ValueError, match="There is no fit"):
        nv.pp.add_layers(small, "norm")
    nv.tl.nbvcp(small, outputs="norm")
    small.layers["nbvcp_denoised"] = small.X.copy()
    with pytest.raises(ValueError, match="would be overwritten"):
        nv.pp.add_layers(small, ["fractions", "denoised"])
    nv.pp.add_layers(small, "fractions")
    assert list(small.uns["nbvcp"]["params"]["outputs"]) == ["norm", "fractions"]
    nv.tl.nbvcp(small, outputs=())
    assert set(small.layers) - {None} == {"nbvcp_denoised"}


@pytest.mark.parametrize("place", ["obsm", "varm"])
def test_a_users_array_is_not_taken_for_the_private_one(small, place):
    getattr(small, place)["_rna"] = np.ones((small.shape[place == "varm"], 30))
    with pytest.raises(ValueError, match=rf"`{place}\['_rna'\]` would be overwritten"):
        nv.tl.nbvcp(small, key_added="rna")


def test_tables_that_were_copied_without_the_private_arrays_can_be_fitted_again(fits):
    fitted = fits("own_p")
    adata = ad.AnnData(fitted.X, obs=fitted.obs.assign(nbvcp_group="mine"), var=fitted.var.copy())
    nv.tl.nbvcp(adata)
    assert (adata.obs["nbvcp_group"] == "mine").all()
    assert "nbvcp_p" not in adata.var


@dataclass(frozen=True, kw_only=True)
class Example(Record):
    rank: np.ndarray = private("obs")
    moments: np.ndarray = private("obs")
    chosen: np.ndarray = private("var")
    tables: dict = stored("uns")
    params: dict = stored("uns")


@pytest.mark.filterwarnings("ignore:.*(zarr|Zarr|shard)")
@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_any_declared_field_survives_a_file_and_a_slice(small, tmp_path, kind):
    record = Example(
        rank=np.arange(120, dtype=np.int32),
        moments=np.random.default_rng(0).random((120, 3), dtype=np.float32),
        chosen=np.arange(60) % 3 == 0,
        tables={"inner": {"shifts": np.eye(2)}},
        params={"n_factors": 2, "batch_key": ["donor", "kit"]},
    )
    write_entry(small, read_entry(small, "example"), values_of(record, "example"))
    getattr(small, f"write_{kind}")(tmp_path / f"x.{kind}")
    fields, lost = fields_of(
        read_entry(getattr(ad, f"read_{kind}")(tmp_path / f"x.{kind}")[5:, ::2], "example"), Example
    )
    assert not lost
    for name in ("rank", "moments", "chosen"):
        expected = getattr(record.subset(slice(5, None), slice(None, None, 2)), name)
        np.testing.assert_array_equal(fields[name], expected, strict=True)
    np.testing.assert_equal(fields["tables"], record.tables)
    assert Plan.from_params(fields["params"]).label_columns == ["donor", "kit"]


@dataclass(frozen=True, kw_only=True)
class Toy(Fit):
    """A model that answers only what it must: each gene has its mean, and all have one shape."""

    mean_total: float = stored("uns")

    @classmethod
    def fit(cls, problem):
        mask = problem.statistics.mask
        molecules = problem.statistics.histogram.gene_sums(len(mask))[mask] + 1
        mean_total = problem.totals[problem.above_floor].mean()
        mean = molecules / molecules.sum() * mean_total
        ones = np.ones(len(mean))
        problem.history.converged = True
        fit = cls(r=ones, r_sd=ones, mean=mean, dispersion=ones, dispersion_sd=ones, mean_capture=0.1)
        fit = fit.changed(mean_total=mean_total).spread(mask)
        return fit.place(problem.statistics, problem.totals, problem.labels)

    def place(self, statistics, totals, labels):
        return self.changed(mass=totals.astype(float)).with_capture(totals / self.mean_total, 0.1)

    def distribution(self, cell, gene):
        return CountDistribution(self.r[gene], self.relative_capture[cell] * self.mean[gene] / self.r[gene])

    def log_predictive(self, statistics, labels):
        return np.zeros(len(statistics.totals))

    def draws(self, n_draws, rng):
        yield from [self] * n_draws


def test_a_model_needs_five_methods(small, monkeypatch):
    monkeypatch.setattr(_fitting, "SharedP", Toy)
    nv.tl.nbvcp(small, outputs=OUTPUTS)
    nv.tl.goodness_of_fit(small)
    projected = nv.tl.project(small[:50], small, copy=True)
    np.testing.assert_allclose(projected.layers["nbvcp_residuals"], small.layers["nbvcp_residuals"][:50], atol=1e-5)
    assert nv.get.composition(small)["mean"].sum() == pytest.approx(1)
    assert nv.tl.compare(small, {"toy": {}})["n_parameters"].item() == small.n_vars
    assert len(nv.pl.posterior(small, small.var_names[:2], show=False).axes) >= 2


def test_a_model_of_five_methods_serves_other_genes(small, monkeypatch):
    monkeypatch.setattr(_fitting, "SharedP", Toy)
    mask = np.arange(small.n_vars) > 0
    nv.tl.nbvcp(small, mask_var=mask)
    np.testing.assert_array_equal(small.var["nbvcp_r"].notna(), mask)
    query = ad.AnnData(small.X)[:, :-1].copy()
    query.var_names = small.var_names[:-1]
    nv.tl.project(query, small)
    assert query.obs["nbvcp_relative_capture"].mean() == pytest.approx(1, rel=0.01)

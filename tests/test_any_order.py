"""Random orders of calls, against a fresh calculation from counts that are tracked beside the object."""

import tempfile
from functools import cache
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import N_FACTORS, dense
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from scipy import stats

import nbvcp as nv

SEEDS = st.integers(0, 1000)
MASKED = ["gene37", "gene38"]  # by `mask_var`; slices keep them
FEW_STEPS = nv.SVIOptions(max_steps=2)

pytestmark = [
    pytest.mark.filterwarnings("ignore:The fit (under 'nbvcp' is of other counts|did not converge)"),
    pytest.mark.filterwarnings("ignore:(`X` stays as it is|.* under half the reference)"),
    pytest.mark.filterwarnings("ignore:(No factor rises|These batches)"),  # the cells are all of one kind
]


def expected_log(counts, totals, reference):
    """Sum over the binomial, for the cells that reach the reference."""
    k = np.arange(counts.max() + 1)
    return stats.binom.pmf(k, counts[..., None], (reference / totals)[:, None, None]) @ np.log1p(k)


def simulated():
    adata = nv.datasets.simulate(160, 40, r=np.geomspace(0.2, 2, 40), capture=np.linspace(0.1, 0.3, 160))
    adata.obs["lane"] = np.arange(160) % 2
    return adata


@cache
def atlas(*, embedded):
    model = {"n_factors": N_FACTORS, "batch_key": "lane", "svi": FEW_STEPS} if embedded else {}
    return nv.tl.nbvcp(simulated(), reference_depth=17, outputs="log1p", copy=True, **model)


class Calls(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.adata = simulated()
        self.adata.obs["nbvcp_group"] = self.adata.obs["true_capture"]
        self.adata.layers["nbvcp_denoised"] = self.adata.X.copy()
        self.original = self.adata.copy()
        self.counts = dense(self.adata.X)
        self.dropped = None  # the molecules in dropped genes, from the time when totals are first recorded
        self.all_genes_count = True
        self.masked = False  # whether the stored totals leave out MASKED
        self.second_masked = False
        self.normalised = self.fitted = False
        self.x_holds = "counts"
        self.matrices = []  # that the user has put into X
        self.embedding = None

    def totals(self, masked):
        self.dropped = np.zeros(self.adata.n_obs, int) if self.dropped is None else self.dropped
        return self.counts @ ~(self.adata.var_names.isin(MASKED) & masked) + self.dropped

    def check(self, values, key="nbvcp", masked=None):
        totals = self.totals(self.masked if masked is None else masked)
        np.testing.assert_array_equal(self.adata.obs[f"{key}_total"], totals)
        (reference,) = self.adata.obs[f"{key}_reference_depth"].unique()
        deep = totals >= reference
        expected = expected_log(self.counts[deep], totals[deep], reference)
        np.testing.assert_allclose(dense(values)[deep], expected, rtol=1e-5)

    def call(self, step, *arguments, **options):
        if self.x_holds == "corrected":
            with pytest.raises(ValueError, match="either could be the counts"):
                step(self.adata, *arguments, **options)
            options["layer"] = "counts"
        step(self.adata, *arguments, **options)

    def mask(self, masked):
        return ~self.adata.var_names.isin(MASKED) if masked else None

    @rule(masked=st.booleans())
    def fit(self, masked):
        self.call(nv.tl.nbvcp, outputs="log1p", mask_var=self.mask(masked))
        self.masked = masked
        self.fitted = True
        self.check(self.adata.layers["nbvcp_log1p"])
        assert stats.spearmanr(self.adata.obs["nbvcp_capture"], self.totals(masked)).statistic > 0.9999

    @precondition(lambda self: self.embedding is None)  # once, since it is slow
    @rule(batch_key=st.sampled_from([None, "lane"]))
    def fit_factors(self, batch_key):
        self.call(nv.tl.nbvcp, outputs="log1p", n_factors=N_FACTORS, batch_key=batch_key, svi=FEW_STEPS)
        self.masked = False
        self.fitted = True
        self.check(self.adata.layers["nbvcp_log1p"])
        self.embedding = pd.DataFrame(self.adata.obsm["X_nbvcp"].copy(), self.adata.obs_names)

    @precondition(lambda self: self.dropped is not None)
    @rule(masked=st.booleans())
    def fit_under_a_second_key(self, masked):
        self.call(nv.tl.nbvcp, outputs="log1p", mask_var=self.mask(masked), key_added="second")
        self.check(self.adata.layers["second_log1p"], "second", masked)
        self.second_masked = masked

    @precondition(lambda self: self.all_genes_count)
    @rule()
    def project(self, embedded=False):
        self.call(nv.tl.project, atlas(embedded=embedded))
        if embedded:
            self.embedding = pd.DataFrame(self.adata.obsm["X_nbvcp"].copy(), self.adata.obs_names)
        self.masked = False
        self.fitted = True
        self.check(self.adata.layers["nbvcp_log1p"])
        assert (self.adata.obs["nbvcp_reference_depth"] == 17).all()
        if self.x_holds == "ours":
            self.check(self.adata.X)

    @precondition(lambda self: self.fitted)
    @rule()
    def add_a_layer(self):
        nv.pp.add_layers(self.adata, "norm")
        ratio = self.adata.obs["nbvcp_reference_depth"].to_numpy() / np.maximum(self.totals(self.masked), 1)
        np.testing.assert_allclose(dense(self.adata.layers["nbvcp_norm"]), self.counts * ratio[:, None], rtol=1e-6)

    @rule(masked=st.booleans())
    def normalise(self, masked):
        self.call(nv.pp.normalize, mask_var=self.mask(True) if masked else np.ones(self.adata.n_vars, bool))
        self.fitted &= masked == self.masked
        self.masked = masked
        self.check(self.adata.X)
        if "nbvcp_log1p" in self.adata.layers:
            self.check(self.adata.layers["nbvcp_log1p"])
        self.normalised = True
        self.x_holds = "ours"

    @precondition(lambda self: self.x_holds == "ours")
    @rule(seed=SEEDS, kind=st.sampled_from(["scaled", "corrected"]))
    def replace_x(self, seed, kind):
        corrected = self.counts * np.random.default_rng(seed).uniform(0.8, 1, self.counts.shape)
        self.adata.X = sc.pp.scale(dense(self.adata.X)) if kind == "scaled" else corrected
        self.matrices.append(self.adata.to_df().copy())
        self.x_holds = kind

    @precondition(lambda self: self.counts.mean() > 0.8)
    @rule(seed=SEEDS)
    def thin_and_go_on_from_there(self, seed):
        self.call(nv.pp.thin, 0.7, rng=seed)
        thinned = dense(self.adata.layers["thinned"])
        assert (thinned <= self.counts).all()
        assert 0.6 < thinned.sum() / self.counts.sum() < 0.8
        if self.normalised:
            self.adata.layers["counts"] = thinned
        else:
            self.adata.X = thinned
        self.counts = thinned
        self.dropped = None
        self.all_genes_count = self.adata.n_vars == 40
        self.fitted = False
        self.x_holds = "outdated" if self.x_holds == "ours" else self.x_holds

    @precondition(lambda self: self.adata.n_obs > 80)
    @rule(seed=SEEDS)
    def slice_cells(self, seed):
        self.keep(np.random.default_rng(seed).permutation(self.adata.n_obs)[20:])

    @precondition(lambda self: self.adata.n_vars > 20)
    @rule(seed=SEEDS, dropped=st.sampled_from([0, 1, 10]))
    def slice_genes(self, seed, dropped):
        order = np.random.default_rng(seed).permutation(self.adata.n_vars)
        gone = order[~self.adata.var_names[order].isin(MASKED)][:dropped]
        if self.dropped is None:
            self.all_genes_count &= not dropped
        else:
            self.dropped = self.dropped + self.counts[:, gone].sum(1)
        genes = order[~np.isin(order, gone)]
        self.adata = self.adata[:, genes].copy()
        self.counts = self.counts[:, genes]

    @rule(merge=st.sampled_from([None, "same"]), join=st.sampled_from(["inner", "outer"]))
    def split_and_concatenate(self, merge, join):
        genes = self.adata.var_names
        if self.masked or self.second_masked:
            merge = "same"  # otherwise nothing says which genes were left out
        self.adata = ad.concat([self.adata[:30], self.adata[30:]], merge=merge, join=join)[:, genes].copy()
        self.fitted = False

    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as folder:
            self.adata.write_h5ad(Path(folder, "x.h5ad"))
            self.adata = ad.read_h5ad(Path(folder, "x.h5ad"))

    def keep(self, cells):
        self.adata = self.adata[cells].copy()
        self.counts = self.counts[cells]
        self.dropped = None if self.dropped is None else self.dropped[cells]

    @invariant()
    def nothing_is_lost(self):
        np.testing.assert_array_equal(
            dense(self.adata.layers["counts"] if self.normalised else self.adata.X), self.counts
        )
        original = self.original[self.adata.obs_names, self.adata.var_names]
        np.testing.assert_array_equal(self.adata.obs["nbvcp_group"], original.obs["true_capture"])
        np.testing.assert_array_equal(dense(self.adata.layers["nbvcp_denoised"]), dense(original.X))
        held = [dense(matrix) for matrix in (self.adata.X, *self.adata.layers.values())]
        for matrix in self.matrices:
            assert any(np.array_equal(matrix.loc[self.adata.obs_names, self.adata.var_names], other) for other in held)
        if self.embedding is not None:
            np.testing.assert_array_equal(self.adata.obsm["X_nbvcp"], self.embedding.loc[self.adata.obs_names])

    @invariant()
    def getters_are_right_or_refuse(self):
        try:
            values = nv.get.expression(self.adata, "log1p")
        except ValueError:
            assert not self.fitted
        else:
            self.check(values.to_numpy())


def test_no_order_of_calls_loses_data_or_gives_a_wrong_number():
    run_state_machine_as_test(Calls, settings=settings(max_examples=25, stateful_step_count=14))


def test_one_order_that_takes_every_step():
    """Random orders need not reach every rule."""
    steps = [
        (Calls.normalise, {"masked": True}),
        (Calls.project, {"embedded": True}),
        (Calls.fit_factors, {"batch_key": "lane"}),
        (Calls.save_and_load, {}),
        (Calls.slice_genes, {"seed": 0, "dropped": 10}),
        (Calls.add_a_layer, {}),
        (Calls.replace_x, {"seed": 0, "kind": "corrected"}),
        (Calls.fit_under_a_second_key, {"masked": True}),
        (Calls.normalise, {"masked": False}),
        (Calls.slice_cells, {"seed": 0}),
        (Calls.split_and_concatenate, {"merge": "same", "join": "outer"}),
        (Calls.project, {}),
        (Calls.replace_x, {"seed": 0, "kind": "scaled"}),
        (Calls.fit, {"masked": True}),
        (Calls.thin_and_go_on_from_there, {"seed": 0}),
        (Calls.normalise, {"masked": False}),
    ]
    calls = Calls()
    for step, arguments in steps:
        step(calls, **arguments)
        calls.nothing_is_lost()
        calls.getters_are_right_or_refuse()

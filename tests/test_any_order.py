"""Random orders of calls, against a fresh calculation from counts that are tracked beside the object."""

import tempfile
import warnings
from pathlib import Path

import anndata as ad
import numpy as np
from helpers import dense
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from scipy import stats

import nbvcp as nv

SEEDS = st.integers(0, 1000)


def expected_log(counts, totals, reference):
    """Sum over the binomial, for the cells that reach the reference."""
    k = np.arange(counts.max() + 1)
    return stats.binom.pmf(k, counts[..., None], (reference / totals)[:, None, None]) @ np.log1p(k)


class Calls(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.adata = nv.datasets.simulate(160, 40, r=np.geomspace(0.2, 2, 40), capture=np.linspace(0.1, 0.3, 160))
        self.adata.obs["nbvcp_group"] = self.adata.obs["true_capture"]
        self.adata.layers["nbvcp_denoised"] = self.adata.X.copy()
        self.original = self.adata.copy()
        self.counts = dense(self.adata.X)
        self.totals = None  # once they are recorded, dropping genes leaves them
        self.normalised = self.fitted = False

    def depths(self):
        self.totals = self.counts.sum(1) if self.totals is None else self.totals
        np.testing.assert_array_equal(self.adata.obs["nbvcp_total"], self.totals)
        (reference,) = self.adata.obs["nbvcp_reference_depth"].unique()
        return self.totals, reference

    def check(self, values):
        totals, reference = self.depths()
        deep = totals >= reference
        expected = expected_log(self.counts[deep], totals[deep], reference)
        np.testing.assert_allclose(dense(values)[deep], expected, rtol=1e-5)

    @rule()
    def fit(self):
        nv.tl.nbvcp(self.adata, outputs="log1p")
        self.check(self.adata.layers["nbvcp_log1p"])
        assert stats.spearmanr(self.adata.obs["nbvcp_capture"], self.totals).statistic > 0.9999
        self.fitted = True

    @rule()
    def normalise(self):
        nv.pp.normalize(self.adata)
        self.check(self.adata.X)
        if "nbvcp_log1p" in self.adata.layers:
            self.check(self.adata.layers["nbvcp_log1p"])
        self.normalised = True

    @precondition(lambda self: self.counts.mean() > 0.8)
    @rule(seed=SEEDS)
    def thin_and_go_on_from_there(self, seed):
        nv.pp.thin(self.adata, 0.7, rng=seed)
        thinned = dense(self.adata.layers["thinned"])
        assert (thinned <= self.counts).all()
        assert 0.6 < thinned.sum() / self.counts.sum() < 0.8
        if self.normalised:
            self.adata.layers["counts"] = thinned
        else:
            self.adata.X = thinned
        self.counts, self.totals, self.fitted = thinned, None, False

    @precondition(lambda self: self.adata.n_obs > 80)
    @rule(seed=SEEDS)
    def slice_cells(self, seed):
        self.keep(np.random.default_rng(seed).permutation(self.adata.n_obs)[20:])

    @precondition(lambda self: self.adata.n_vars > 20)
    @rule(seed=SEEDS, dropped=st.sampled_from([0, 1, 10]))
    def slice_genes(self, seed, dropped):
        genes = np.random.default_rng(seed).permutation(self.adata.n_vars)[dropped:]
        self.adata, self.counts = self.adata[:, genes].copy(), self.counts[:, genes]

    @rule(merge=st.sampled_from([None, "same"]), join=st.sampled_from(["inner", "outer"]))
    def split_and_concatenate(self, merge, join):
        genes = self.adata.var_names
        self.adata = ad.concat([self.adata[:30], self.adata[30:]], merge=merge, join=join)[:, genes].copy()
        self.fitted = False

    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as folder:
            self.adata.write_h5ad(Path(folder, "x.h5ad"))
            self.adata = ad.read_h5ad(Path(folder, "x.h5ad"))

    def keep(self, cells):
        self.adata, self.counts = self.adata[cells].copy(), self.counts[cells]
        self.totals = None if self.totals is None else self.totals[cells]

    @invariant()
    def nothing_is_lost(self):
        np.testing.assert_array_equal(
            dense(self.adata.layers["counts"] if self.normalised else self.adata.X), self.counts
        )
        original = self.original[self.adata.obs_names, self.adata.var_names]
        np.testing.assert_array_equal(self.adata.obs["nbvcp_group"], original.obs["true_capture"])
        np.testing.assert_array_equal(dense(self.adata.layers["nbvcp_denoised"]), dense(original.X))

    @invariant()
    def getters_are_right_or_refuse(self):
        try:
            values = nv.get.expression(self.adata, "log1p")
        except ValueError:
            assert not self.fitted
        else:
            self.check(values.to_numpy())


def test_no_order_of_calls_loses_data_or_gives_a_wrong_number():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The fit under 'nbvcp' is of other counts")
        run_state_machine_as_test(Calls, settings=settings(max_examples=25, stateful_step_count=12))

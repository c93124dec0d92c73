"""The default model's posterior."""

import jax
import numpy as np
import numpyro
import pytest
from helpers import assert_same_results, theta
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from numpyro.infer import MCMC, NUTS
from scipy import sparse, special, stats
from test_likelihood import PRIORS, shared_data

import nbvcp as nv
from nbvcp._analysis._layers import OUTPUTS
from nbvcp._counts import _blocks
from nbvcp._models.genewise import _inference as _genewise_fit
from nbvcp._models.shared import _inference as _shared_fit
from nbvcp._models.shared import _program as _shared
from nbvcp._svi._optimiser import Optimiser


@pytest.fixture(scope="module")
def problem():
    return nv.datasets.simulate(
        50, 25, r=np.geomspace(0.3, 15, 25), p=0.95, capture=np.random.default_rng(0).beta(2, 18, 50)
    )


def test_means_agree_with_nuts(problem):
    """The likelihood tests show that this model is the oracle's, which NUTS takes far longer to sample."""
    counts = problem.X.toarray()
    with jax.enable_x64(True):
        mcmc = MCMC(NUTS(_shared.model, max_tree_depth=6), num_warmup=300, num_samples=700, progress_bar=False)
        mcmc.run(jax.random.key(0), shared_data(counts))
        samples = jax.device_get(mcmc.get_samples())
    fit = nv.tl.nbvcp(problem, priors=PRIORS, copy=True)
    sampled_theta = samples["capture"] * (samples["p"] / (1 - samples["p"]))[:, None]
    for ours, sampled in ((fit.var["nbvcp_r"], samples["r"].reshape(-1, 25)), (theta(fit)[:, 0], sampled_theta)):
        assert np.abs((ours - sampled.mean(0)) / sampled.std(0)).max() < 0.2
    np.testing.assert_allclose(fit.var["nbvcp_r_sd"], samples["r"].reshape(-1, 25).std(0), rtol=0.15)


def test_stored_capture_is_the_guides():
    problem = nv.datasets.simulate(50, 400, r=np.geomspace(0.3, 15, 400))
    data = shared_data(problem.X.toarray())
    params = _shared_fit.optimise(data, Optimiser(nv.SVIOptions()))
    mean = special.expit(params["capture_loc"])
    precision = np.exp(params["capture_log_precision"])
    guide = stats.beta(precision / (1 - mean), precision / mean)
    fit = nv.tl.nbvcp(problem, priors=PRIORS, copy=True)
    np.testing.assert_allclose(fit.obs["nbvcp_capture"], guide.mean(), rtol=0.001)
    np.testing.assert_allclose(fit.obs["nbvcp_capture_sd"], guide.std(), rtol=0.005)


@pytest.mark.parametrize("mean_theta", [0.2, 2])
def test_intervals_cover_the_truth(mean_theta):
    adata = nv.datasets.simulate(2000, 5000, p=mean_theta / (mean_theta + 0.1))
    nv.tl.nbvcp(adata, outputs=())
    r, sd, true_r = (adata.var[name].to_numpy() for name in ("nbvcp_r", "nbvcp_r_sd", "true_r"))
    low, high = stats.gamma.interval(0.95, (r / sd) ** 2, scale=sd**2 / r)
    covered = (low < true_r) & (true_r < high)
    assert 0.93 <= covered.mean() <= 0.97
    assert covered[np.argsort(-true_r)[:100]].mean() >= 0.9
    capture, sd, truth = (adata.obs[name] for name in ("nbvcp_capture", "nbvcp_capture_sd", "true_capture"))
    assert 0.93 <= (abs(truth * capture.mean() / truth.mean() - capture) < 1.96 * sd).mean() <= 0.97


GIVEN = nv.Priors(r=(1, 0.2), p=(2, 2), capture=(2, 10))


@pytest.mark.parametrize("priors", [None, GIVEN], ids=["weak", "given"])
def test_a_start_at_the_priors_reaches_the_same_fit(problem, priors):
    default = nv.tl.nbvcp(problem, priors=priors, copy=True)
    slow = nv.tl.nbvcp(problem, priors=priors, svi=nv.SVIOptions(start="prior"), copy=True)
    assert slow.uns["nbvcp"]["elbo"][0] < default.uns["nbvcp"]["elbo"][0] - 100
    np.testing.assert_allclose(slow.var["nbvcp_r"], default.var["nbvcp_r"], rtol=0.003)
    np.testing.assert_allclose(theta(slow), theta(default), rtol=0.003)


def test_the_textbook_route_reaches_the_same_fit(problem):
    default = nv.tl.nbvcp(problem, priors=GIVEN, copy=True)
    options = nv.SVIOptions(start="prior", batch_size=16, max_steps=20_000)
    textbook = nv.tl.nbvcp(problem, priors=GIVEN, svi=options, copy=True)
    first, last = textbook.uns["nbvcp"]["elbo"][[0, -1]] - default.uns["nbvcp"]["elbo"][-1]
    assert first < -100
    assert -1 < last < 0.01
    # Plain Adam crawls along the ridge on which all r rise as θ falls, so it stops a little short on that one.
    ratio = textbook.var["nbvcp_r"] / default.var["nbvcp_r"]
    assert (abs(ratio - 1) < 0.5 * default.var["nbvcp_r_sd"] / default.var["nbvcp_r"]).all()
    np.testing.assert_allclose(ratio, ratio.mean(), rtol=0.03)
    np.testing.assert_allclose(theta(textbook) * ratio.mean(), theta(default), rtol=0.03)


def with_a_factor(model):
    def changed(data):
        with numpyro.handlers.trace() as sites:
            model(data)
        numpyro.factor("pull", -3 * (sites["r"]["value"] * data.gene_weight).sum())

    return changed


@pytest.mark.parametrize("shared_p", [True, False])
def test_changing_the_model_changes_the_fit(problem, monkeypatch, shared_p):
    """Multiplying the model's density by exp(-3 r) must do just what adding 3 to the prior's rate does."""
    plain = nv.tl.nbvcp(problem, shared_p=shared_p, copy=True)
    expected = nv.tl.nbvcp(problem, shared_p=shared_p, priors=nv.Priors(r=(0.05, 3.01)), copy=True)
    module = _shared_fit if shared_p else _genewise_fit
    monkeypatch.setattr(module, "PROGRAM", module.PROGRAM._replace(model=with_a_factor(module.PROGRAM.model)))
    changed = nv.tl.nbvcp(problem, shared_p=shared_p, copy=True)
    assert changed.var["nbvcp_r"].sum() < 0.8 * plain.var["nbvcp_r"].sum()
    np.testing.assert_allclose(changed.var["nbvcp_r"], expected.var["nbvcp_r"], rtol=0.003)


def test_running_out_of_steps_warns_at_the_caller(small):
    with pytest.warns(UserWarning, match="did not converge in 2 steps") as caught:
        nv.tl.nbvcp(small, svi=nv.SVIOptions(max_steps=2))
    assert caught[0].filename == __file__
    assert small.uns["nbvcp"]["converged"] is False


@given(st.integers(0, 1000))
def test_reordering_reorders_the_results(seed):
    rng = np.random.default_rng(seed)
    adata = nv.datasets.simulate(40, 30, rng=seed)
    cells = rng.permutation(40)
    genes = rng.permutation(30)
    shuffled = nv.tl.nbvcp(adata[cells][:, genes], copy=True)
    assert_same_results(shuffled, nv.tl.nbvcp(adata, copy=True)[cells][:, genes], skip=["seed"])


@given(st.integers(0, 1000), st.integers(1, 500), st.sampled_from([sparse.csr_matrix, sparse.csc_matrix, np.asarray]))
def test_block_size_changes_nothing(seed, size, container):
    adata = nv.datasets.simulate(40, 30, rng=seed)
    whole = nv.tl.nbvcp(adata, outputs=OUTPUTS, copy=True)
    adata.X = container(adata.X.toarray())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_blocks, "BLOCK_SIZE", size)
        assert_same_results(nv.tl.nbvcp(adata, outputs=OUTPUTS, copy=True), whole, rtol=0)


def test_thinning_scales_theta_and_keeps_r():
    adata = nv.datasets.simulate(1500, 500, p=0.95)
    nv.pp.thin(adata, 0.25)
    before, after = (nv.tl.nbvcp(adata, layer=layer, copy=True) for layer in (None, "thinned"))
    assert after.uns["nbvcp"]["r_total"] == pytest.approx(before.uns["nbvcp"]["r_total"], rel=0.03)
    assert np.median(after.var["nbvcp_r"] / before.var["nbvcp_r"]) == pytest.approx(1, abs=0.03)
    assert np.median(theta(after) / theta(before)) == pytest.approx(0.25, rel=0.03)


@settings(max_examples=60)
@given(st.integers(0, 10_000), st.integers(2, 200), st.integers(10, 100), st.sampled_from([0.3, 0.9, 0.999]))
@example(0, 158, 10, 0.3)  # three quarters of the cells are empty
@example(3273, 8, 10, 0.999)  # one of the eight falls short of even the default reference, which is no cause to warn
@example(10, 30, 10, 0.999)  # Σ r is under 4
def test_small_and_shallow_fits_converge_near_the_counts(seed, n_cells, n_genes, p):
    adata = nv.datasets.simulate(n_cells, n_genes, p=p, rng=seed)
    assume(adata.X.sum() > 30)
    nv.tl.nbvcp(adata, outputs=())
    uns = adata.uns["nbvcp"]
    assert uns["elbo"][-1] < 0
    fitted = adata.obs["nbvcp_total"].to_numpy() > 0  # empty cells are left out of the likelihood
    fitted_over_seen = uns["r_total"] * theta(adata)[fitted].sum() / adata.X.sum()
    # Under the weak prior, θ is inverse gamma with the shape Σ r, whose mean is 1 / (Σ r - 1) above the estimate.
    skew = 1 / (uns["r_total"] - 1)
    assert 0.96 < fitted_over_seen < 1.02 + skew

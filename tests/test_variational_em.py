"""The factor model's fit against its NumPyro program, and its kernels against NumPy."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer import SVI, Trace_ELBO, init_to_value
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.util import log_density
from numpyro.optim import Adam
from scipy import sparse, stats
from scipy.spatial.distance import cdist

import nbvcp as nv
from nbvcp._analysis.transfer._index import Index
from nbvcp._math import _elementary
from nbvcp._math._neighbours import nearest
from nbvcp._models.factors import _density, _inference, _sums
from nbvcp._models.factors._placing import Placer
from nbvcp._models.factors._state import WORKING_R, Gaussian
from nbvcp._svi import History

SEEDS = st.integers(0, 1000)


def small_case(seed=0, n_cells=80, n_genes=30):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(n_cells, 2))
    log_size = rng.normal(0, 0.3, n_cells).astype("f")
    mean = np.exp(log_size[:, None] + rng.normal(1.5, 0.7, n_genes) + z @ rng.normal(0, [[0.6], [0.35]], (2, n_genes)))
    counts = rng.negative_binomial(WORKING_R, WORKING_R / (WORKING_R + mean)).astype(np.int32)
    return counts, log_size, (z + rng.normal(size=z.shape)).astype("f")


def fit(counts, log_size, start, **options):
    history = History(nv.SVIOptions(**options))
    state = _inference.fit_subsample(sparse.csr_array(counts), log_size, start, history, np.random.default_rng(0))
    return state, history


@pytest.fixture(scope="module")
def solved():
    counts, log_size, start = small_case()
    state, history = fit(counts, log_size, start, tolerance=1e-8)
    return (counts, log_size, state.prior.sd, WORKING_R), state, history


def sampled_elbo(arguments, z, w):
    rng = np.random.default_rng(0)
    posteriors = {"z": stats.norm(z.mean, z.var**0.5), "w": stats.norm(w.mean, w.var**0.5)}
    draws = {name: q.rvs((3000, *q.mean().shape), random_state=rng) for name, q in posteriors.items()}
    joint = jax.jit(jax.vmap(lambda draw: log_density(_density.model, arguments, {}, draw)[0]))(draws)
    return np.asarray(joint) - sum(q.logpdf(draws[name]).sum((1, 2)) for name, q in posteriors.items())


def test_the_elbo_is_that_of_the_numpyro_model(solved):
    arguments, state, history = solved
    sampled = sampled_elbo(arguments, state.z, state.w)
    assert stats.sem(sampled) < 0.15
    # Ours bounds each count's expectation from below, here by under a thousandth of a nat.
    slack = sampled.mean() + history.losses[-1]
    assert -4 * stats.sem(sampled) < slack < 4e-4 * arguments[0].size


def test_stock_svi_finds_the_same_posterior(solved):
    arguments, state, history = solved
    # Started from other factors, SVI would find a mirror image.
    guide = AutoNormal(_density.model, init_loc_fn=init_to_value(values={"z": state.z.mean / 2, "w": state.w.mean / 2}))
    svi = SVI(_density.model, guide, Adam(lambda step: 0.05 / (1 + step / 150)), Trace_ELBO(2))
    params = svi.run(jax.random.key(0), 4000, *arguments, progress_bar=False).params
    stock = {name: Gaussian(params[f"{name}_auto_loc"], params[f"{name}_auto_scale"] ** 2) for name in "zw"}
    for theirs, ours in ((stock["z"], state.z), (stock["w"], state.w)):
        assert np.sqrt(np.mean((theirs.mean - ours.mean) ** 2 / ours.var)) < 0.3
        assert np.median(np.abs(np.log(theirs.var / ours.var))) < 0.1
    assert sampled_elbo(arguments, **stock).mean() == pytest.approx(-history.losses[-1], abs=1.5)


def test_placing_finds_the_fitted_cells_again(solved):
    (counts, log_size, _, _), state, _ = solved
    placer = Placer(state.w, state.z.mean[:8], np.ones(counts.shape[1], dtype=bool))
    z = placer.posterior(sparse.csr_array(counts), log_size)
    assert np.sqrt(np.mean((z.mean - state.z.mean) ** 2 / state.z.var)) < 0.1
    np.testing.assert_allclose(z.var, state.z.var, rtol=0.15)


def test_a_falling_elbo_is_not_convergence(monkeypatch):
    honest = _inference.Subsample.step_genes
    calls = []

    def spoiled(sample, state):
        calls.append(None)
        w = honest(sample, state)
        return w._replace(mean=w.mean + 0.5) if len(calls) == 6 else w

    monkeypatch.setattr(_inference.Subsample, "step_genes", spoiled)
    stopped = fit(*small_case(), max_steps=5, tolerance=1e-8)[1]
    assert stopped.losses[-1] == stopped.losses[-2]
    assert not stopped.converged
    calls.clear()
    finished = fit(*small_case(), tolerance=1e-8)[1]
    assert finished.converged
    assert finished.losses[-1] < stopped.losses[-1]


@given(SEEDS)
def test_the_elbo_never_falls(seed):
    history = fit(*small_case(seed, 20 + seed % 60, 5 + seed % 20))[1]
    assert history.converged
    assert (np.diff(history.losses) < 1e-6 * history.losses[0]).all()


def test_exp_and_log_are_as_exact_as_float32():
    x = np.linspace(-39, 39, 2001, dtype="f")
    np.testing.assert_allclose([_elementary.exp(value) for value in x], np.exp(x.astype(float)), rtol=3e-6)
    y = np.exp(x)
    np.testing.assert_allclose([_elementary.log(value) for value in y], np.log(y.astype(float)), rtol=1e-6, atol=2e-7)


@given(SEEDS)
def test_sums_over_fitted_means_equal_dense_ones(seed):
    rng = np.random.default_rng(seed)
    cells, genes = (rng.normal(0, 0.7, (rng.integers(1, 700), 4)).astype("f") for _ in range(2))
    means = np.exp(cells.astype(float) @ genes.T)
    dispersion = rng.lognormal(-2, 1, len(genes))
    by_cell = rng.random(len(cells))
    by_gene = rng.random(len(genes))
    of_cells, of_genes = _sums.saturated_sums(cells, genes, dispersion, by_gene, by_cell)
    np.testing.assert_allclose(of_cells, means / (1 + dispersion * means) @ by_gene, rtol=1e-4)
    np.testing.assert_allclose(of_genes, by_cell @ (means / (1 + dispersion * means)), rtol=1e-4)
    found = _sums.bands(cells, genes, 64, by_cell)
    np.testing.assert_allclose(found.sums.sum(1), means.sum(0), rtol=1e-5)
    np.testing.assert_allclose(found.weights.sum(1), by_cell.sum())
    np.testing.assert_allclose((found.cells * found.means**2).sum(1), (means**2).sum(0), rtol=0.01)
    counts = sparse.csr_array(rng.poisson(1, means.shape).astype(np.int32))
    np.testing.assert_array_equal(found.molecules(counts, cells, genes).sum(1), counts.sum(0))


@given(SEEDS, st.integers(1, 40))
def test_neighbours_are_exact_even_among_ties(seed, k):
    rng = np.random.default_rng(seed)
    points, among = (rng.integers(-3, 4, (rng.integers(1, 300), 3)).astype("f") for _ in range(2))
    distances = cdist(points, among, "sqeuclidean")
    found = nearest(points, among, k)
    np.testing.assert_allclose(found.squared_distance, np.sort(distances)[:, :k], atol=1e-4)
    np.testing.assert_allclose(np.take_along_axis(distances, found.indices, 1), found.squared_distance, atol=1e-4)
    assert (np.diff(np.sort(found.indices)) > 0).all()


def test_the_index_finds_most_true_neighbours_among_many():
    rng = np.random.default_rng(0)
    points = (rng.normal(0, 3, (20, 8))[rng.integers(20, size=20_500)] + rng.normal(size=(20_500, 8))).astype("f")
    found = Index(points[500:], rng).nearest(points[:500], 10).indices
    truth = np.argsort(cdist(points[:500], points[500:]))[:, :10]
    assert np.mean([np.isin(row, true).mean() for row, true in zip(found, truth, strict=True)]) > 0.95

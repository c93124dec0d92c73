"""Each likelihood and ELBO against a literal version."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import handlers
from numpyro.infer import Trace_ELBO
from numpyro.infer.util import log_density
from scipy import integrate, special, stats

import nbvcp as nv
from nbvcp._counts import open_counts, scan, sums_by
from nbvcp._math._distribution import CountDistribution
from nbvcp._models import Plan
from nbvcp._models.genewise import Genewise
from nbvcp._models.genewise import _inference as _genewise_fit
from nbvcp._models.genewise import _program as _genewise
from nbvcp._models.genewise._cells import place_cells
from nbvcp._models.shared import _inference as _shared_fit
from nbvcp._models.shared import _program as _shared
from nbvcp._models.shared._estimate import DepthClasses
from nbvcp._models.shared._memberships import assign
from nbvcp._models.shared._totals import Solution
from nbvcp._svi import _quadrature, _special
from nbvcp._svi._optimiser import Optimiser
from nbvcp._svi._padding import Axis, padded
from nbvcp._svi._program import QuadratureELBO

PRIORS = nv.Priors(capture=(2, 18))


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def statistics_of(counts):
    return scan(open_counts(counts), np.ones(counts.shape[1], dtype=bool), histogram=True)


def shared_data(counts, group=None, variable_capture=True):
    """Give each cell its own class, as the oracle does."""
    group = np.zeros(len(counts), dtype=int) if group is None else group
    statistics = statistics_of(counts)
    shape = (group.max() + 1, counts.shape[1])
    histogram = sums_by(statistics, group)[0]
    classes = DepthClasses(group, statistics.totals.astype(float), np.ones(len(counts)))
    plan = Plan(priors=PRIORS) if variable_capture else Plan(variable_capture=False)
    return _shared_fit.prepare(histogram, classes, shape, plan)


def observed_log_probability(model, data, values):
    site = handlers.trace(handlers.substitute(model, values)).get_trace(data)["counts"]
    return float(site["fn"].log_prob(site["value"]).sum())


def random_problem(seed, largest=50, shape=(12, 7)):
    rng = np.random.default_rng(seed)
    counts = (largest ** rng.random(shape)).astype(int) * (rng.random(shape) < 0.6)
    counts[:, 0] += 1  # no cell is empty
    counts[0] += 1  # nor any gene
    counts[1, 1] = largest
    return counts, rng.lognormal(0, 2, shape[1]), rng.uniform(0.05, 0.99), rng.uniform(0.01, 1, shape[0])


@given(st.integers(0, 1000), st.sampled_from([3, 1000, 1_000_000]))
def test_default_equals_the_oracle_and_scipy(seed, largest):
    counts, r, p, capture = random_problem(seed, largest)
    ours = observed_log_probability(_shared.model, shared_data(counts), {"r": r[None], "p": p, "capture": capture})
    literal = observed_log_probability(oracle.model, counts, {"r": r, "p": p, "capture": capture})
    assert ours == pytest.approx(literal, rel=1e-9)
    assert ours == pytest.approx(oracle.log_pmf(counts, r, p, capture).sum(), rel=1e-9)


def test_the_joint_density_is_the_oracles():
    counts, r, p, capture = random_problem(0)
    values = {"r": r, "p": p, "capture": capture}
    ours = log_density(_shared.model, (shared_data(counts),), {}, values | {"r": r[None]})[0]
    assert float(ours) == pytest.approx(float(log_density(oracle.model, (counts,), {}, values)[0]), rel=1e-9)


@given(st.integers(0, 1000))
def test_constant_capture_is_totals_times_dirichlet_multinomial(seed):
    counts, r, p, _ = random_problem(seed)
    ours = observed_log_probability(_shared.model, shared_data(counts, variable_capture=False), {"r": r[None], "p": p})
    totals = counts.sum(1)
    literal = stats.nbinom.logpmf(totals, r.sum(), 1 - p) + stats.dirichlet_multinomial.logpmf(counts, r, totals)
    assert ours == pytest.approx(literal.sum(), rel=1e-9)


def test_groups_equal_scipy():
    counts, r, p, capture = random_problem(0)
    group = np.arange(len(counts)) % 3
    r = np.outer([1, 0.1, 5], r)
    ours = observed_log_probability(_shared.model, shared_data(counts, group), {"r": r, "p": p, "capture": capture})
    assert ours == pytest.approx(oracle.log_pmf(counts, r[group], p, capture).sum(), rel=1e-9)


def genewise_problem(shared_p, zero_inflated):
    rng = np.random.default_rng(3)
    p = np.full(40, 0.95) if shared_p else rng.uniform(0.5, 0.995, 40)
    gate = rng.uniform(0.001, 0.5, 40) * zero_inflated
    r = rng.lognormal(0.5, 1.2, 40)
    capture = np.geomspace(0.01, 0.5, 60)
    counts = nv.datasets.simulate(60, 40, r=r, p=p, gate=gate, capture=capture).X.toarray()
    counts[-1] += 1
    return counts, p, capture, CountDistribution(r, p / (1 - p), gate)


def genewise_data(counts, capture, genes, variant):
    """Put known captures on the nodes that the fit would choose."""
    statistics = statistics_of(counts)
    grid = place_cells(statistics, genes, (2, 18), capture, for_genes=0).grid
    grid = replace(grid, low=min(grid.low, np.log(capture.min())), high=max(grid.high, np.log(capture.max())))
    weights = grid.weights(np.log(capture))
    data = _genewise_fit.prepare(
        statistics.histogram, capture, Solution(genes.r, genes.r, genes.theta[0], 0.1, None), variant
    )
    return data._replace(
        nodes=grid.nodes,
        cells_at=weights.sum(0),
        molecules_at=weights.T @ counts,
        detected_at=weights.T @ (counts > 0) if variant.zero_inflated else None,
        constant=data.constant + counts.sum(1) @ np.log(capture),
    )


GENEWISE = pytest.mark.parametrize(("shared_p", "zero_inflated"), [(False, False), (True, True), (False, True)])


@GENEWISE
def test_genewise_equals_scipy(shared_p, zero_inflated):
    counts, p, capture, genes = genewise_problem(shared_p, zero_inflated)
    data = genewise_data(counts, capture, genes, Plan(shared_p=shared_p, zero_inflated=zero_inflated))
    values = {"r": genes.r, "p": p[0], "logit_p": special.logit(p), "gate": genes.gate}
    literal = oracle.log_pmf(counts, genes.r, p, capture, genes.gate).sum()
    assert observed_log_probability(_genewise.model, data, values) == pytest.approx(literal, rel=1e-6)


def integrated(counts, r, p, gate, prior):
    capture = np.geomspace(1e-5, 1 - 1e-9, 2000)
    log_likelihood = oracle.log_pmf(counts, r, p, capture[:, None], gate).sum(2)
    log_joint = log_likelihood + stats.beta.logpdf(capture, *prior)[:, None]
    peak = log_joint.max(0)
    return peak + np.log(integrate.simpson(np.exp(log_joint - peak), capture, axis=0))


@GENEWISE
def test_genewise_predictive_integrates_capture_out(shared_p, zero_inflated, monkeypatch):
    counts, p, _, genes = genewise_problem(shared_p, zero_inflated)
    monkeypatch.setattr(Genewise, "population_prior", lambda _: np.array([[2.0], [9.0]]))
    fit = Genewise(r=genes.r, p=p, gate=genes.gate, mean_capture=1, prior_scale=1)
    ours = fit.log_predictive(statistics_of(counts), None)
    assert ours.sum() == pytest.approx(integrated(counts, genes.r, p, genes.gate, (2, 9)).sum(), rel=1e-6)


def test_mixture_sums_components_out():
    counts, p, _, genes = genewise_problem(True, False)
    r = genes.r[:, None] * np.random.default_rng(0).lognormal(0, 0.2, (40, 3))
    weights = np.array([0.2, 0.3, 0.5])
    prior = np.array([[2.0, 3, 4], [9, 9, 20]])
    ours = assign(statistics_of(counts), Solution(r, r, genes.theta[0], 0.1, prior), weights).log_predictive
    literal = [np.log(weights[k]) + integrated(counts, r[:, k], p, 0.0, prior[:, k]) for k in range(3)]
    np.testing.assert_allclose(ours, special.logsumexp(literal, axis=0), rtol=1e-6)


@partial(jax.jit, static_argnums=0)
def sampled_and_exact_losses(program, data):
    def loss(objective, key):
        return objective.loss(key, data.start, program.model, program.guide, data)

    keys = jax.random.split(jax.random.key(0), 4000)
    sampled = jax.vmap(partial(loss, Trace_ELBO()))(keys)
    return sampled, loss(QuadratureELBO(program), None)


def monte_carlo_and_quadrature(program, data):
    sampled, exact = sampled_and_exact_losses(program, data)
    return sampled.mean(), stats.sem(sampled), exact


@pytest.mark.parametrize("p", [0.6, 0.9, 0.999])
def test_quadrature_elbo_equals_the_monte_carlo_one(p):
    counts = nv.datasets.simulate(60, 30, r=np.geomspace(0.1, 20, 30), p=p).X.toarray()
    statistics = statistics_of(counts)
    classes = DepthClasses.of(np.zeros(60, dtype=int), statistics.totals)
    data = _shared_fit.prepare(statistics.histogram, classes, (1, 30), Plan(priors=PRIORS))
    fitted = _shared_fit.optimise(data, Optimiser(nv.SVIOptions()))
    # Padding gives the three cases one shape, which is compiled once.
    data = data._replace(start=fitted)
    pairs = Axis(2048, weights=("pair_cells",), others=("pair_slot", "pair_value"))
    cells = Axis(60, weights=("cells",), others=("group", "total", "capture_loc", "capture_log_precision"))
    mean, error, exact = monte_carlo_and_quadrature(_shared.PROGRAM, padded(data, pairs, cells))
    assert error < 0.5
    assert abs(mean - exact) < 4 * error


@pytest.mark.parametrize("shared_p", [True, False])
def test_cubature_elbo_equals_the_monte_carlo_one(shared_p):
    counts, _, capture, genes = genewise_problem(shared_p, True)
    data = genewise_data(counts, capture, genes, Plan(shared_p=shared_p, zero_inflated=True))
    narrow = {"log_scale": data.start["log_scale"] - 1, "slope": data.start["slope"] + 0.1}
    mean, error, exact = monte_carlo_and_quadrature(_genewise.PROGRAM, data._replace(start=data.start | narrow))
    assert error < 1
    assert abs(mean - exact) < 4 * error


def test_special_functions_and_their_derivatives():
    x = np.geomspace(1e-12, 1e12, 500)
    np.testing.assert_allclose(_special.gammaln(x), special.gammaln(x), rtol=1e-13, atol=1e-13)
    np.testing.assert_allclose(jax.vmap(jax.grad(_special.gammaln))(x), special.digamma(x), rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(jax.vmap(jax.grad(jax.grad(_special.gammaln)))(x), special.polygamma(1, x), rtol=1e-11)


@given(st.floats(0.05, 1e6), st.floats(0.5, 1e6))
def test_quadrature_points_have_the_expected_sufficient_statistics(a, b):
    weights = np.array([1, 4, 1]) / 6
    x = np.array(_quadrature.Gamma(a, b).points())
    np.testing.assert_allclose([x, np.log(x)] @ weights, [a / b, special.digamma(a) - np.log(b)], 1e-9, 1e-9)
    x = np.array(_quadrature.Beta(a, b).points())
    expected = special.digamma([a, b]) - special.digamma(a + b)
    np.testing.assert_allclose([np.log(x), np.log1p(-x)] @ weights, expected, 1e-5, 1e-9)

"""A first call traces little, and compiles only what repays it. All is counted, and not timed."""

import contextlib
import gc
import signal
import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.special
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tfbayes.diagnostics import convergence
from tfbayes.inference.mcmc import compiling
from tfbayes.likelihoods.families import FAMILIES
from tfbayes.models.densities.density import with_gradient
from tfbayes.models.target import as_problem
from tfbayes.runtime.compiled import graphs
from tfbayes.runtime.compiled.program import SHARED_PROGRAMS, Program

tfd = tfp.distributions
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.normal(size=120), "g": np.arange(120) % 6})
TABLE["y"] = RNG.poisson(np.exp(1 + 0.3 * TABLE["x"]))


@pytest.fixture
def traces(monkeypatch):
    """For each program that is traced, whether it is for XLA."""
    found, trace = [], Program._trace

    def watched(self, args, flat, xla, sequential):
        found.append(xla)
        return trace(self, args, flat, xla, sequential)

    monkeypatch.setattr(Program, "_trace", watched)
    return found


def counts(table=TABLE, **options):
    return tb.regression("y ~ x", table, family="poisson", **options)


def normal():
    def log_prob(x):
        return tf.reduce_sum(tfd.Normal([1.0, -2.0], [0.5, 3.0]).log_prob(x))

    return tb.Target(log_prob, np.zeros(2, np.float32))


def test_a_small_density_is_traced_once_and_never_compiled(traces, monkeypatch):
    def watched(self, x):
        calls.append(tf.executing_eagerly())
        return log_prob(self, x)

    calls, log_prob = [], tfd.Normal.log_prob
    monkeypatch.setattr(tfd.Normal, "log_prob", watched)
    result = tb.sample(normal(), seed=0)
    assert calls.count(False) == 1 and not any(traces)
    np.testing.assert_allclose(result.mean(), [1, -2], atol=0.2)


def test_other_rows_and_priors_reuse_the_sampler():
    tb.sample(counts(priors={"coefficients": tfd.Normal(0.7, 3.0)}), seed=0)
    before = SHARED_PROGRAMS.num_traces
    tight = counts(TABLE[:90], priors={"coefficients": tfd.Normal(-0.4, 1e-3)})
    assert tb.sample(tight, seed=0).mean()["coefficients"] == pytest.approx(-0.4, abs=2e-3)
    assert SHARED_PROGRAMS.num_traces == before


def test_much_work_is_compiled_at_the_same_step_whatever_ran_before(traces, monkeypatch):
    monkeypatch.setattr(compiling, "_COMPILING", 0.3)
    SHARED_PROGRAMS.entries.clear()
    target, options = normal(), {"num_draws": 8000, "num_chains": 2, "seed": 0}
    monkeypatch.setattr(compiling, "_AN_OP", 1e-6)
    first = tb.sample(target, **options)
    assert traces.count(True) == 1
    np.testing.assert_array_equal(tb.sample(target, **options).draws, first.draws)
    np.testing.assert_allclose(first.variance(), [0.25, 9], rtol=0.1)
    assert traces.count(True) == 1


def test_a_gaussian_process_is_never_compiled(traces, monkeypatch):
    monkeypatch.setattr(compiling, "_COMPILING", -10)
    x, y = TABLE["x"].to_numpy()[:10], np.sin(TABLE["x"].to_numpy()[:10])
    shape = np.exp(-np.abs(x[:, None] - x)) + 0.1 * np.eye(10)

    def log_prob(log_variance):
        factor = tf.linalg.cholesky(tf.exp(log_variance) * shape)
        return tfd.MultivariateNormalTriL(scale_tril=factor).log_prob(y)

    result = tb.sample(tb.Target(log_prob, np.float64(0)), seed=0)
    # The variance is inverse gamma.
    exact = np.log(y @ np.linalg.solve(shape, y) / 2) - scipy.special.digamma(5)
    assert result.mean() == pytest.approx(
        exact, abs=4 * np.sqrt(scipy.special.polygamma(1, 5) / 4000)
    )
    assert result.diagnostics.ok and not any(traces)


@pytest.mark.parametrize(
    "compiling_takes, programs", [(100, 1), pytest.param(-10, 2, marks=pytest.mark.slow)]
)
def test_a_loop_is_compiled_once_for_the_checks_and_the_chains(
    traces, monkeypatch, compiling_takes, programs
):
    def log_prob(x):
        return -0.5 * tf.reduce_sum(
            tf.scan(lambda total, k: total + k * x, np.full(20, 0.1), 0 * x - 1)[-1] ** 2
        )

    monkeypatch.setattr(compiling, "_COMPILING", compiling_takes)
    result = tb.sample(tb.Target(log_prob, np.zeros(2)), target_ess=1000, seed=0)
    assert result.diagnostics.ok and traces.count(True) == programs
    np.testing.assert_allclose([result.mean(), np.sqrt(result.variance())], 0.5, atol=0.07)


@pytest.mark.filterwarnings("ignore:The fit does not match")
def test_a_new_number_of_rows_traces_nothing(traces):
    fit = tb.fit_laplace(tb.regression("x ~ y", TABLE), seed=0).sample(400, seed=0)
    whole = fit.predict(TABLE)
    expected, before = [whole.mean(), *whole.interval()], len(traces)
    for count in (1, 17, 100):
        own = fit.predict(TABLE[:count])
        found = [own.mean(), *own.interval()]
        np.testing.assert_allclose(found, np.array(expected)[:, :count], rtol=1e-9)
    assert len(traces) == before


def test_a_dropped_model_frees_its_programs():
    result = tb.sample(model := counts(), seed=0)
    result.predict(TABLE).mean()
    problem = as_problem(model)
    held = [problem, problem.cache, problem.data["y"], problem.density().flow(problem.data).point]
    held = [*map(weakref.ref, held)]
    del result, model, problem
    gc.collect()
    assert [each() for each in held] == [None] * 4


def test_ctrl_c_is_not_lost_in_tracing():
    def swallows(x):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        return x

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            graphs.trace(swallows, np.zeros(1))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and gc.isenabled()
    finally:
        signal.signal(signal.SIGINT, usual)


def test_the_largest_of_many_r_hats_is_judged_as_that_of_a_hundred():
    draws = np.random.default_rng(0).normal(size=(4, 100, 6000))
    means = draws.reshape(8, 50, -1).mean(1).var(0, ddof=1)
    among_100 = np.median(means.reshape(-1, 100).max(1))
    assert convergence.leeway_for(40, 4) == 1
    assert convergence.leeway_for(6000, 4) == pytest.approx(means.max() / among_100, rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("name", [k for k, v in FAMILIES.items() if v.suits_formulas])
def test_every_family_has_the_gradient_that_tensorflow_gives(name):
    family = FAMILIES[name]
    y = TABLE["y"] % 2 if family.classes == "two" else TABLE["y"] % 3
    y = y if family.classes or not family.support.contains(np.array(0.5)) else (y + 1) / 5
    trials = {"trials": 4} if family.needs == "trials" else {}
    model = tb.regression("y ~ x + (1 | g)", TABLE.assign(y=y), family=name, **trials)
    problem = as_problem(model)
    point = tf.constant(RNG.normal(0, 0.5, problem.layout.size))
    found = problem.density().flow(problem.data, with_gradient=True)(point[None], problem.data)
    expected = with_gradient(problem.density().value)(point, problem.data)
    for own, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(own[0], wanted, 1e-8, 1e-8)

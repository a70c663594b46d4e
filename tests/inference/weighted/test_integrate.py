import math
import tracemalloc

import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests.problems import assert_estimate, two_bumps
from tfbayes.inference.weighted.integrate import RunningMean
from tfbayes.ops.quasi import shifted_sobol

tfd = tfp.distributions
CUBE, IN_CUBE = ([0] * 5, [1] * 5), (math.sqrt(math.pi) / 2 * math.erf(1)) ** 5


def bell(x):
    return tf.exp(-tf.reduce_sum(x * x))


@pytest.mark.parametrize("quasi", [False, True])
def test_worked_example_has_mass_two_and_the_exact_moments(quasi):
    def moments(x):
        return tf.exp(two_bumps(x)) * tf.stack([1.0, x / 2, (x - 0.5) ** 2 / 2])

    estimate = tb.integrate(moments, tfd.Normal(0.0, 1.5), quasi=quasi, seed=0)
    assert_estimate(estimate, [2, 0.5, 0.875], 1e-4 if quasi else 0.01)


@pytest.mark.parametrize("quasi", [False, True])
@pytest.mark.slow
def test_a_hundred_million_points_need_no_more_memory(quasi):
    tracemalloc.start()
    estimate = tb.integrate(bell, bounds=CUBE, num_draws=10**8, quasi=quasi, seed=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_estimate(estimate, IN_CUBE, 1e-6 if quasi else 2e-5)
    assert peak < 1e8


@pytest.mark.parametrize("replicates", [0, 32], ids=["plain", "quasi"])
def test_error_bars_cover(replicates):
    def error_in_bars(seed):
        points = np.random.default_rng(seed).random((2048, 5))
        if replicates:
            points = shifted_sobol(5, 64, 0, 1, replicates, [seed, 0]).numpy()
        mean = RunningMean(2048, replicates)
        mean.add(np.exp(-np.square(points).sum(1, keepdims=True)))
        estimate = mean.estimate(tf.TensorSpec([]))
        assert estimate.diagnostics.ok
        return abs(estimate.value - IN_CUBE) / estimate.standard_error

    covered = sum(error_in_bars(seed) < 1.96 for seed in range(400))
    assert scipy.stats.binomtest(int(covered), 400, 0.95).pvalue > 1e-4


def test_expectation_takes_dicts_and_discrete_distributions():
    parts = {"count": tfd.NegativeBinomial(3.0, probs=0.5), "size": tfd.Normal([1.0, 2.0], 1.0)}
    estimate = tb.expectation(lambda p: p["count"] * p["size"], parts, seed=0)
    assert_estimate(estimate, [3, 6], 0.03)


def test_quasi_points_follow_a_multivariate_normal():
    normal = tfd.MultivariateNormalTriL([0.0, 1.0], [[1.0, 0.0], [0.5, 1.0]])
    assert_estimate(tb.expectation(lambda x: x[0] * x[1], normal, quasi=True, seed=0), 0.5, 1e-3)


def test_bounds_cut_a_proposal_short():
    estimate = tb.integrate(lambda x: tf.exp(-x), tfd.Cauchy(0.0, 1.0), bounds=(0, np.inf), seed=0)
    assert_estimate(estimate, 1, 0.01)


def test_numpy_integrand_runs_without_xla():
    with pytest.warns(UserWarning, match="without XLA"):
        estimate = tb.integrate(np.sin, bounds=(0, math.pi), num_draws=20_000, seed=0)
    assert_estimate(estimate, 2, 0.01)


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: x**-0.9, "cannot be trusted|infinite"),
        (lambda x: tf.math.log(x - 0.5), "NaN"),
        (lambda x: tf.exp(-1e12 * (x - 0.3) ** 2), "carry the estimate"),
    ],
    ids=["no variance", "undefined", "needle"],
)
def test_a_doubtful_integral_says_so(fn, cause):
    with pytest.warns(tb.InferenceWarning, match=cause):
        assert not tb.integrate(fn, bounds=(0, 1), seed=0).diagnostics.ok


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "needs a region"),
        ({"bounds": (1, 0)}, "low below high"),
        ({"bounds": (0, np.inf)}, "needs a proposal"),
        ({"bounds": (0, 1), "num_draws": 0}, "num_draws"),
        ({"proposal": tfd.Dirichlet([1.0, 1.0]), "quasi": True}, "quantiles"),
    ],
)
def test_bad_requests_are_named(options, cause):
    with pytest.raises(tb.ModelError, match=cause):
        tb.integrate(bell, **options)

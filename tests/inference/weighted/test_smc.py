import numpy as np
import pytest
import scipy.special
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests import problems
from tests.problems import assert_estimate, assert_moments

tfd = tfp.distributions


def test_regression_from_its_prior():
    model, mean, covariance, log_evidence = problems.linear_gaussian()
    result = tb.smc_sample(model, seed=0)
    assert result.draws["coefficients"].shape == (1, 8000, 2)
    assert_moments(result, mean, np.diag(covariance), "coefficients")
    assert_estimate(result.log_evidence, log_evidence, 0.06)


@pytest.mark.slow
def test_evidence_error_bars_cover():
    model, _, _, log_evidence = problems.linear_gaussian()
    estimates = [tb.smc_sample(model, num_draws=2000, seed=seed).log_evidence for seed in range(30)]
    scores = [(each.value - log_evidence) / each.standard_error for each in estimates]
    assert 0.5 < np.sqrt(np.mean(np.square(scores))) < 1.6


@pytest.mark.slow
def test_evidence_of_a_conjugate_count_model():
    y = np.array([3, 7, 4, 6, 5, 9])
    model = tb.Model({"rate": tfd.Gamma(2.0, 0.5)}, lambda p, _: tfd.Poisson(p["rate"]), None, y)
    exact = 2 * np.log(0.5) + scipy.special.gammaln(36) - 36 * np.log(6.5)
    result = tb.smc_sample(model, seed=0)
    assert_estimate(result.log_evidence, exact - scipy.special.gammaln(y + 1).sum(), 0.04)
    assert_moments(result, 36 / 6.5, 36 / 6.5**2, "rate")


def test_far_modes_get_their_right_shares():
    target = tfd.MixtureSameFamily(tfd.Categorical(probs=[0.3, 0.7]), tfd.Normal([-8.0, 8.0], 1.0))
    for seed in range(5):
        result = tb.smc_sample(target, tfd.Normal(0.0, 10.0), seed=seed)
        assert np.mean(result.draws > 0) == pytest.approx(0.7, abs=0.03)
        assert_estimate(result.log_evidence, 0, 0.05)


def test_no_gradient_is_needed():
    target = tb.Target(lambda x: -2 * np.square(x - 3).sum(-1), np.zeros(2), batched=True)
    result = tb.smc_sample(target, tfd.Normal(np.zeros(2), 4.0), seed=0, jit_compile=False)
    assert result.info["num_gradients"] == 0
    assert_moments(result, 3, np.full(2, 0.25))
    assert_estimate(result.log_evidence, np.log(np.pi / 2), 0.06)


def test_a_start_is_fitted_when_there_is_neither_prior_nor_proposal():
    result = tb.smc_sample(problems.worked_example(), seed=0)
    assert_moments(result, problems.MEAN, problems.VARIANCE)
    assert_estimate(result.log_evidence, problems.LOG_Z, 0.03)


def test_too_few_particles_are_flagged():
    with pytest.warns(tb.InferenceWarning, match="disagree"):
        tb.smc_sample(problems.linear_gaussian()[0], num_draws=64, seed=0)


def test_a_start_that_misses_the_support_is_an_error():
    target = tb.Target(lambda x: tf.where(x > 50, -x, -np.inf), 51.0)
    with pytest.raises(tb.InferenceError, match="support"):
        tb.smc_sample(target, tfd.Normal(0.0, 1.0), seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("method", [tb.smc_sample, tb.importance_sample])
def test_neals_funnel_is_flagged_since_its_neck_is_missed(method):
    target = tb.Target(problems.funnel, np.zeros(10))
    for seed in range(3):
        with pytest.warns(tb.InferenceWarning):
            assert "missed_mass" in method(target, seed=seed).diagnostics.codes


@pytest.mark.slow
@pytest.mark.parametrize("method", [tb.smc_sample, tb.importance_sample])
def test_a_gentle_funnel_is_right_and_passes(method):
    def log_prob(x):
        return -0.5 * ((x[0] / 0.25) ** 2 + tf.reduce_sum(x[1:] ** 2 * tf.exp(-x[0]) + x[0]))

    target = tb.Target(log_prob, np.zeros(3))
    variance = np.array([0.25**2, *[np.exp(0.25**2 / 2)] * 2])
    for seed in range(3):
        result = method(target, seed=seed)
        assert result.diagnostics.ok
        assert_moments(result, 0, variance)
        assert_estimate(result.log_evidence, 1.5 * np.log(2 * np.pi) + np.log(0.25), 0.05)

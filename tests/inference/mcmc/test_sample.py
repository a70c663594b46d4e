import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests import problems
from tests.problems import assert_moments
from tfbayes.inference.mcmc import drawing

tfd, tfb = tfp.distributions, tfp.bijectors
F = np.float64


@pytest.mark.parametrize(("method", "most_gradients"), [("auto", 4), ("nuts", 10)])
def test_regression_matches_its_closed_form_in_few_gradients(method, most_gradients):
    model, mean, covariance, _ = problems.linear_gaussian()
    result = tb.sample(model, method=method, seed=0)
    assert_moments(result, mean, np.diag(covariance), "coefficients", min_ess=4000)
    assert result.summary()["ess_bulk"].min() >= 4000
    assert result.info["num_gradients"] / result.info["ess"] < most_gradients
    assert {"lp", "diverging", "energy", "n_steps", "step_size"} <= set(result.sample_stats)
    assert ("tree_depth" in result.sample_stats) == (method == "nuts")


def test_the_step_size_is_the_one_that_was_taken():
    stats = tb.sample(problems.linear_gaussian()[0], seed=0).sample_stats
    # The tuned step is shortened, so that a whole number of them makes the jittered length.
    lengths = stats["step_size"] * stats["n_steps"]
    assert len(np.unique(lengths)) > 100 and lengths.max() / lengths.min() == pytest.approx(3, 0.05)


def test_given_lengths_are_kept():
    model = problems.linear_gaussian()[0]
    result = tb.sample(model, num_draws=300, num_warmup=100, num_chains=16, thin=2, seed=0)
    assert result.draws["coefficients"].shape == (16, 300, 2)
    assert result.info["num_steps"] == 700


def test_many_short_chains_are_judged_by_nested_r_hat():
    model, mean, covariance, _ = problems.linear_gaussian()
    result = tb.sample(model, num_chains=512, num_draws=16, seed=0)
    assert_moments(result, mean, np.diag(covariance), "coefficients")


def test_a_start_far_in_the_tail():
    def log_prob(p):
        return 300 * tf.math.log(p) + 700 * tf.math.log1p(-p)

    result = tb.sample(tb.Target(log_prob, 1e-6, constraints=tfb.Sigmoid()), seed=0)
    assert_moments(result, 301 / 1002, 301 * 701 / 1002**2 / 1003)


def test_extreme_scales_and_correlations_from_a_start_at_zero():
    sd = np.logspace(-3, 5, 5)
    whiten = np.linalg.inv(np.linalg.cholesky(np.outer(sd, sd) * (0.9999 + 1e-4 * np.eye(5))))
    mean = sd * [100, -50, 20, 5, -10]
    target = tb.Target(
        lambda x: -0.5 * tf.reduce_sum(tf.linalg.matvec(whiten, x - mean) ** 2), np.zeros(5)
    )
    for seed in range(5):
        result = tb.sample(target, seed=seed)
        assert_moments(result, mean, sd**2)
        assert result.info["num_gradients"] / result.info["ess"] < 15


def test_a_large_problem_learns_its_strong_directions():
    direction = np.ones(250) / np.sqrt(250)

    def log_prob(x):
        return -0.5 * (tf.reduce_sum(x**2) - 0.999 * tf.reduce_sum(x * direction) ** 2)

    result = tb.sample(tb.Target(log_prob, np.zeros(250)), seed=0)
    assert_moments(result, 0, 1 + 999 * direction**2)
    assert result.info["num_gradients"] / result.info["ess"] < 25


def test_dirichlet_and_lkj_parameters():
    result = tb.sample({"p": tfd.Dirichlet([2.0, 3.0, 5.0]), "L": tfd.CholeskyLKJ(3, 2.0)}, seed=0)
    shares = np.array([0.2, 0.3, 0.5])
    assert_moments(result, shares, shares * (1 - shares) / 11, "p")
    # A correlation under LKJ(eta) in d dimensions has variance 1 / (2 eta + d - 1).
    square = result.expectation(lambda p: tf.reduce_sum(p["L"][1] * p["L"][2]) ** 2)
    problems.assert_estimate(square, 1 / 6, 0.01)


def test_a_density_written_with_scan():
    def log_prob(steps):
        return -0.5 * tf.reduce_sum(tf.scan(lambda level, step: 0.5 * level + step, steps) ** 2)

    result = tb.sample(tb.Target(log_prob, np.zeros(4)), seed=0, jit_compile=True)
    assert_moments(result, 0, np.array([1, 1.25, 1.25, 1.25]))


def test_a_chain_stuck_in_a_negligible_mode_does_not_spoil_the_rest():
    def log_prob(x):
        return tfp.math.log_add_exp(-50 * (x - 1.5) ** 2, -50 * (x + 1.5) ** 2 - 60)

    assert_moments(tb.sample(log_prob, seed=0), 1.5, 0.01)


def test_chains_in_different_modes_fail_the_verdict():
    def log_prob(x):
        return tfp.math.log_add_exp(-0.5 * (x - 30) ** 2, -0.5 * (x + 30) ** 2)

    with pytest.warns(tb.InferenceWarning, match="several modes.*smc_sample"):
        tb.sample(log_prob, seed=0)


def test_a_density_that_turns_nan_fails_the_verdict():
    with pytest.warns(tb.InferenceWarning, match="NaN"):
        tb.sample(lambda x: tf.where(x > 2.5, np.nan, -0.5 * x**2), method="chees", seed=0)


def test_divergences_are_placed():
    """So short a warm-up fits no curve, which leaves the funnel's neck out of reach."""
    target = tb.Target(problems.funnel, np.zeros(10))
    with pytest.warns(tb.InferenceWarning, match="diverged"):
        result = tb.sample(
            target, method="chees", target_accept=0.7, num_warmup=0, num_draws=2000, seed=0
        )
    assert "where x[0] is below" in result.diagnostics.problems[0]


def test_a_missed_target_with_an_ample_ess_is_only_a_fact(monkeypatch):
    monkeypatch.setattr(drawing, "room_for_draws", lambda chains: 40)
    result = tb.sample(problems.linear_gaussian()[0], target_ess=10_000, num_chains=64, seed=0)
    assert result.diagnostics.ok and result.info["reached_target_ess"] is False
    assert result.draws["coefficients"].shape[1] == 40

"""Mini-batch chains, against closed forms."""

import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tfbayes.inference.stochastic import anchored
from tfbayes.networks.network import BayesianNetwork
from tfbayes.ops.mcmc import langevin

tfd = tfp.distributions


def line(num_rows):
    rng = np.random.default_rng(1)
    x = rng.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], num_rows)
    y = x @ [1.0, -2.0] + 0.5 * rng.normal(size=num_rows)
    covariance = np.linalg.inv(x.T @ x / 0.25 + np.eye(2) / 25)
    return x, y, covariance @ x.T @ y / 0.25, np.linalg.cholesky(covariance)


def is_standard(draws, mean, root, ess):
    white = np.linalg.solve(root, (draws.reshape(-1, 2) - mean).T)
    error = 4 / np.sqrt(ess)
    return np.abs(white.mean(1)).max() < error and np.allclose(
        np.cov(white), np.eye(2), atol=1.5 * error
    )


@pytest.mark.parametrize(("num_rows", "batch_size"), [(100, 7), (100_000, None)])
def test_a_linear_model_matches_the_closed_form(num_rows, batch_size):
    x, y, mean, root = line(num_rows)
    model = tb.linear_regression(x, y, prior_scale=5, noise_scale=0.5, intercept=False)
    result = tb.sample(model, method="stochastic", batch_size=batch_size, seed=0)
    draws, ess = result.draws["coefficients"], result.info["ess"]
    assert ess > 3000
    assert is_standard(draws, mean, root, ess)
    assert not is_standard(draws, mean, 1.1 * root, ess)
    assert "Not checked: Mini-batch chains have no acceptance test" in repr(result)


def test_a_skewed_posterior():
    y = np.random.default_rng(0).poisson(0.05, 300)
    model = tb.Model(tfd.Gamma(2.0, 1.0), lambda rate, x: tfd.Poisson(rate), None, y)
    result = tb.sample(model, batch_size=30, seed=0)
    exact = scipy.stats.gamma(2 + y.sum(), scale=1 / 301)
    assert result.mean() == pytest.approx(exact.mean(), abs=4 * exact.std() / 3000**0.5)
    assert result.variance() == pytest.approx(exact.var(), rel=0.1)


def test_chains_that_gradient_noise_heats_are_flagged(monkeypatch):
    monkeypatch.setattr(anchored, "_ALLOWED_HEAT", 100.0)
    rng = np.random.default_rng(0)
    model = tb.linear_regression(rng.normal(size=(500, 5)), rng.normal(size=500), noise_scale=1)
    with pytest.warns(tb.InferenceWarning, match="ran at a temperature"):
        assert "gradient_noise" in tb.sample(model, batch_size=4, seed=0).diagnostics.codes


@pytest.mark.slow
def test_cycles_match_the_closed_form_too(monkeypatch):
    monkeypatch.setattr(BayesianNetwork, "is_linear", False)
    x, y, mean, root = line(1000)
    start = keras.initializers.Constant([[1.0], [-2.0]])
    network = keras.Sequential(
        [keras.layers.Dense(1, use_bias=False, kernel_initializer=start, name="a")]
    )
    model = tb.neural_network(network, x, y, prior_scale=5, noise_scale=0.5)
    result = tb.sample(model, method="stochastic", num_draws=400, num_epochs=25_000, seed=0)
    assert result.info["ess"] > 1000
    assert is_standard(result.draws["a.kernel"], mean, root, 1000)
    assert not is_standard(result.draws["a.kernel"], mean, 1.25 * root, 1000)


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_long_step_leaves_a_normal_invariant(is_broken):
    rng = np.random.default_rng(0)
    position, momentum = tf.constant(rng.normal(size=(2, 20_000)))
    step, friction = tf.constant([1.2, 0.5], tf.float64)
    for _ in range(30):
        noise = rng.normal(size=20_000)
        momentum, move = langevin.drift(momentum, -position, step, friction, noise)
        position += step * momentum if is_broken else move
    assert (scipy.stats.kstest(position, "norm").pvalue < 1e-6) == is_broken


def test_options_of_the_wrong_method_are_refused():
    model = tb.linear_regression(*line(100)[:2])
    with pytest.raises(tb.ModelError, match="a Target has none"):
        tb.sample(tfd.Normal(0.0, 1.0), method="stochastic")
    with pytest.raises(tb.ModelError, match="options of the other method"):
        tb.sample(model, method="nuts", batch_size=10)
    with pytest.warns(tb.InferenceWarning, match="Raise num_epochs"):
        tb.sample(model, num_epochs=1, batch_size=10, seed=0)

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests import problems, shards
from tests.problems import worked_example

tfd = tfp.distributions


def divergence(fit):
    """KL(q || p) on the worked example, by quadrature."""
    grid = tf.linspace(-8.0, 8.0, 4001)
    log_q = fit.distribution.log_prob(grid).numpy()
    assert np.trapezoid(np.exp(log_q), grid) == pytest.approx(1, abs=1e-3)
    return np.trapezoid(np.exp(log_q) * (log_q - problems.two_bumps(grid) + problems.LOG_Z), grid)


def assert_matches_regression(fit):
    _, mean, covariance, _ = problems.linear_gaussian()
    sd = np.sqrt(np.diag(covariance))
    assert np.all(np.abs(fit.mean()["coefficients"] - mean) < 0.1 * sd)
    np.testing.assert_allclose(np.sqrt(fit.variance()["coefficients"]), sd, rtol=0.1)


@pytest.mark.parametrize("family", ["auto", "mean_field"])
def test_defaults_find_the_best_gaussian(family):
    fit = tb.fit_vi(worked_example(), family, seed=0)
    assert fit.mean() == pytest.approx(0.516623, abs=0.02)
    assert fit.variance() ** 0.5 == pytest.approx(0.876246, abs=0.02)
    assert fit.info["loss"] == pytest.approx(-0.636935, abs=0.01)
    assert divergence(fit) == pytest.approx(0.056213, abs=0.001)
    problems.assert_estimate(fit.log_evidence, problems.LOG_Z, 0.01)


@pytest.mark.parametrize(("family", "most"), [("mixture", 0.005), ("flow", 0.02)])
@pytest.mark.slow
def test_richer_families_come_closer(family, most):
    assert divergence(tb.fit_vi(worked_example(), family, seed=0)) < most


def test_the_tutorials_settings_stop_short_and_say_so():
    options = {"num_steps": 20_000, "num_draws": 1, "init_scale": 0.1, "seed": 0}
    with pytest.warns(tb.InferenceWarning, match="not converged"):
        fit = tb.fit_vi(worked_example(), optimizer=keras.optimizers.Adam(1e-4), **options)
    assert list(fit.history) == ["loss", "loc[x]", "scale[x]"]
    assert len(fit.history) == 20_000
    assert fit.history.iloc[0, 1:].tolist() == pytest.approx([0, 0.1])
    assert 0.4 < fit.variance() ** 0.5 < 0.85


def test_regression_with_defaults_with_ten_steps_and_with_mean_field():
    model = problems.linear_gaussian()[0]
    assert_matches_regression(tb.fit_vi(model, seed=0))
    with pytest.warns(tb.InferenceWarning, match="not converged"):
        tb.fit_vi(model, num_steps=10, seed=0)
    with pytest.warns(tb.InferenceWarning, match="too narrow"):
        tb.fit_vi(model, "mean_field", seed=0)


def test_a_far_start_is_left_behind():
    assert_matches_regression(tb.fit_vi(problems.linear_gaussian()[0], init_scale=1.0, seed=0))


@pytest.mark.parametrize("batch_size", [7, 32, 100])
def test_mini_batches_give_the_same_posterior(batch_size):
    model = problems.linear_gaussian()[0]
    assert_matches_regression(tb.fit_vi(model, batch_size=batch_size, seed=0))


def test_any_location_and_scale():
    loc, scale = np.array([1e5, -3.0, 0.0]), np.array([1e-2, 1e-4, 1e4])
    target = tb.Target(lambda x: tf.reduce_sum(tfd.Logistic(loc, scale).log_prob(x)), np.zeros(3))
    fit = tb.fit_vi(target, seed=0)
    assert np.all(np.abs(fit.mean() - loc) < 0.1 * scale)
    np.testing.assert_allclose(np.sqrt(fit.variance()), scale * np.pi / np.sqrt(3), rtol=0.1)


def test_an_optimiser_can_be_used_twice_and_a_layer_is_left_alone():
    optimizer, layer = keras.optimizers.Adam(0.02), keras.layers.Dense(1, kernel_initializer="ones")
    target = tb.Target(lambda x: -0.5 * tf.reduce_sum(layer(x[None, None]) - 2) ** 2, 0.0)
    assert tb.fit_vi(target, optimizer=optimizer, seed=0).mean() == pytest.approx(2, abs=0.05)
    assert_matches_regression(tb.fit_vi(problems.linear_gaussian()[0], optimizer=optimizer, seed=0))
    assert [weights.item() for weights in layer.get_weights()] == [1, 0]
    assert optimizer.iterations == 0


def test_a_density_that_turns_nan_fails_the_verdict_and_spoils_nothing():
    with pytest.warns(tb.InferenceWarning, match="NaN"):
        fit = tb.fit_vi(lambda x: tf.where(x > 2.5, np.nan, -0.5 * x**2), seed=0)
    assert fit.mean() == pytest.approx(0, abs=0.2)


@pytest.mark.slow
def test_a_long_stream_is_fitted_as_well_as_a_short_one(small_memory):
    """Each row counts 10,000 times, which makes a batch's gradient as noisy as in a vast stream."""
    weights = np.full(len(shards.X), 10_000.0)
    model = tb.Model(
        {"mean": tfd.Normal(np.float64(0), 1)},
        lambda p, x: tfd.Normal(p["mean"], 1.0),
        tf.data.Dataset.from_tensor_slices((shards.X, shards.LEVEL, weights)),
    )
    fit, sd = tb.fit_vi(model, batch_size=32, seed=0), weights.sum() ** -0.5
    assert abs(fit.mean()["mean"] - shards.LEVEL.mean(dtype=float)) < 0.1 * sd
    assert fit.variance()["mean"] ** 0.5 == pytest.approx(sd, rel=0.05)
    assert fit.info["loss"] == pytest.approx(-fit.log_evidence.value, abs=0.5)

"""All three methods, on a problem with a closed form and on a trained network."""

import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

import tfbayes as tb

METHODS = [tb.fit_laplace, tb.fit_vi, tb.sample]


@pytest.fixture(scope="module")
def linear(linreg):
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name="line")
    network = keras.Sequential([keras.Input((2,)), layer])
    return tb.neural_network(network, linreg.x, linreg.y, prior_scale=5, noise_scale=0.5)


def matches(result, mean, covariance):
    """Means within 0.1 sd and sds within 7%, also along the posterior's narrow direction."""
    x = np.array([[1.0, 0], [0, 1], [1, 1], [1, -1]])
    prediction, sd = result.predict(x), np.sqrt(np.einsum("ni,ij,nj->n", x, covariance, x))
    return np.all(np.abs(prediction.mean() - x @ mean) < 0.1 * sd) and np.allclose(
        np.sqrt(prediction.epistemic_variance()), sd, rtol=0.07
    )


@pytest.mark.parametrize("method", METHODS)
def test_one_dense_unit_matches_the_closed_form(method, linear, linreg):
    result = method(linear, seed=0)
    assert matches(result, linreg.mean, linreg.covariance)
    assert not matches(result, linreg.mean, 1.5 * linreg.covariance)
    assert result.mean()["line.kernel"].shape == (2, 1)
    if method is tb.sample:
        assert result.to_arviz().posterior["line.kernel"].shape[2:] == (2, 1)
        assert result.info["worst_ess"] > 2000
    if method is tb.fit_laplace:
        marginal = 25 * linreg.x @ linreg.x.T + 0.25 * np.eye(100)
        exact = scipy.stats.multivariate_normal(cov=marginal).logpdf(linreg.y)
        assert result.log_evidence.value == pytest.approx(exact, abs=1e-3)


def test_chains_cross_the_directions_that_the_rows_leave_free():
    rng, noise = np.random.default_rng(0), 0.02
    x, x_new = rng.normal(size=(2, 40, 80))
    y = x @ rng.normal(size=80)
    network = keras.Sequential([keras.Input((80,)), keras.layers.Dense(1, use_bias=False)])
    covariance = np.linalg.inv(x.T @ x / noise**2 + np.eye(80))
    mean = covariance @ x.T @ y / noise**2
    network.set_weights([mean[:, None]])
    result = tb.sample(tb.neural_network(network, x, y, prior_scale=1, noise_scale=noise), seed=0)
    assert result.info["method"] == "persistent" and result.info["num_gradients"] < 170_000
    for rows in (x, x_new):
        prediction = result.predict(rows)
        variance = np.einsum("ni,ij,nj->n", rows, covariance, rows)
        assert np.mean(np.square(prediction.mean() - rows @ mean) / variance) < 0.25**2
        assert np.mean(prediction.epistemic_variance() / variance) == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("batch_size", [7, 32, 100])
def test_batches_of_any_size_give_the_same_posterior(batch_size, linear, linreg):
    dataset = tf.data.Dataset.from_tensor_slices((linreg.x, linreg.y)).batch(batch_size)
    model = linear.with_data(dataset)
    fit = tb.fit_vi(model, batch_size=batch_size, seed=0)
    assert matches(fit, linreg.mean, linreg.covariance)
    assert not matches(fit, linreg.mean, linreg.covariance * 1.28)  # As if 32 x 4 rows were 100.
    from_arrays = tb.fit_vi(linear, batch_size=batch_size, seed=0)
    np.testing.assert_array_equal(fit.mean()["line.kernel"], from_arrays.mean()["line.kernel"])


def variables(network):
    return [variable.numpy().tobytes() for variable in network.variables]


@pytest.fixture(scope="module")
def sine_model(sine):
    return tb.neural_network(sine.network, sine.x, sine.y)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_a_trained_network_in_any_units(method, sine, sine_model):
    before, far = variables(sine.network), np.array([[-5.0], [5.0]])
    result = method(sine_model, seed=0)
    prediction = result.predict(sine.x_new)
    low, high = prediction.interval(0.9)
    assert np.sqrt(prediction.aleatoric_variance().mean()) == pytest.approx(0.1, rel=0.2)
    assert 0.85 < np.mean((low < sine.y_new) & (sine.y_new < high)) < 0.95
    doubt = prediction.epistemic_variance().mean()
    if method is not tb.fit_vi:  # Mean field is known to be too sure away from the data.
        assert result.predict(far).epistemic_variance().min() > 10 * doubt
    if method is tb.fit_laplace:
        np.testing.assert_allclose(prediction.mean(), sine.network(sine.x_new)[:, 0], atol=1e-5)
    assert variables(sine.network) == before

    if method is tb.sample:  # A second run is slow, and the next test has it in large units.
        return
    last = sine.network.layers[-1]
    kept = last.get_weights()
    try:
        last.set_weights([1000 * value for value in kept])
        scaled_model = sine_model.with_data(sine.x, 1000 * sine.y)
    finally:
        last.set_weights(kept)
    scaled = method(scaled_model, seed=0).predict(sine.x_new)
    tolerance = 1e-3 if method is tb.fit_laplace else 0.25
    assert scaled.epistemic_variance().mean() == pytest.approx(1e6 * doubt, rel=tolerance)
    np.testing.assert_allclose(
        scaled.aleatoric_variance(), 1e6 * prediction.aleatoric_variance(), 0.1
    )


@pytest.fixture(scope="module")
def untrained(sine):
    keras.utils.set_random_seed(0)
    network = keras.Sequential([keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
    return tb.neural_network(network, sine.x[:, 0], 5000 + 1000 * sine.y)


@pytest.mark.parametrize("method", [tb.fit_vi, tb.sample])
@pytest.mark.slow
def test_an_unbuilt_network_learns_y_in_large_units(method, untrained, sine):
    prediction = method(untrained, seed=0).predict(sine.x_new)
    assert np.std(prediction.mean() - 5000 - 1000 * sine.y_new) < 130


def test_laplace_fails_its_verdict_on_an_untrained_network(untrained):
    with pytest.warns(tb.InferenceWarning, match="Train it first"):
        assert not tb.fit_laplace(untrained).diagnostics.ok


@pytest.mark.slow
def test_short_chains_fail_their_verdict(untrained, monkeypatch):
    # With whole trajectories, even so few draws can be right.
    monkeypatch.setattr("tfbayes.inference.mcmc.gradient_chains.MAX_STEPS", 1)
    with pytest.warns(tb.InferenceWarning, match="median prediction has R-hat"):
        tb.sample(untrained, num_warmup=0, num_draws=50, seed=0)
    with pytest.warns(tb.InferenceWarning, match="too few to judge"):
        tb.sample(untrained, num_warmup=3, num_draws=10, seed=0)


def test_a_short_variational_fit_fails_its_verdict(untrained):
    with pytest.warns(tb.InferenceWarning, match="has not converged"):
        tb.fit_vi(untrained, num_steps=100, seed=0)


def test_vi_says_when_it_has_learned_nothing(untrained, sine):
    noise = untrained.with_data(sine.x[:, 0], np.random.default_rng(0).normal(size=300))
    with pytest.warns(tb.InferenceWarning, match="collapsed towards its prior"):
        tb.fit_vi(noise, seed=0)

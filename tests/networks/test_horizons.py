"""Outputs whose noise is correlated, and validation rows that calibrate each of them."""

import pickle

import keras
import numpy as np
import pytest
import scipy.stats

import tfbayes as tb
from benchmarks.networks.horizon import six_steps_ahead

RNG = np.random.default_rng(0)
SDS, CORRELATION = np.array([0.5, 1, 2]), np.array([[1, 0.8, -0.3], [0.8, 1, 0], [-0.3, 0, 1]])
COVARIANCE = CORRELATION * np.outer(SDS, SDS)
X = RNG.normal(size=(4000, 1))
Y = X * [1, -1, 2] + RNG.multivariate_normal(np.zeros(3), COVARIANCE, len(X))
ROWS, JOINT = 500, "multivariate_gaussian"


def lines(*last):
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(3, name="line"), *last])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fit_laplace", "fit_vi", "sample"])
def test_correlated_noise_has_the_posterior_of_multivariate_least_squares(method, tmp_path):
    x, y = X[:ROWS], Y[:ROWS, :, None]
    network = lines(keras.layers.Reshape((3, 1)))
    model = tb.neural_network(network, x, y, likelihood=JOINT, prior_scale=10)
    result = getattr(tb, method)(
        model, seed=0, **{"target_ess": 1500} if method == "sample" else {}
    )
    design = np.c_[x, np.ones(ROWS)]
    errors = y[..., 0] - design @ np.linalg.lstsq(design, y[..., 0])[0]
    covariance, correlation = np.cov(errors.T), np.corrcoef(errors.T)
    assert result.diagnostics.ok
    np.testing.assert_allclose(result.mean()["noise_correlation"], correlation, atol=0.02)
    sds = np.sqrt(result.variance()["noise_correlation"])
    np.testing.assert_allclose(sds, (1 - correlation**2) / ROWS**0.5, 0.2, 1e-3)
    slopes = np.sqrt(np.diag(covariance) / np.square(x - x.mean()).sum())
    np.testing.assert_allclose(np.sqrt(result.variance()["line.kernel"][0]), slopes, 0.15)

    result.save(tmp_path / "result")
    prediction = pickle.loads(pickle.dumps(tb.load(tmp_path / "result", model))).predict(x[:50])
    noise = (prediction.sample(400, seed=0) - prediction.mean()).reshape(-1, 3)
    np.testing.assert_allclose(np.corrcoef(noise.T), correlation, atol=0.04)
    exact = scipy.stats.multivariate_normal.logpdf(errors, cov=covariance)
    np.testing.assert_allclose(prediction.log_prob(y[:50]), exact[:50], 0.03, 0.05)
    if method == "fit_laplace":
        assert result.loo().elpd == pytest.approx(exact.sum() - 9, abs=5)
        assert result.to_arviz()["posterior_predictive"]["y"].shape[2:] == y.shape
    result.to_keras(interval=0.9).save(tmp_path / "served.keras")
    served = keras.models.load_model(tmp_path / "served.keras")(x[:50])
    wanted = prediction.mean(), prediction.variance(), *prediction.interval(0.9)
    np.testing.assert_allclose(served, wanted, 0.05, 0.05)


@pytest.mark.slow
def test_a_weight_of_three_is_three_rows_of_correlated_noise():
    weights, places = np.resize([3, 1, 0], 60), np.arange(60)
    models = [
        tb.neural_network(lines(), X[rows], Y[rows], likelihood=JOINT, prior_scale=10, **given)
        for rows, given in [(places, {"row_weights": weights}), (places.repeat(weights), {})]
    ]
    first, second = (tb.fit_laplace(each, jit_compile=False).summary() for each in models)
    np.testing.assert_allclose(first, second, 0.01, 0.01)


def test_an_ensembles_correlation_is_that_of_its_errors():
    members = [lines(), lines()]
    for shift, each in enumerate(members):
        each.set_weights([np.array([[1, -1, 2 + shift / 1000]]), np.zeros(3)])
    found = tb.ensemble(members, X, Y, likelihood=JOINT).mean()
    np.testing.assert_allclose(found["noise_correlation"], CORRELATION, atol=0.04)


def test_correlated_noise_needs_a_network_of_several_outputs():
    single = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    with pytest.raises(tb.ModelError, match="correlates 2 to"):
        tb.neural_network(single, X, Y[:, 0], likelihood=JOINT)
    with pytest.raises(tb.ModelError, match="family"):
        tb.regression("y ~ x", {"x": X[:, 0], "y": Y[:, 0]}, family=JOINT)


def test_validation_rows_calibrate_each_output(tmp_path):
    """The training rows understate the noise, and by more at each step."""
    calm, rows = X * [1, -1, 2] + (Y - X * [1, -1, 2]) / [1, 2, 4], slice(ROWS, 2000)
    model = tb.neural_network(lines(), X[:ROWS], calm[:ROWS], validation=(X[rows], Y[rows]))
    tb.fit_laplace(model, jit_compile=False).save(tmp_path / "fit")
    fit = tb.load(tmp_path / "fit", model)
    low, high = fit.predict(X[2000:]).interval(0.9)
    np.testing.assert_allclose(np.mean((low < Y[2000:]) & (Y[2000:] < high), 0), 0.9, atol=0.03)
    np.testing.assert_allclose(fit.info["noise_scale"], SDS, 0.07)
    np.testing.assert_allclose(fit.to_keras(interval=0.9)(X[2000:])[2:], (low, high), 1e-3, 1e-3)


@pytest.mark.slow
def test_six_steps_ahead_are_covered_each_and_in_total():
    steps, total, verdict = six_steps_ahead()
    assert verdict.ok and np.abs(np.r_[steps, total] - 0.9).max() < 0.05
    assert six_steps_ahead("gaussian")[1] < 0.75

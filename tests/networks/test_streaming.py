"""Every method on a stream, against the closed form or the same rows in memory."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tfbayes.models.target import as_problem
from tfbayes.runtime.progress import Progress

tfd = tfp.distributions
pytestmark = pytest.mark.usefixtures("small_memory")


@pytest.fixture(scope="module")
def line():
    rng = np.random.default_rng(1)
    x = rng.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 3000).astype("f")
    y = (x @ [1.0, -2.0] + 0.5 * rng.normal(size=3000)).astype("f")
    covariance = np.linalg.inv(x.T @ x / 0.25 + np.eye(2) / 25)
    rows = tf.data.Dataset.from_tensor_slices((x, y)).batch(100)
    return SimpleNamespace(
        x=x, y=y, rows=rows, mean=covariance @ x.T @ y / 0.25, covariance=covariance
    )


def as_network(rows, **options):
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name="line")
    network = keras.Sequential([keras.Input((2,)), layer])
    return tb.neural_network(network, rows, prior_scale=5, noise_scale=0.5, **options)


def as_model(rows, **options):
    def likelihood(params, x):
        return tfd.Normal(tf.linalg.matvec(x, params["slopes"]), 0.5)

    return tb.Model({"slopes": tfd.Normal([0.0, 0.0], 5.0)}, likelihood, rows, **options)


def matches(result, line, inflation=1.0):
    x = np.array([[1.0, 0], [0, 1], [1, 1], [1, -1]])
    sd = np.sqrt(inflation * np.einsum("ni,ij,nj->n", x, line.covariance, x))
    prediction = result.predict(x)
    is_centred = np.all(np.abs(prediction.mean() - x @ line.mean) < 0.15 * sd)
    return is_centred and np.allclose(np.sqrt(prediction.epistemic_variance()), sd, rtol=0.07)


@pytest.mark.parametrize(
    ("build", "method", "options"),
    [
        (as_network, tb.fit_laplace, {}),
        (as_network, tb.fit_vi, {}),
        (as_network, tb.sample, {}),
        (as_model, tb.fit_vi, {}),
        (as_model, tb.sample, {"method": "chees"}),  # It gathers the rows.
    ],
)
@pytest.mark.slow
def test_a_streamed_line_matches_the_closed_form(build, method, options, line, tmp_path):
    model = build(line.rows.repeat(), num_rows=3000)
    assert as_problem(model).data["y"].shape == (512,)
    result = method(model, seed=0, **options)
    assert matches(result, line)
    assert not matches(result, line, 3000 / 512)
    result.save(tmp_path / "fit")
    assert matches(tb.load(tmp_path / "fit", model=build(line.rows.unbatch().shuffle(3000))), line)


@pytest.mark.slow
def test_predictions_on_a_stream_are_those_on_its_rows(line):
    fit = tb.fit_laplace(as_network(line.rows))
    for result in (fit, fit.sample(200, seed=0)):
        streamed, held = result.predict(line.rows), result.predict(line.x)
        np.testing.assert_allclose(streamed.to_dataframe(), held.to_dataframe(), 1e-4, 1e-6)
        np.testing.assert_allclose(streamed.interval(), held.interval(), atol=1e-3)
        np.testing.assert_allclose(streamed.score(line.y), held.score(line.y), rtol=0.01)
    noise = streamed.sample(1, seed=0)[0] - held.mean()
    lags = [np.corrcoef(noise[:-lag], noise[lag:])[0, 1] for lag in range(100, 1100, 100)]
    assert np.abs(lags).max() < 0.1  # No two chunks share their noise.


def test_answers_on_a_shuffled_stream_are_not_mixed_up(line):
    with pytest.raises(tb.ModelError, match="would not line up"):
        tb.fit_laplace(as_network(line.rows)).predict(line.rows.shuffle(30))


def test_a_bad_class_outside_the_sample_is_refused(line):
    network = keras.Sequential([keras.layers.Dense(3, "tanh"), keras.layers.Dense(2)])
    rows = tf.data.Dataset.from_tensor_slices((line.x, np.append(line.y[1:] > 0, 7)))
    with pytest.raises(tb.ModelError, match="a class from 0 to 1"):
        tb.fit_laplace(tb.neural_network(network, rows, likelihood="categorical"))


@pytest.mark.filterwarnings("ignore::tfbayes.InferenceWarning")
@pytest.mark.parametrize("method", [tb.sample, tb.fit_vi])
@pytest.mark.slow
def test_a_run_on_a_stream_is_resumed_exactly(method, line, train, tmp_path, monkeypatch):
    network = keras.Sequential([keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])
    model = tb.neural_network(train(network, line.x, line.y, steps=300), line.rows)
    unbroken = method(model, num_epochs=20, seed=0)
    advance, steps = Progress.advance, []

    def interrupt(self, count):
        steps.append(count)
        if sum(steps) > 250:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "advance", interrupt)
    with pytest.raises(KeyboardInterrupt):
        method(model, num_epochs=20, seed=0, checkpoint=tmp_path)
    monkeypatch.setattr(Progress, "advance", advance)
    resumed = method(model, num_epochs=20, seed=0, checkpoint=tmp_path)
    np.testing.assert_equal(resumed.mean(), unbroken.mean())
    with pytest.raises(tb.ModelError, match="different.* data"):
        method(model.with_data(line.rows.take(29)), num_epochs=20, seed=0, checkpoint=tmp_path)

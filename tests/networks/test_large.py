"""What is done for a network whose passes are expensive, on a small one that is taken for such."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.datasets import load_digits

import tfbayes as tb
from tfbayes.models.target import as_problem
from tfbayes.networks import weights
from tfbayes.networks.fits import stochastic
from tfbayes.ops.networks.jacobians import jacobian

layers = keras.layers


@pytest.fixture(autouse=True)
def every_network_is_expensive(monkeypatch):
    monkeypatch.setattr(weights, "_EXPENSIVE_ROW", 0)
    monkeypatch.setattr("tfbayes.networks.network._NUMBERS_A_PREDICTION", 0)


@pytest.fixture(scope="module")
def digits(train):
    keras.utils.set_random_seed(0)
    data, order = load_digits(), np.random.default_rng(0).permutation(1797)
    x, y = data.images[order, ..., None].astype("f") / 16, data.target[order]
    body = [layers.Conv2D(4, 3, activation="relu"), layers.Flatten(), layers.Dense(200, "relu")]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    network = train(
        keras.Sequential([*body, layers.Dense(10)]), x[:1200], y[:1200], loss, 300, 0.005
    )
    return SimpleNamespace(network=network, train=(x[:1200], y[:1200]), x=x[1200:], y=y[1200:])


def model_of(digits):
    return tb.neural_network(digits.network, *digits.train, likelihood="categorical")


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        (
            (7, 7, 2),
            lambda: [
                layers.Conv2D(3, 3, 2, "same"),
                layers.BatchNormalization(),
                layers.Conv2D(2, 2, dilation_rate=2),
            ],
        ),
        (
            (6, 4),
            lambda: [
                layers.Conv1D(4, 2, activation="tanh"),
                layers.Conv1D(2, 2),
                layers.Dense(3),
            ],
        ),
    ],
)
def test_batched_jacobians_are_those_of_each_row(shape, body):
    network = keras.Sequential([keras.Input(shape), *body(), layers.Flatten(), layers.Dense(3)])
    x, own = (
        np.random.default_rng(0).normal(size=(5, *shape)).astype("f"),
        [*map(tf.constant, (v.numpy() for v in network.trainable_weights))],
    )

    def call(values, x):
        return network.stateless_call(values, network.non_trainable_variables, x)[0]

    found = tf.function(lambda own, x: jacobian(call, own, x, 3, joined=True, sequential=False))(
        own, x
    )
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(own)
        outputs = call(own, x)
    exact = [
        np.reshape(k, (5, 3, 1, -1))
        for k in tape.jacobian(outputs, own, experimental_use_pfor=False)
    ]
    np.testing.assert_allclose(found[1][0][0], np.concatenate(exact, -1), atol=1e-5)


def test_a_grouped_convolution_is_differentiated_row_by_row():
    network = keras.Sequential([keras.Input((1, 2)), layers.Conv1D(2, 1, groups=2, use_bias=False)])
    x = np.random.default_rng(0).normal(size=(30, 1, 2))
    fit = tb.fit_laplace(tb.neural_network(network, x, x, prior_scale=1, noise_scale=1))
    variance = fit.predict(np.ones((1, 1, 2))).epistemic_variance()
    np.testing.assert_allclose(variance[0], 1 / (1 + np.square(x).sum(0)), rtol=1e-3)


@pytest.mark.slow
def test_laplace_from_some_rows_and_the_dense_layers_is_near_the_whole(digits):
    model = model_of(digits)
    quick, whole = (
        tb.fit_laplace(model, curvature_rows=600),
        tb.fit_laplace(model, curvature="kronecker"),
    )
    assert "shortcut_error" in quick.info
    assert "shortcut_error" not in whole.info
    found, expected = (fit.predict(digits.x) for fit in (quick, whole))
    assert np.abs(found.probabilities() - expected.probabilities()).max(1).mean() < 0.01
    assert found.epistemic_entropy().mean() == pytest.approx(
        expected.epistemic_entropy().mean(), rel=0.25
    )
    served = quick.to_keras().predict(digits.x[:20], verbose=0)
    np.testing.assert_allclose(served, found.probabilities()[:20], atol=1e-4)


def test_curvature_from_some_rows_is_scaled_up_to_all():
    x = np.random.default_rng(0).normal(size=(20_000, 2))
    network = keras.Sequential([layers.Dense(1, use_bias=False)])
    model = tb.neural_network(network, x, x[:, 0], prior_scale=5, noise_scale=0.5)
    variance = tb.fit_laplace(model, curvature_rows=4000).predict(np.eye(2)).epistemic_variance()
    np.testing.assert_allclose(variance, 0.25 / 20_000, rtol=0.08)


@pytest.mark.slow
def test_vi_is_tempered_if_asked_and_exports_only_its_means_and_sds(digits, tmp_path):
    model = model_of(digits)
    fit = tb.fit_vi(model, temperature=0.1, seed=0)
    assert "each row counts for 10" in fit.diagnostics.unchecked[0]
    assert fit.predict(digits.x).score(digits.y)["accuracy"] > 0.96
    assert digits.network.optimizer.built
    served = fit.to_keras()
    served.save(tmp_path / "served.keras")
    assert (tmp_path / "served.keras").stat().st_size < 4 * 4 * digits.network.count_params()
    found = keras.saving.load_model(tmp_path / "served.keras").predict(digits.x, verbose=0)
    assert np.abs(found - fit.predict(digits.x, num_draws=200).probabilities()).max(1).mean() < 0.03
    programs = [
        key for key, each in as_problem(model).cache.entries.items() if hasattr(each, "traces")
    ]
    assert {jit_compile for _, jit_compile in programs} == {False}


@pytest.mark.slow
def test_sample_takes_mini_batches_and_keeps_few_networks(digits, monkeypatch):
    monkeypatch.setattr(stochastic, "_TOO_EXPENSIVE_FOR_ALL_ROWS", 0)
    result = tb.sample(model_of(digits), temperature=0.1, seed=0)
    assert result.info["method"] == "stochastic"
    assert next(iter(result.draws.values())).shape[:2] == (2, 10)
    plain = -digits.network.evaluate(digits.x, digits.y, verbose=0)
    assert result.predict(digits.x).score(digits.y)["log_prob"] > plain - 0.02
    with pytest.warns(tb.InferenceWarning, match="too few to judge"):
        result = tb.sample(model_of(digits), num_epochs=20, seed=0)
    assert result.info["likelihood_temperature"] == 1


@pytest.mark.slow
def test_a_large_classifier_is_not_tempered_unasked(digits):
    with pytest.warns(tb.InferenceWarning, match="not converged"):
        fit = tb.fit_vi(model_of(digits), num_steps=8, seed=0)
    assert fit.info["likelihood_temperature"] == 1
    assert not fit.diagnostics.unchecked

"""Saved results, Keras exports, and predictions of variational layers."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import scipy.stats

import tfbayes as tb

pytestmark = [
    pytest.mark.filterwarnings("ignore:The network fits its training rows no better"),
    pytest.mark.filterwarnings("ignore:VI has not converged"),
    pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`"),
]

X = np.cos(np.arange(60.0) ** 2).reshape(30, 2).astype("float32")
Y = np.sin(X[:, 0] + X[:, 1])

WITH_TFBAYES = """
import sys, keras, numpy as np, tfbayes
for name in sys.argv[1:]:
    np.save(name + "_keras", keras.saving.load_model(name + ".keras").predict(np.load("x.npy")))
"""
ONLY_TENSORFLOW = """
import sys
sys.modules["tfbayes"] = sys.modules["tensorflow_probability"] = None
import numpy as np, tensorflow as tf
for name in sys.argv[1:]:
    loaded = tf.saved_model.load(name)
    np.save(name + "_exported", loaded.serve(np.load("x.npy")))
"""


def fixed_network(outputs=1):
    hidden, last = keras.layers.Dense(3, "tanh", name="a"), keras.layers.Dense(outputs, name="b")
    network = keras.Sequential([keras.Input((2,)), hidden, last])
    shapes = [variable.shape for variable in network.weights]
    network.set_weights([np.cos(np.arange(np.prod(shape))).reshape(shape) for shape in shapes])
    return network


def moments(prediction):
    return [prediction.mean(), prediction.variance()]


@pytest.mark.slow
def test_served_models_give_the_same_numbers_in_new_processes(sine, tmp_path, monkeypatch):
    x, classes = np.linspace(-3, 3, 7, dtype="float32")[:, None], (sine.y > 0).astype(int)
    classifier = keras.Sequential(
        [
            keras.Input((1,)),
            keras.layers.Reshape((1, 1, 1)),
            keras.layers.Conv2D(3, 2, padding="same", activation="tanh"),
            keras.layers.Flatten(),
            keras.layers.Dense(2, "softmax"),
        ]
    )
    classifier.compile("adam", lambda y, p: p)  # A loss that no other process could load.
    by_class = tb.neural_network(
        classifier, sine.x, classes, likelihood="categorical", prior_scale=1
    )
    model = tb.neural_network(sine.network, sine.x, sine.y)
    results = {
        "laplace": tb.fit_laplace(model),
        "classes": tb.fit_laplace(by_class, curvature="kronecker"),
    }
    results["draws"] = results["laplace"].sample(50, seed=0)
    monkeypatch.setenv("PYTHONPATH", str(Path(tb.__file__).parents[1]))
    np.save(tmp_path / "x", x)
    for name, result in results.items():
        served = result.to_keras()
        served.save(tmp_path / f"{name}.keras")
        served.export(tmp_path / name, verbose=False)
    for script in (WITH_TFBAYES, ONLY_TENSORFLOW):
        command = [sys.executable, "-c", script, *results]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    for name, result in results.items():
        prediction = result.predict(x)
        expected = prediction.probabilities() if name == "classes" else moments(prediction)
        for form in ("keras", "exported"):
            np.testing.assert_allclose(np.load(tmp_path / f"{name}_{form}.npy"), expected, 1e-3)


@pytest.mark.parametrize(("likelihood", "width"), [("heteroscedastic", 2), ("bernoulli", 1)])
def test_other_likelihoods_are_served(likelihood, width):
    network = fixed_network(width)
    fit = tb.fit_laplace(tb.neural_network(network, X, Y > 0, likelihood=likelihood))
    for result in (fit, fit.sample(20, seed=0)):
        served, expected = result.to_keras(), moments(result.predict(X))
        network.set_weights([value + 1 for value in network.get_weights()])
        np.testing.assert_allclose(served(X), expected if width == 2 else expected[0], 1e-3, 1e-5)


@pytest.mark.slow
def test_a_variational_fit_is_served_by_draws():
    fit = tb.fit_vi(tb.neural_network(fixed_network(), X, Y), num_steps=300, seed=0)
    np.testing.assert_allclose(fit.to_keras(num_draws=4000)(X), moments(fit.predict(X)), 1e-3, 1e-5)


def test_what_cannot_be_served_is_refused():
    model = tb.neural_network(
        fixed_network(), X, Y, likelihood=tb.layers.GaussianNLL(1.0).distribution
    )
    with pytest.raises(tb.ModelError, match="given as a function"):
        tb.fit_laplace(model).to_keras()


def test_a_saved_fit_predicts_again(tmp_path):
    model = tb.neural_network(fixed_network(), X, Y)
    fit = tb.fit_laplace(model, curvature="kronecker")
    fit.save(tmp_path / "fit")
    np.testing.assert_array_equal(
        moments(tb.load(tmp_path / "fit", model=model).predict(X)), moments(fit.predict(X))
    )
    assert tb.load(tmp_path / "fit").summary().equals(fit.summary())
    with pytest.raises(tb.ModelError, match="does not match"):
        tb.load(tmp_path / "fit", model=model.with_data(X, -Y))


def test_files_of_the_first_release_still_open():
    folder = Path(__file__).parent
    model = tb.neural_network(fixed_network(), X, Y)
    expected = moments(tb.fit_laplace(model, curvature="kronecker").predict(X))
    fit = tb.load(folder / "laplace_by_0_1_0.tfbayes", model=model)
    served = keras.saving.load_model(folder / "served_by_0_1_0.keras")
    for found in (moments(fit.predict(X)), served(X)):
        np.testing.assert_allclose(found, expected, 1e-2, 1e-5)


def variational(outputs, loss):
    layer = tb.layers.Dense(outputs, num_rows=len(X))
    network = keras.Sequential([keras.Input((2,)), layer, keras.layers.Dropout(0.5)])
    network.compile("adam", loss)
    network.set_weights([np.cos(np.arange(v.size)).reshape(v.shape) for v in network.get_weights()])
    return network, layer.posterior()


@pytest.mark.slow
def test_keras_predictive_matches_a_linear_layer():
    network, posterior = variational(1, tb.layers.GaussianNLL(0.5))
    before = [variable.numpy().tobytes() for variable in network.variables]
    prediction = tb.keras_predictive(network, X, num_draws=4000, seed=0)
    kernel, bias = posterior["kernel"], posterior["bias"]
    mean = (X @ kernel.mean().numpy() + bias.mean().numpy())[:, 0]
    variance = (X**2 @ kernel.variance().numpy() + bias.variance().numpy())[:, 0]
    assert np.all(np.abs(prediction.mean() - mean) < 4 * np.sqrt(variance / 4000))
    np.testing.assert_allclose(
        prediction.epistemic_variance(), variance, rtol=4 * np.sqrt(2 / 4000)
    )
    np.testing.assert_allclose(prediction.aleatoric_variance(), 0.25, rtol=1e-4)  # A float32 sum.
    exact = scipy.stats.norm.logpdf(mean + 1, mean, np.sqrt(variance + 0.25))
    np.testing.assert_allclose(prediction.log_prob(mean + 1), exact, atol=0.1)
    assert [variable.numpy().tobytes() for variable in network.variables] == before
    again, other = (tb.keras_predictive(network, X, num_draws=4000, seed=s).mean() for s in (0, 1))
    assert np.array_equal(again, prediction.mean()) and not np.array_equal(other, again)


def test_keras_predictive_of_classes():
    network, _ = variational(3, tb.layers.CategoricalNLL())
    prediction, classes = tb.keras_predictive(network, X, seed=0), np.arange(30) % 3
    expected = np.log(prediction.probabilities()[np.arange(30), classes])
    np.testing.assert_allclose(prediction.log_prob(np.eye(3)[classes]), expected, rtol=1e-4)
    assert (prediction.epistemic_entropy() > 0).all()
    network.compile("adam", "mse")
    with pytest.raises(tb.ModelError, match="Compile the model with"):
        tb.keras_predictive(network, X)

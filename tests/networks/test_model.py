"""What `neural_network` takes, and what it refuses."""

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.stats
import tensorflow as tf
import tf_keras

import tfbayes as tb
from tfbayes.networks import prior as network_prior

pytestmark = pytest.mark.filterwarnings("ignore:The network fits its training rows no better")

X = np.random.default_rng(0).normal(size=(20, 2))
Y = X[:, 0] - X[:, 1]
PAIRS = tf.data.Dataset.from_tensor_slices((X, Y))


def mlp(outputs=1, activation=None, *extra):
    hidden = keras.layers.Dense(3, "tanh", name="hidden")
    last = keras.layers.Dense(outputs, activation, name="last")
    return keras.Sequential([keras.Input((2,)), hidden, last, *extra])


class Backwards(keras.Model):
    """Declares its last layer first."""

    def __init__(self):
        super().__init__()
        self.top = keras.layers.Dense(1, name="top")
        self.base = keras.layers.Dense(3, "tanh", name="base")

    def call(self, x):
        return self.top(self.base(x))


class AlwaysDropping(keras.layers.Dropout):
    def call(self, x, training=False):
        return super().call(x, training=True)


def two_inputs(pack):
    a, b = keras.Input((1,), name="a"), keras.Input((1,), name="b")
    return keras.Model(pack(a, b), mlp()(keras.layers.Concatenate()([a, b])))


@pytest.mark.slow
def test_every_form_of_data_gives_the_same_fit():
    def variance(build, x, y):
        keras.utils.set_random_seed(0)
        return tb.fit_laplace(tb.neural_network(build(), x, y)).predict(x).variance()

    def by_name():
        return two_inputs(lambda a, b: {"a": a, "b": b})

    expected, frame = variance(mlp, X, Y), pd.DataFrame(X, columns=["a", "b"])
    for case in [
        (mlp, frame, pd.Series(Y)),
        (mlp, PAIRS, None),
        (mlp, PAIRS.batch(5, drop_remainder=True), None),
        (by_name, frame[["b", "a"]], Y[:, None]),
        (by_name, {"a": X[:, 0], "b": X[:, 1:]}, Y),
        (lambda: two_inputs(lambda a, b: [a, b]), [X[:, :1], X[:, 1:]], Y),
    ]:
        np.testing.assert_allclose(variance(*case), expected, rtol=1e-4)


@pytest.mark.slow
def test_the_choice_of_weights():
    def layers(network, weights):
        fit = tb.fit_laplace(tb.neural_network(network, X, Y, weights=weights, noise_scale=1))
        return {name.split(".")[0] for name in fit.mean()}, fit.info["weights"]

    assert layers(Backwards(), "last_layer") == ({"top"}, "last_layer")
    network = mlp()
    assert layers(network, [network.layers[0]]) == ({"hidden"}, ["hidden"])
    network.layers[0].trainable = False
    assert layers(network, "auto") == ({"last"}, "all")


def test_later_training_does_not_reach_a_result():
    network = mlp()
    fit = tb.fit_laplace(tb.neural_network(network, X, Y, weights="last_layer"))
    expected = network(X).numpy()[:, 0]
    network.set_weights([value + 1 for value in network.get_weights()])
    np.testing.assert_allclose(fit.predict(X).mean(), expected, atol=1e-6)


@pytest.mark.slow
def test_classes_as_integers_labels_or_one_hot_rows():
    network, classes = mlp(3, None, keras.layers.Softmax()), np.arange(20) % 3

    def log_prob(y):
        model = tb.neural_network(network, X, y, likelihood="categorical", prior_scale=1e-3)
        return tb.fit_laplace(model).predict(X).log_prob(y)

    expected = np.log(network(X).numpy()[np.arange(20), classes])
    for y in (classes, np.eye(3)[classes], pd.Series(np.array(list("abc"))[classes])):
        np.testing.assert_allclose(log_prob(y), expected, atol=1e-4)


def test_the_learned_prior_is_a_normal_averaged_over_its_scale():
    weight, reference = np.array([0.3, -1.2, 2.0]), tf.constant(0.5, tf.float64)

    def joint(variance):
        given = scipy.stats.norm.pdf(weight, scale=np.sqrt(variance)).prod()
        return given * scipy.stats.invgamma.pdf(variance, 1, scale=0.25)

    found = network_prior.log_prob(tf.constant(weight), reference, learned=True)
    assert float(found) == pytest.approx(
        np.log(scipy.integrate.quad(joint, 0, np.inf)[0]), abs=1e-5
    )
    draws = network_prior.sample((20_000, 1), reference, True, tf.constant([0, 1])).numpy()[:, 0]
    assert scipy.stats.kstest(draws, scipy.stats.t(2, scale=0.5).cdf).pvalue > 1e-3
    assert scipy.stats.kstest(draws, scipy.stats.norm(scale=0.5).cdf).pvalue < 1e-6


def test_the_prior_predictive_of_a_line():
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model = tb.neural_network(network, X, Y, prior_scale=2, noise_scale=1)
    variance = model.prior_predictive(X, seed=0).variance()
    np.testing.assert_allclose(variance, 4 * (np.square(X).sum(1) + 1) + 1, rtol=0.1)


def diverged():
    network = mlp()
    network.set_weights([np.nan * value for value in network.get_weights()])
    return network


@pytest.mark.parametrize(
    ("build", "changes", "message"),
    [
        (lambda: tf_keras.Sequential([tf_keras.layers.Dense(1)]), {}, "tf_keras"),
        (lambda: np.sin, {}, "must be a Keras 3 model"),
        (diverged, {}, "training has diverged"),
        (lambda: mlp(1, None, AlwaysDropping(0.5)), {}, "draws random numbers"),
        (mlp, {"x": X[:, :1]}, "failed on rows of x"),
        (mlp, {"y": None}, "y is missing"),
        (mlp, {"y": Y[:5]}, "20 rows and y has 5"),
        (mlp, {"x": PAIRS.repeat(), "y": None}, "repeats for ever"),
        (mlp, {"x": PAIRS.take(0), "y": None}, "empty"),
        (mlp, {"x": PAIRS}, "must then be left out"),
        (mlp, {"weights": ["absent"]}, "not a layer of this network"),
        (mlp, {"weights": "first"}, "weights must be one of"),
        (mlp, {"prior_scale": 0}, "must be positive"),
        (mlp, {"noise_scale": [1, 2]}, "2 values for 1 outputs"),
        (mlp, {"likelihood": "bernoulli"}, "must be 0 or 1"),
        (mlp, {"likelihood": "bernoulli", "noise_scale": 1}, "Leave it out"),
        (mlp, {"likelihood": "categorical"}, "one output for each class"),
        (mlp, {"likelihood": "heteroscedastic"}, "two units a target"),
        (mlp, {"likelihood": lambda outputs: outputs}, "must return the TFP distribution"),
        (lambda: mlp(3), {}, "gives 3 outputs a row"),
        (lambda: mlp(3), {"likelihood": "categorical", "y": np.arange(20)}, "from 0 to 2"),
        (lambda: mlp(3, "sigmoid"), {"likelihood": "categorical"}, "ends in a sigmoid"),
        (lambda: mlp(1, "sigmoid"), {"y": np.arange(20) % 2}, 'pass likelihood="bernoulli"'),
        (lambda: mlp(2, "softmax"), {"y": np.eye(2).repeat(10, 0)}, 'likelihood="categorical"'),
    ],
)
def test_bad_input_is_refused_by_name(build, changes, message):
    with pytest.raises(tb.ModelError, match=message):
        tb.neural_network(build(), **{"x": X, "y": Y, **changes})


def test_a_sigmoid_may_be_the_mean_of_proportions():
    assert "'gaussian'" in repr(tb.neural_network(mlp(1, "sigmoid"), X, np.linspace(0, 1, 20)))

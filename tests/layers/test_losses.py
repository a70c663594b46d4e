"""The likelihood losses against SciPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

from tfbayes import layers
from tfbayes.errors import ModelError

RNG = np.random.default_rng(0)
OUTPUTS = RNG.normal(size=(5, 4))
REAL = RNG.normal(size=(5, 4))
BINARY = RNG.integers(2, size=(5, 4))
LABELS = RNG.integers(4, size=5)
SCALES = [0.1, 0.2, 0.3, 0.4]
RAW_SD = np.logaddexp(0, OUTPUTS[:, 2:]) + 1e-6
CATEGORICAL = special.log_softmax(OUTPUTS, axis=1)[np.arange(5), LABELS]
F64 = {"dtype": "float64"}


@pytest.mark.parametrize(
    "loss, y, log_prob",
    [
        (layers.GaussianNLL(0.1, **F64), REAL, stats.norm(OUTPUTS, 0.1).logpdf(REAL).sum(1)),
        (layers.GaussianNLL(SCALES, **F64), REAL, stats.norm(OUTPUTS, SCALES).logpdf(REAL).sum(1)),
        (
            layers.HeteroscedasticNLL(**F64),
            REAL[:, :2],
            stats.norm(OUTPUTS[:, :2], RAW_SD).logpdf(REAL[:, :2]).sum(1),
        ),
        (
            layers.BernoulliNLL(**F64),
            BINARY,
            stats.bernoulli(special.expit(OUTPUTS)).logpmf(BINARY).sum(1),
        ),
        (layers.CategoricalNLL(**F64), LABELS, CATEGORICAL),
    ],
)
def test_losses_sum_within_rows_and_average_over_them(loss, y, log_prob):
    loss = keras.losses.deserialize(keras.losses.serialize(loss))
    expected = pytest.approx(-log_prob.mean(), rel=1e-12)
    assert float(loss(y, OUTPUTS)) == expected
    assert float(tf.function(loss, jit_compile=True)(y, OUTPUTS)) == expected
    assert float(loss(y[::-1], OUTPUTS)) != expected
    assert float(loss(y[None], OUTPUTS[None])) / 5 == expected

    distribution = loss.distribution(np.stack([OUTPUTS] * 3))
    assert distribution.batch_shape == (3, 5)
    np.testing.assert_allclose(distribution.log_prob(y), [log_prob] * 3, rtol=1e-12)


@pytest.mark.parametrize(
    "loss, size",
    [(layers.GaussianNLL(1.0), 1), (layers.HeteroscedasticNLL(), 2), (layers.BernoulliNLL(), 1)],
)
def test_a_flat_y_does_not_broadcast(loss, size):
    y, outputs = BINARY[:, 0], OUTPUTS[:, :size]
    expected = -np.mean(loss.distribution(outputs).log_prob(y[:, None]))
    assert float(loss(y, outputs)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("y", [LABELS[:, None], np.eye(4)[LABELS]])
def test_categorical_takes_columns_and_one_hot_labels(y):
    assert float(layers.CategoricalNLL()(y, OUTPUTS)) == pytest.approx(-CATEGORICAL.mean())


@pytest.mark.parametrize(
    "loss, y",
    [
        (layers.BernoulliNLL(), 2 * BINARY - 1),
        (layers.CategoricalNLL(), np.full(5, 4)),
        (layers.CategoricalNLL(), LABELS + 0.5),
        (layers.CategoricalNLL(), np.ones((5, 4))),
    ],
)
def test_bad_labels_raise_or_give_nan(loss, y):
    with pytest.raises(ModelError, match="Recode"):
        loss(y, OUTPUTS)
    assert np.isnan(tf.function(loss, jit_compile=True)(y, OUTPUTS))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: layers.GaussianNLL(-1.0), "noise_scale"),
        (lambda: layers.GaussianNLL(SCALES)(REAL[:, :1], OUTPUTS[:, :1]), "4 values"),
        (lambda: layers.GaussianNLL(1.0)(REAL[:, :1], OUTPUTS), "expects `y`"),
        (lambda: layers.GaussianNLL(1.0)(REAL[:4, 0], OUTPUTS[:4]), "expects `y`"),
        (lambda: layers.GaussianNLL(1.0)(REAL[:, 0], OUTPUTS[:, 0]), "last axis"),
        (lambda: layers.GaussianNLL(1.0)(REAL, OUTPUTS, np.ones((5, 4))), "one weight a row"),
        (lambda: layers.HeteroscedasticNLL()(REAL[:, 0], OUTPUTS[:, :1]), "LearnedNoise"),
        (lambda: layers.CategoricalNLL()(LABELS, OUTPUTS[:, :1]), "BernoulliNLL"),
        (lambda: layers.LearnedNoise(0), "initial_scale"),
    ],
)
def test_bad_setups_are_named(call, message):
    with pytest.raises(ModelError, match=message):
        call()


@pytest.mark.parametrize(
    "last, loss, y, message",
    [
        (layers.Dense(4, "softmax", num_rows=5), layers.CategoricalNLL(), LABELS[:, None], "twice"),
        (layers.Dense(4, "sigmoid", num_rows=5), layers.BernoulliNLL(), BINARY[:, None], "twice"),
        (keras.layers.Masking(), layers.GaussianNLL(1.0), REAL[:, None], "mask"),
    ],
)
def test_fit_names_outputs_that_do_not_suit_the_loss(last, loss, y, message):
    model = keras.Sequential([keras.Input((2, 4)), last])
    model.compile("sgd", loss)
    # Keras raises a loss's error again as a plain ValueError.
    with pytest.raises(ValueError, match=message):
        model.fit(np.ones((5, 2, 4)), np.repeat(y, 2, axis=1), verbose=0)


def test_learned_noise_reaches_the_maximum_likelihood_scale():
    y = np.random.default_rng(0).normal(size=(50, 2)) * [0.05, 30.0]
    x = np.zeros_like(y)
    noise = layers.LearnedNoise()
    model = keras.Sequential([keras.Input((2,)), noise])
    optimizer = keras.optimizers.Adam(0.01, beta_2=0.9)
    model.compile(optimizer, layers.HeteroscedasticNLL(), jit_compile=True, steps_per_execution=100)
    batches = tf.data.Dataset.from_tensors((x, y)).repeat()
    model.fit(batches, steps_per_epoch=1000, shuffle=False, verbose=0)
    exact = np.sqrt(np.mean(y**2, axis=0))
    np.testing.assert_allclose(noise.noise_scale, exact, rtol=0.02)
    np.testing.assert_allclose(model.loss.distribution(model(x)).stddev()[0], exact, rtol=0.02)

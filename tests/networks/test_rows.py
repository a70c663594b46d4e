"""What `model.fit` takes beside `x` and `y`: sample weights and soft labels."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfbayes as tb
from tfbayes.models.probe import log_prob_at
from tfbayes.models.target import as_problem


@pytest.mark.slow
def test_a_weight_of_three_is_the_row_three_times(sine):
    counts = np.arange(len(sine.y)) % 4
    y = np.where(counts == 0, 50.0, sine.y)
    copies = tb.neural_network(sine.network, sine.x.repeat(counts, 0), y.repeat(counts))
    expected = tb.fit_laplace(copies)
    dataset = tf.data.Dataset.from_tensor_slices((sine.x, y, counts)).batch(32)
    for model in (copies.with_data(sine.x, y, row_weights=counts), copies.with_data(dataset)):
        fit = tb.fit_laplace(model)
        assert fit.log_evidence.value == pytest.approx(expected.log_evidence.value, rel=1e-3)
        found, wanted = (each.predict(sine.x_new).to_dataframe() for each in (fit, expected))
        np.testing.assert_allclose(found, wanted, rtol=1e-3)
    unweighted = tb.fit_laplace(copies.with_data(sine.x, sine.y)).predict(sine.x_new)
    assert unweighted.epistemic_variance().mean() > 1.2 * wanted["epistemic_variance"].mean()


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_a_soft_label_is_a_row_for_each_class_weighted_by_its_share(likelihood):
    rng, width = np.random.default_rng(0), 3 if likelihood == "categorical" else 1
    x, shares = rng.normal(size=(20, 2)), rng.dirichlet(np.ones(max(width, 2)), 20)
    network = keras.Sequential([keras.layers.Dense(3, "tanh"), keras.layers.Dense(width)])
    soft = tb.neural_network(
        network, x, shares if width > 1 else shares[:, 1], likelihood=likelihood, prior_scale=1
    )
    classes = np.tile(np.arange(shares.shape[1]), 20)
    weighted = soft.with_data(x.repeat(shares.shape[1], 0), classes, row_weights=shares.ravel())
    hard = soft.with_data(x, shares.argmax(1))
    points = rng.normal(size=(3, as_problem(soft).layout.size))
    found, expected, other = (log_prob_at(as_problem(k), points) for k in (soft, weighted, hard))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert not np.allclose(found, other, rtol=1e-3)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.ones(5), "each of the 300 rows"),
        (-np.ones(300), "0 or more"),
        (np.zeros(300), "Every row"),
    ],
)
def test_bad_weights_are_refused(weights, message, sine):
    with pytest.raises(tb.ModelError, match=message):
        tb.neural_network(sine.network, sine.x, sine.y, row_weights=weights)

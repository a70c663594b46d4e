"""Later rows that differ from the first in their form, or in what the network can follow."""

import keras
import numpy as np
import pandas as pd
import pytest

import tfbayes as tb
from tests.networks.dense import update
from tfbayes.methods.updates.rows import with_rows
from tfbayes.models.target import as_problem
from tfbayes.results.updates import NewRows

layers = keras.layers

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(120, 2)), columns=["a", "b"])
LABELS = pd.Series(np.array(["p", "q", "r"])[np.digitize(X["a"] + RNG.normal(size=120), [-1, 1])])


def line(units):
    return keras.Sequential([keras.Input((2,)), layers.Dense(units, name="line")])


def rows_of(model):
    return as_problem(model).observed.rows.sample


def test_a_prior_keeps_its_columns_and_classes():
    network, given = line(3), {"likelihood": "categorical"}
    first = tb.fit_laplace(tb.neural_network(network, X, LABELS, **given), jit_compile=False)
    kept = LABELS != "p"
    x, y = X.loc[kept, ["b", "a"]], LABELS[kept]
    for prior in (first, first.distribution):
        rows = rows_of(tb.neural_network(network, x, y, prior=prior, **given))
        np.testing.assert_allclose(rows["x"], X[kept], 1e-6)
        np.testing.assert_array_equal(rows["y"], y.map({"q": 1, "r": 2}))
    with pytest.raises(tb.ModelError, match="Use its labels"):
        tb.neural_network(network, X, LABELS.replace("p", "z"), prior=first, **given)


@pytest.mark.parametrize("is_split", [False, True])
def test_a_prior_keeps_the_order_of_its_outputs(is_split):
    start = keras.Input((2,))
    heads = {name: layers.Dense(1, name=name)(start) for name in "uv"}
    network = keras.Model(start, heads) if is_split else line(2)
    y = pd.DataFrame(network(X.to_numpy())["u"] if is_split else X["a"].to_numpy(), columns=["u"])
    y = y.assign(v=0.0) + 0.1 * np.random.default_rng(1).normal(size=(120, 2))
    if is_split:
        y["v"] += network(X.to_numpy())["v"].numpy()[:, 0]
    first = tb.fit_laplace(tb.neural_network(network, X, y), jit_compile=False)
    rows = rows_of(tb.neural_network(network, X, y[["v", "u"]], prior=first))
    np.testing.assert_allclose(rows["y"], y, 1e-6)


def test_a_distribution_needs_its_own_backbone():
    network = keras.Sequential([keras.Input((2,)), layers.Dense(2, "tanh"), layers.Dense(1)])
    y = network(X.to_numpy()).numpy()[:, 0] + 0.01 * np.random.default_rng(1).normal(size=120)
    first = tb.fit_laplace(tb.neural_network(network, X, y, weights="last_layer"))
    network.set_weights([1 + each for each in network.get_weights()])
    with pytest.raises(tb.ModelError, match="fixed weights have changed"):
        tb.neural_network(network, X, y, weights="last_layer", prior=first.distribution)


def test_counts_that_the_network_cannot_follow_fail_the_verdict():
    network = keras.Sequential([keras.Input((1,)), layers.Dense(1, "tanh"), layers.Dense(1)])
    network.set_weights([np.ones((1, 1)), np.zeros(1), np.ones((1, 1)), np.full(1, 2.0)])
    rng = np.random.default_rng(1)
    x = rng.uniform(-2, 2, (600, 1))
    rate = np.exp(2 + np.tanh(x[:, 0]))
    y = rng.poisson(rate * rng.gamma(4, 1 / 4, 600))  # Overdispersion that was always there passes.
    model = tb.neural_network(network, x[:300], y[:300], likelihood="poisson", weights="last_layer")
    first = tb.fit_laplace(model)
    assert update(first, x[300:], y[300:]).diagnostics.ok
    wavy = rng.poisson(rate * np.exp(2 * np.sin(9 * x[:, 0])))
    found = update(first, x[300:], wavy[300:])
    assert "cannot follow" in " ".join(found.diagnostics.problems)
    assert "cannot follow" in " ".join(update(found, x[:1], y[:1]).diagnostics.problems)
    options = {"likelihood": "poisson", "weights": "last_layer", "prior": first}
    later = tb.neural_network(network, x[300:], rng.poisson(rate)[300:], **options)
    assert tb.fit_laplace(later).diagnostics.ok
    with pytest.warns(tb.InferenceWarning, match="cannot follow"):
        found = tb.fit_laplace(later.with_data(x[300:], wavy[300:]))
    assert "cannot follow" in " ".join(update(found, x[:1], y[:1]).diagnostics.problems)


def test_rows_of_text_are_added():
    words = layers.TextVectorization(output_sequence_length=1, vocabulary=["up", "down"])
    parts = words, layers.Embedding(4, 1), layers.Flatten()
    network = keras.Sequential([keras.Input((), dtype="string"), *parts])
    x, y = np.array(["up", "down"] * 4, object), np.array([1.0, -1.0] * 4)
    model = tb.neural_network(network, x[:2], y[:2], prior_scale=1, noise_scale=1)
    found = update(tb.fit_laplace(model), x[2:], y[2:]).predict(x[:2])
    np.testing.assert_allclose(found.mean(), [0.8, -0.8], atol=0.01)
    np.testing.assert_allclose(found.epistemic_variance(), 0.2, 0.01)


def test_the_rounding_of_a_log_is_no_change_in_the_rows():
    y = np.random.default_rng(1).uniform(0.1, 9, 120)
    for count in range(7, 64, 8):
        model = tb.neural_network(line(1), X[:count], y[:count], likelihood="lognormal")
        assert with_rows(as_problem(model), NewRows(X[count:], y[count:])).num_rows == 120

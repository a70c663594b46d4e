"""What a process that runs all day does with models: pickle them, share them, and log."""

import logging
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests import shards
from tests.results import stored_regressions as stored

tfd = tfp.distributions
TABLE = stored.table()
X = TABLE[["x", "t", "kind", "g"]]
pytestmark = pytest.mark.filterwarnings("ignore::tfbayes.InferenceWarning")


def written(x=X[["x"]], y=TABLE["real"]):
    prior = {"slope": tfd.Normal(0.0, 9.0), "noise": tfd.HalfNormal(3.0)}
    return tb.Model(prior, lambda p, x: tfd.Normal(p["slope"] * x["x"], p["noise"]), x, y)


def network():
    keras.utils.set_random_seed(0)
    layers = [keras.Input((1,)), keras.layers.Dense(3, "tanh"), keras.layers.Dense(1)]
    return tb.neural_network(keras.Sequential(layers), X[["x"]], TABLE["t"])


def formula():
    def twice(x):
        return 2 * x

    return tb.regression("real ~ scale(twice(x)) + kind + s(t, k=5) + (1 | g)", TABLE)


@pytest.mark.parametrize("build", [formula, stored.linear, written, network])
@pytest.mark.slow
def test_a_pickled_model_result_or_prediction_gives_what_it_gave(build):
    model = build()
    fit, x = tb.fit_laplace(model, seed=0, jit_compile=False), X[:5]
    draws = fit.sample(50, seed=0)
    expected = [each.predict(x) for each in (fit, draws)]
    copies = pickle.loads(pickle.dumps([model, fit, draws, expected[0]]))
    found = [copies[1].predict(x), copies[2].predict(x), copies[3]]
    for own, wanted in zip(found, [*expected, expected[0]], strict=True):
        np.testing.assert_allclose(own.variance(), wanted.variance(), rtol=1e-6)
    again = tb.fit_laplace(copies[0], seed=0, jit_compile=False)
    np.testing.assert_allclose(again.summary()["mean"], fit.summary()["mean"], rtol=1e-6)


def test_a_pickle_holds_no_column_that_the_formula_does_not_use():
    model = tb.regression("real ~ x", TABLE.assign(notes="confidential"))
    assert b"confidential" not in pickle.dumps(model)
    assert TABLE["real"].to_numpy().tobytes() in pickle.dumps(model)


@pytest.mark.slow
def test_the_fit_of_a_stream_is_pickled_without_its_dataset(small_memory):
    rows = tf.data.Dataset.from_tensor_slices(({"x": shards.X}, shards.LEVEL)).batch(500)
    fit = tb.fit_laplace(written(rows, None), seed=0, jit_compile=False)
    copy, x = pickle.loads(pickle.dumps(fit)), {"x": shards.X[:3]}
    np.testing.assert_allclose(copy.predict(x).mean(), fit.predict(x).mean())
    with pytest.raises(tb.ModelError, match="cannot be pickled"):
        copy.loo()


def test_threads_predict_alike_and_leave_the_warning_filters_alone():
    fit, before = tb.fit_laplace(formula(), seed=0), list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        means = list(pool.map(lambda k: fit.predict(X[k : k + 8]).mean(), range(16)))
    assert warnings.filters == before
    np.testing.assert_allclose([each[0] for each in means], fit.predict(X[:16]).mean())


@pytest.mark.parametrize(
    "call",
    [
        lambda: tb.sample(tfd.Normal(0.0, 1.0)),
        lambda: tb.Target(lambda x: -(x**2), tf.constant(0.0)),
        lambda: tb.integrate(tf.sin, bounds=(0, 1)),
        lambda: tb.expectation(tf.sin, tfd.Normal(0.0, 1.0)),
        written,
    ],
)
def test_a_call_inside_a_graph_is_refused(call):
    with pytest.raises(tb.ModelError, match="inside a tf.function.*tfbayes.ops"):
        tf.function(call, autograph=False)()


def test_an_op_that_cannot_be_vectorised_fills_no_log(capfd, caplog):
    def log_prob(x):
        spread = tf.tensor_scatter_nd_add(tf.zeros(3), tf.constant([[0], [2]], tf.int64), x)
        return -tf.reduce_sum((spread - 1) ** 2)

    with caplog.at_level(logging.WARNING):
        fit = tb.fit_laplace(tb.Target(log_prob, tf.zeros(2)), seed=0)
    assert fit.mean() == pytest.approx([1, 1], abs=1e-3)
    assert caplog.text == "" and len(capfd.readouterr().err.splitlines()) < 5

"""Rows stand alone: a row's prediction is the same alone, among others, and from a dataset."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests import seed_shift
from tests.formulas.test_meaning import encoder
from tfbayes.formulas.expressions.functions import FUNCTIONS
from tfbayes.formulas.terms import TERMS

tfd = tfp.distributions

# A function or a term that is not here is called on one column of shares.
CALLS = {
    **{name: f"{name}(k)" for name in ("C", "factor", "as.factor", "ordered")},
    **{name: f"{name}(x, df=4)" for name in ("bs", "ns", "cr", "cs", "cc")},
    **{name: f"I(x - {name}(x))" for name in ("mean", "median", "sd", "var")},
    **{name: f"{name}(x, z)" for name in ("pmin", "pmax", "atan2")},
    "relevel": "relevel(g, 'v')",
    "poly": "poly(x, 3)",
    "quantile": "I(x > quantile(x, 0.3))",
    "acosh": "acosh(1 + x)",
    "ifelse": "ifelse(a, x, z)",
    "c": "I(g %in% c('u', 'w'))",
    "cut": "cut(x, c(0, 0.5, 1))",
    "trend": "trend(t, slope=True)",
    "season": "season(t, period=4)",
    "ar": "ar(t, by=g)",
    "spatial": "spatial(g, [('u', 'v'), ('v', 'w')])",
}
OTHERS = ["z", "g", "a", "I(k^2)", "I(z / z.max())", "C(g, Sum)", "I(scale(z) * scale(z))"]
GROUPS = ["", "+ (1 | g)", "+ (scale(z) | k)", "+ (a || g:k)"]


def generator(*keys):
    return np.random.default_rng([seed_shift.shift, *keys])


def table(rng, count=40):
    numbers = {"y": rng.normal(size=count), "z": rng.normal(size=count)}
    numbers["x"] = rng.uniform(0.05, 0.95, count)
    labels = {"g": ["u", "v", "w"], "k": [1, 2, 5, 7], "a": [True, False]}
    labels = {name: rng.permutation(np.resize(each, count)) for name, each in labels.items()}
    numbers["t"] = np.argsort(numbers["z"])
    return pd.DataFrame(numbers | labels, rng.permutation(count))


def assert_rows_stand_alone(at_rows, frame, rng):
    whole, order = at_rows(frame), rng.permutation(len(frame))
    for places in (order[:1], order[1:8], order):
        part = frame.iloc[places].reset_index(drop=True)
        np.testing.assert_allclose(at_rows(part), whole[places], 1e-5, 1e-6)
    return whole


@pytest.mark.parametrize(("place", "name"), list(enumerate([*TERMS, *FUNCTIONS])))
def test_for_every_term_and_function(place, name):
    rng = generator(place)
    frame, call = table(rng), CALLS.get(name, f"{name}(x)")
    joint = "+" if name in TERMS else rng.choice(["+", "*", ":", "/"])
    start, other, group = (rng.choice(each) for each in (["", "0 +"], OTHERS, GROUPS))
    found = encoder(f"y ~ {start} {call} {joint} {other} {group}", frame)
    assert_rows_stand_alone(lambda k: np.column_stack([*found.inputs(k).values()]), frame, rng)


@pytest.mark.parametrize("call", ["s(x, by=g)", "s(x, z, k=16)", "s(x, by=k, period=0.4)"])
def test_for_every_kind_of_smooth(call):
    frame = table(rng := generator())
    found = encoder(f"y ~ {call} + {rng.choice(OTHERS)}", frame)
    assert_rows_stand_alone(lambda k: np.column_stack([*found.inputs(k).values()]), frame, rng)


def test_the_law_fails_for_a_mean_of_the_new_rows():
    frame = table(rng := generator())
    with pytest.raises(AssertionError):
        assert_rows_stand_alone(lambda rows: (rows["x"] - rows["x"].mean()).to_numpy(), frame, rng)


def written(x, y):
    def likelihood(params, x):
        return tfd.Normal(params["slope"] * x["x"] + tf.gather(params["level"], x["g"]), 1.0)

    prior = {"slope": tfd.Normal(0.0, 1.0), "level": tfd.Normal(tf.zeros(3), 1.0)}
    return tb.Model(prior, likelihood, x, y)


def joint(x, y):
    def build(x):
        parts = {"slope": tfd.Normal(0.0, 1.0), "level": tfd.Normal(tf.zeros(3), 1.0)}
        parts["y"] = lambda slope, level: tfd.Normal(slope * x["x"] + tf.gather(level, x["g"]), 1.0)
        return tfd.JointDistributionNamedAutoBatched(parts)

    return tb.joint_model(build, x, y)


def network(x, y):
    layers = [keras.layers.Dense(4, "tanh"), keras.layers.BatchNormalization()]
    return tb.neural_network(
        keras.Sequential([keras.Input((5,)), *layers, keras.layers.Dense(1)]), x, y
    )


def formula(x, y):
    return tb.regression("y ~ I(x - mean(x)) + s(z, k=4) + (1 | g)", x.assign(y=y))


@pytest.mark.parametrize("build", [formula, written, joint, tb.linear_regression, network])
def test_for_every_kind_of_model(build):
    frame = table(rng := generator())
    x = frame[["x", "z", "g"]]
    model = build(x, frame["y"])

    def predicted(rows):
        prediction = model.prior_predictive(rows, seed=0, num_draws=8)
        return np.c_[prediction.mean(), prediction.variance()]

    whole = assert_rows_stand_alone(predicted, x, rng)
    dataset = tf.data.Dataset.from_tensor_slices({name: x[name].to_numpy() for name in x})
    if build is joint:
        with pytest.raises(tb.ModelError, match="all its rows at once"):
            predicted(dataset.batch(7))
    else:
        np.testing.assert_allclose(predicted(dataset.batch(7)), whole, 1e-5, 1e-6)

import math

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from hypothesis import given, settings
from hypothesis import strategies as st

import tfbayes as tb
from tfbayes.models.parameters.layout import Layout, constrain
from tfbayes.models.parameters.schema import Schema
from tfbayes.models.parameters.supports import Correlation
from tfbayes.models.target import as_problem
from tfbayes.runtime.compiled.program import ProgramCache

tfb = tfp.bijectors
f64 = np.float64


def below_diagonal(matrix):
    return tf.stack([matrix[..., 1, 0], matrix[..., 2, 0], matrix[..., 2, 1]], -1)


# Each constraint, its own event shape, and the entries that its densities are stated over.
CONSTRAINTS = {
    "none": (None, (), lambda v: v),
    "positive": (tfb.Exp(), (), lambda v: v),
    "softplus": (tfb.Softplus(), (), lambda v: v),
    "interval": (tfb.Sigmoid(f64(-2), f64(5)), (), lambda v: v),
    "negative": (tfb.Chain([tfb.Scale(f64(-1)), tfb.Exp()]), (), lambda v: v),
    "ordered": (tfb.Ascending(), (3,), lambda v: v),
    "simplex": (tfb.SoftmaxCentered(), (3,), lambda v: v[..., :-1]),
    "chained simplex": (
        tfb.Chain([tfb.SoftmaxCentered(), tfb.Scale(f64(2))]),
        (4,),
        lambda v: v[..., :-1],
    ),
    "correlation factor": (tfb.CorrelationCholesky(), (3, 3), below_diagonal),
    "correlation": (Correlation(), (3, 3), below_diagonal),
}

quick = settings(derandomize=True, deadline=None, max_examples=15, database=None)
shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
parameters = st.dictionaries(
    st.sampled_from(["z", "a", "m", "b"]),
    st.tuples(st.sampled_from(list(CONSTRAINTS)), shapes),
    min_size=1,
    max_size=3,
)


def layout_of(chosen):
    schema = Schema({k: shape + CONSTRAINTS[kind][1] for k, (kind, shape) in chosen.items()}, False)
    bijectors = {k: CONSTRAINTS[kind][0] for k, (kind, _) in chosen.items() if kind != "none"}
    return Layout(schema, bijectors, tf.float64)


def points(layout, batch=()):
    return np.random.default_rng(layout.size).normal(size=(*batch, layout.size))


@quick
@given(st.dictionaries(st.sampled_from("zamb"), shapes, min_size=1), shapes)
def test_columns_round_trip_and_each_label_names_its_entry(named_shapes, batch):
    schema = Schema(named_shapes, False)
    columns = np.arange(math.prod(batch) * schema.size).reshape(*batch, schema.size)
    values = schema.from_columns(columns)
    np.testing.assert_array_equal(schema.to_columns(values), columns)
    for index, label in enumerate(schema.labels()):
        name, _, place = label.rstrip("]").partition("[")
        place = tuple(int(each) for each in place.split(",") if each)
        np.testing.assert_array_equal(values[name][(..., *place)], columns[..., index])


@quick
@given(parameters, shapes)
def test_constraining_and_unconstraining_are_inverses(chosen, batch):
    layout = layout_of(chosen)
    flat = points(layout, batch)
    values = layout.constrain(tf.constant(flat))
    assert {k: v.shape for k, v in values.items()} == {
        k: batch + shape for k, shape in layout.schema.shapes.items()
    }
    fresh = {name: tf.constant(value.numpy()) for name, value in values.items()}
    np.testing.assert_allclose(layout.unconstrain(fresh), flat, atol=1e-8)
    assert layout.log_det(tf.constant(flat)).shape == batch


@settings(quick, max_examples=5)
@given(parameters)
def test_the_single_bijector_agrees_with_constrain(chosen):
    layout = layout_of(chosen)
    flat = tf.constant(points(layout, (2,)))
    mapped = layout.bijector().forward(flat)
    for name, value in layout.constrain(flat).items():
        np.testing.assert_allclose(mapped[name], value)


@pytest.mark.parametrize("kind", CONSTRAINTS)
@pytest.mark.parametrize("shape", [(), (2,)])
def test_the_jacobian_matches_autodiff(kind, shape):
    layout = layout_of({"z": (kind, shape), "a": ("positive", ())})
    flat = tf.constant(points(layout))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(flat)
        values = layout.constrain(flat)
        entries = [tf.reshape(CONSTRAINTS[kind][2](values["z"]), [-1]), values["a"][None]]
        entries = tf.unstack(tf.concat(entries, 0))
    exact = np.linalg.slogdet([tape.gradient(entry, flat) for entry in entries])[1]
    np.testing.assert_allclose(layout.log_det(flat), exact, atol=1e-9)


@pytest.mark.parametrize("batch", [(2, 5), (0,)])
def test_constraining_on_the_host_agrees_with_the_graph(batch):
    layout = layout_of({"z": ("simplex", (2,)), "a": ("none", (3,)), "m": ("interval", ())})
    flat = points(layout, batch)
    values = constrain(layout, ProgramCache(), flat)
    for name, shape in layout.schema.shapes.items():
        assert values[name].shape == batch + shape
    if flat.size:
        for name, value in layout.constrain(tf.constant(flat)).items():
            np.testing.assert_allclose(values[name], value)


@pytest.mark.parametrize(
    "init, dtype, expected",
    [
        (0.0, None, tf.float32),
        (0, None, tf.float32),
        ([0.0, 1.0], None, tf.float32),
        (np.zeros(2, int), None, tf.float32),
        (np.zeros(2, np.float32), None, tf.float32),
        (np.zeros(2), None, tf.float64),
        (f64(0), None, tf.float64),
        (tf.zeros(2, tf.float64), None, tf.float64),
        ({"a": 0.0, "b": np.zeros(2)}, None, tf.float64),
        (np.zeros(2), "float32", tf.float32),
        (np.zeros(2), np.dtype("float32"), tf.float32),
        (0.0, np.float64, tf.float64),
        (0.0, tf.float64, tf.float64),
        (0.0, float, tf.float64),
    ],
)
def test_the_dtype_follows_init_unless_given(init, dtype, expected):
    assert tb.Target(lambda p: 0.0, init, dtype=dtype).dtype == expected


def test_a_python_number_keeps_all_its_digits_in_float64():
    assert as_problem(tb.Target(lambda p: 0.0, 0.1, dtype="float64")).start[0] == 0.1


@pytest.mark.parametrize(
    "init, options, message",
    [
        (0.0, {"dtype": tf.int32}, "float32 or float64"),
        (0.0, {"dtype": "half"}, "float32 or float64"),
        (0.0, {"dtype": "no such type"}, "float32 or float64"),
        ({}, {}, "no parameters"),
        (None, {}, "init must be"),
        ("text", {}, "init must be"),
        ({"a": {"b": None}}, {}, "'a.b'"),
        ({"a": {"b": 0.0}, "a.b": 0.0}, {}, "one name"),
        ({"a": np.nan}, {}, "'a' is not finite"),
        ({"a": 1.0}, {"constraints": tfb.Exp()}, "must be a dict"),
        ({"a": 1.0}, {"constraints": {"b": tfb.Exp()}}, "'b', which is not in init"),
        ({"a": 1.0}, {"constraints": {"a": "positive"}}, "TFP bijector"),
        ({"a": 1.0}, {"constraints": {"a": tfb.Exp}}, "TFP bijector"),
        ({"a": 0.0}, {"constraints": {"a": tfb.Exp()}}, "'a'.*boundary"),
        ({"a": -1.0}, {"constraints": {"a": tfb.Exp()}}, "'a'.*boundary"),
        ({"a": [0.5, 0.9]}, {"constraints": {"a": tfb.SoftmaxCentered()}}, "'a'.*boundary"),
        ({"a": 0.5}, {"constraints": {"a": tfb.SoftmaxCentered()}}, "'a'"),
        ({"a": 0.5}, {"constraints": {"a": tfb.Sigmoid(f64(0), f64(1))}}, "float32"),
        ({"a": 0.5}, {"constraints": {"a": tfb.Sigmoid([0.0, 0.0], [1.0, 2.0])}}, "'a'"),
    ],
)
def test_a_wrong_init_or_constraint_is_named(init, options, message):
    with pytest.raises(tb.ModelError, match=message):
        tb.Target(lambda p: 0.0, init, **options)

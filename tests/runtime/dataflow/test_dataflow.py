"""The compiler's values and gradients are TensorFlow's own."""

import itertools
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from hypothesis import given, settings
from hypothesis import strategies as st

from tfbayes.models.densities.hoisting import LightFunction
from tfbayes.runtime.compiled import graphs
from tfbayes.runtime.compiled.program import ProgramCache
from tfbayes.runtime.dataflow import gradients
from tfbayes.runtime.dataflow.function import Dataflow
from tfbayes.runtime.dataflow.node import Unsupported

tfd, tfb = tfp.distributions, tfp.bijectors
RNG = np.random.default_rng(0)
POINTS = RNG.uniform(0.2, 0.9, (3, 6))
DATA = {"x": RNG.normal(size=(70, 6)), "group": RNG.integers(3, size=70)}
WIDE = RNG.normal(size=(2000, 6))


@tf.custom_gradient
def doubled_slope(x, y):
    return x * y, lambda g: (2 * g * y, tf.reduce_sum(g * x))


def square(b):
    return tf.reshape(b[:4], (2, 2))


CASES = {
    "slices": lambda b, d: b[1:4] * b[::2] + b[::-1][:3] * b[0] + b[None, 3:, None][0, :, 0],
    "joins": lambda b, d: tf.stack([tf.concat([b[:2], [0.5]], 0), b[3:] ** 3], 1) * b[4:],
    "pads and tiles": lambda b, d: tf.pad(tf.tile(b[:2], [2]), [[1, 1]]) * tf.roll(b, 1, 0),
    "repeated entries": lambda b, d: tf.gather(b, [0, 0, 5]) * tf.unstack(tf.reshape(b, (2, 3)))[1],
    "groups": lambda b, d: tf.gather(tf.reshape(b, (3, 2)), d["group"]) * d["x"][:, :2],
    "later axis": lambda b, d: tf.gather(tf.reshape(b, (2, 3)), d["group"], axis=1) * d["x"][:, 0],
    "products": lambda b, d: tf.linalg.matvec(d["x"], b) * (b[None] @ tf.transpose(d["x"]))[0],
    "large constant": lambda b, d: tf.linalg.matvec(WIDE, b) ** 2 / 2000,
    "both vary": lambda b, d: tf.matmul(square(b), tf.reshape(b, (3, 2)), True, True),
    "triangles": lambda b, d: tf.linalg.set_diag(tf.linalg.band_part(square(b), -1, 0), b[4:]),
    "reductions": lambda b, d: tf.reduce_max(b * d["x"], 1) + tf.reduce_mean(square(b), 0)[1],
    "running sums": lambda b, d: tf.cumsum(b, exclusive=True) * tf.cumsum(b, reverse=True),
    "segments": lambda b, d: tf.math.unsorted_segment_sum(b, [0, 2, 2, 1, 0, 0], 3) ** 2,
    "choices": lambda b, d: tf.where(b > 0.5, tf.maximum(b, 0.7), tf.minimum(b[0], b)) / b[1],
    "stopped": lambda b, d: b * tf.stop_gradient(b) + tf.floor(3 * b),
    "own gradient": lambda b, d: doubled_slope(b, tf.exp(b[0])),
    "inner function": lambda b, d: tf.function(lambda k: k * tf.reduce_sum(k))(b),
    "special": lambda b, d: tf.math.erf(b) * tf.atan2(b, b[0]) + b ** b[1] + tf.math.ndtri(b),
    "softmax": lambda b, d: tf.nn.softmax(b) * tf.nn.log_softmax(-b) + tf.reduce_logsumexp(b),
    "classes": lambda b, d: tfd.Categorical(d["x"][:, :3] * b[:3]).log_prob(d["group"]),
    "normal": lambda b, d: tfd.Normal(tf.gather(b, d["group"]), b[5]).log_prob(d["x"][:, 0]),
    "student": lambda b, d: tfd.StudentT(3 / b[0], b[1], b[2]).log_prob(d["x"][:, 0]),
    "beta": lambda b, d: tfd.Beta(b[0], b[1:3]).log_prob(b[3]),
    "simplex": lambda b, d: tfd.Dirichlet(b[:3]).log_prob(tfb.SoftmaxCentered()(b[4:])),
    "cancelling": lambda b, d: b * b[0] / b[0] + b[1] / b[1] * b + 0.0 * b[2] - b * b,
    "signs": lambda b, d: (
        tfd.HalfCauchy(np.float64(0), 2).log_prob(tf.exp(b)) + tf.math.xlogy(0 * b, b)
    ),
    "underflow": lambda b, d: b * tf.cast(tf.exp(-1500 * b) > 0, b.dtype),
    "unused": lambda b, d: tf.cast(d["x"][0], b.dtype),
}
UNARY = [tf.abs, tf.negative, tf.math.reciprocal, tf.square, tf.sqrt, tf.math.rsqrt, tf.exp]
UNARY += [tf.math.expm1, tf.math.log, tf.math.log1p, tf.sigmoid, tf.nn.softplus, tf.tanh]
UNARY += [tf.nn.relu, tf.sin, tf.cos, tf.math.lgamma]
BINARY = [tf.add, tf.subtract, tf.multiply, tf.divide, tf.math.squared_difference]


def total_of(fn):
    """Each entry has a weight of its own, so that entries in the wrong places show."""

    def total(b, data):
        values = tf.reshape(fn(b, data), [-1])
        return tf.reduce_sum(values * np.cos(np.arange(values.shape[0])))

    return total


def flow_of(fn, points=POINTS, data=DATA):
    return Dataflow.of(graphs.trace(fn, points[0], data), points[0], data).with_gradient()


def assert_agrees(fn, points=POINTS, data=DATA, tolerance=1e-10):
    flow = flow_of(fn, points, data)
    found = ProgramCache().program("test", flow, "light")(points, data)
    hoisted = LightFunction(flow, data, ProgramCache(), len(points))(points)
    for own, other in zip(found, hoisted, strict=True):
        np.testing.assert_allclose(own, other, tolerance, tolerance)
    for point, value, slope in zip(map(tf.constant, points), *found, strict=True):
        with tf.GradientTape() as tape:
            tape.watch(point)
            expected = fn(point, tf.nest.map_structure(tf.constant, data))
        wanted = tf.convert_to_tensor(tape.gradient(expected, point, None, "zero"))
        np.testing.assert_allclose(value, expected, tolerance, tolerance)
        np.testing.assert_allclose(slope, wanted, tolerance, tolerance)


@pytest.mark.parametrize("fn", CASES.values(), ids=CASES)
def test_values_and_gradients(fn):
    assert_agrees(total_of(fn))


@pytest.mark.parametrize("dtype, tolerance", [(np.float64, 1e-10), (np.float32, 1e-4)])
def test_every_elementwise_rule(dtype, tolerance):
    binary = [*BINARY, tf.math.xlogy, tf.math.xlog1py, tf.math.multiply_no_nan]

    def fn(b, data):
        return tf.stack([each(b) for each in UNARY] + [each(b, b[2]) for each in binary])

    assert_agrees(total_of(fn), POINTS.astype(dtype), {}, tolerance)


def test_a_batch_that_is_transposed_by_a_gather():
    assert_agrees(total_of(lambda b, d: tf.sin(b)), RNG.normal(size=(3, 600)), {})


def kernel(b, size):
    """Positive definite, and with no two entries of a triangle alike."""
    x = np.sort(np.random.default_rng(size).uniform(0, 4, size))
    return b[0] * tf.exp(-b[1] * np.abs(x[:, None] - x)) + b[2] * np.eye(size)


def full(b, *shape):
    """Its upper triangle is not zero, and its diagonal is large."""
    entries = np.random.default_rng(0).normal(size=(6, *shape))
    return tf.sin(tf.reduce_sum(tf.reshape(b, [6] + [1] * len(shape)) * entries, 0)) + 4 * np.eye(
        *shape[-2:]
    )


def solved(matrix, x):
    flags = itertools.product((False, True), repeat=2)
    return tf.stack([tf.linalg.triangular_solve(matrix, x, *each) for each in flags])


def process(b, n, kind=tfp.math.psd_kernels.MaternThreeHalves):
    x, noise = DATA["x"][:n, :2], {"observation_noise_variance": b[2]}
    return tfd.GaussianProcess(kind(b[0], b[1]), x, **noise).log_prob(DATA["x"][:n, 2])


MATRIX_CASES = {
    "factor": lambda b, n: tf.linalg.cholesky(kernel(b, n)),
    "factors": lambda b, n: tf.linalg.cholesky(tf.stack([kernel(b, n), kernel(b[3:], n)])),
    "solve": lambda b, n: solved(full(b, n, n), full(b, n, 2)),
    "fixed matrix": lambda b, n: solved(full(POINTS[0], n, n), full(b, 3, n, 2)),
    "fixed columns": lambda b, n: solved(full(b, 1, n, n), full(POINTS[0], 2, 3, n, 2)),
    "many matrices": lambda b, n: solved(full(b, 2, n, n), full(b, n, 1)),
    "many fixed matrices": lambda b, n: solved(full(POINTS[0], 2, n, n), full(b, 3, 1, n, 1)),
    "multivariate normal": lambda b, n: tfd.MultivariateNormalTriL(
        b[5] * np.ones(n), tf.linalg.cholesky(kernel(b, n))
    ).log_prob(WIDE.reshape(-1, n)[:9]),
    "process": process,
    "smooth process": partial(process, kind=tfp.math.psd_kernels.ExponentiatedQuadratic),
}


@pytest.mark.parametrize("size", [3, 8], ids=["written out", "by TensorFlow's ops"])
@pytest.mark.parametrize("fn", MATRIX_CASES.values(), ids=MATRIX_CASES)
def test_linear_algebra(fn, size):
    assert_agrees(total_of(lambda b, d: fn(b, size)), POINTS[:2], {}, 1e-9)


@pytest.mark.parametrize("flags", itertools.product((False, True), repeat=2))
def test_large_products(flags):
    def fn(b, data):
        sides = (full(b, 2, 14, 15), full(b, 15, 16)), flags
        return tf.matmul(
            *(tf.linalg.adjoint(k) if on else k for k, on in zip(*sides, strict=True)), *flags
        )

    assert_agrees(total_of(fn), POINTS[:2], {}, 1e-9)


@pytest.mark.parametrize("size", [3, 8])
def test_only_the_point_without_a_factor_gets_nan(size):
    fn, points = total_of(lambda b, d: tf.linalg.cholesky(kernel(b, size))), POINTS.copy()
    points[1, 2] = -5
    values, _ = flow_of(fn, data={})(points, {})
    assert np.isnan(values).tolist() == [False, True, False]


def test_a_kernel_that_is_singular_by_rounding_has_a_factor():
    x = np.linspace(0, 1, 12)

    def fn(b, data):
        return tf.reduce_sum(tf.linalg.cholesky(tf.exp(-b[0] * np.square(x[:, None] - x))) ** 2)

    np.testing.assert_allclose(flow_of(fn, data={})(POINTS, {})[0], 12)
    assert np.isnan(fn(tf.constant(POINTS[0]), {}))


def test_a_wrong_rule_is_noticed(monkeypatch):
    monkeypatch.setitem(gradients.RULES, "Exp", (lambda g, y, x: g,))
    with pytest.raises(AssertionError):
        assert_agrees(lambda b, data: tf.reduce_sum(tf.exp(b)))


LEAVES = [lambda b, d: b[0], lambda b, d: b[1:2], lambda b, d: b[3:], lambda b, d: b[:2, None]]
LEAVES += [lambda b, d: d["x"][0, :3], lambda b, d: d["x"][:2, :3], lambda b, d: np.float64(-2.5)]
SUMS = [tf.reduce_sum, lambda k: tf.reduce_sum(k * np.ones((2, 3)), 1, True)]
SUMS += [lambda k: tf.reduce_sum(tf.broadcast_to(k, (2, 3)), 0), tf.negative, tf.square, tf.sin]


def combined(parts):
    unary = st.builds(lambda op, f: lambda *a: op(f(*a)), st.sampled_from(SUMS), parts)
    ops = st.sampled_from([*BINARY[:3], tf.multiply, lambda a, b: a / (1 + b * b)])
    return unary | st.builds(lambda op, f, g: lambda *a: op(f(*a), g(*a)), ops, parts, parts)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(*[st.recursive(st.sampled_from(LEAVES), combined, max_leaves=6)] * 2)
def test_regrouping_changes_nothing(first, second):
    assert_agrees(lambda *a: tf.reduce_sum(tf.multiply(first(*a), second(*a))), tolerance=1e-8)


@pytest.mark.parametrize(
    "fn",
    [
        lambda b, d: tf.scan(tf.add, b),
        lambda b, d: tf.linalg.inv(square(b)),
        lambda b, d, kept=tf.Variable(POINTS[0]): b * kept,  # noqa: B008
        lambda b, d: tfd.Normal(b, b, validate_args=True).log_prob(b),
        lambda b, d: tf.gather(b, tf.argmax(b)),
    ],
)
def test_what_is_left_to_tensorflow(fn):
    with pytest.raises(Unsupported):
        flow_of(total_of(fn))


def test_hoisted_code_is_shared_by_other_rows_and_numbers():
    digests = set()
    for count, sd in ((70, 3.0), (50, 7.0)):

        def fn(b, d, sd=sd):
            rows = tfd.Normal(tf.linalg.matvec(d["x"], b), b[5]).log_prob(tf.sin(d["x"][:, 0]))
            return tf.reduce_sum(rows) - tf.reduce_sum(tf.square(b / sd))

        data = {"x": DATA["x"][:count]}
        flow = flow_of(fn, data=data)
        found = LightFunction(flow, data, ProgramCache(), len(POINTS))(POINTS)
        for own, expected in zip(found, flow(POINTS, data), strict=True):
            np.testing.assert_allclose(own, expected, 1e-12)
        digests.add(flow.hoisted(len(POINTS), is_light=True).code().digest)
    assert len(digests) == 1

"""Pooled rows give the very same density, and rows that cannot be pooled are left alone."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tfbayes.models.densities.for_chains import ChainDensity
from tfbayes.models.probe import log_prob_at, probe_points
from tfbayes.models.target import as_problem

tfd = tfp.distributions

RNG = np.random.default_rng(0)
GROUP, X = RNG.integers(4, size=3000), RNG.normal(size=(3000, 4))
Y, COUNTS = X[:, 0] + RNG.normal(size=3000), RNG.poisson(3.0, 3000).astype(float)
DIGITS, CHANGING = np.round(Y), tf.Variable(Y)


def normal(mean, b, y=Y):
    return tf.reduce_sum(tfd.Normal(mean, tf.exp(b[0])).log_prob(y))


# Each density, and the most rows that pooling may leave. None is for all of them.
CASES = {
    "regression": (lambda b: normal(tf.linalg.matvec(X, b), b), 6),
    "slopes by group": (lambda b: normal(tf.gather(b, GROUP) * X[:, 1], b), 12),
    "counts": (
        lambda b: tf.reduce_sum(tfd.Poisson(log_rate=tf.gather(b, GROUP)).log_prob(COUNTS)),
        4,
    ),
    "equal rows": (
        lambda b: tf.reduce_sum(tfd.StudentT(3, tf.gather(b, GROUP), 1).log_prob(DIGITS)),
        48,
    ),
    "rows in a variable": (lambda b: normal(b[1], b, CHANGING), None),
    "cubic": (lambda b: -tf.reduce_sum((Y - b[0]) ** 2 * (Y - b[1])) - tf.reduce_sum(b**2), None),
    "logistic": (lambda b: -tf.reduce_sum(tf.nn.softplus(tf.linalg.matvec(X, b))), None),
    "running total": (lambda b: normal(tf.cumsum(tf.gather(b, GROUP)) / 3000, b, DIGITS), None),
    "moving threshold": (
        lambda b: tf.reduce_sum(tf.where(b[1] < Y, (Y - b[0]) ** 2, 0 * b[2])),
        None,
    ),
}


@pytest.mark.parametrize("log_prob, most_rows", CASES.values(), ids=CASES)
def test_values_and_gradients_are_unchanged(log_prob, most_rows):
    problem = as_problem(tb.Target(log_prob, np.zeros(4)))
    points = probe_points(problem.start)
    cheap = ChainDensity.cheapest(
        problem, {"points": points, "log_prob": log_prob_at(problem, points)}
    )
    if most_rows is None:
        assert cheap.data is problem.data
        return
    ((_, weights),) = cheap.data[1]
    assert len(weights) <= most_rows and float(tf.reduce_sum(weights)) == pytest.approx(3000)
    for point in np.random.default_rng(1).normal(size=(2, 4)):
        with tf.GradientTape() as tape:
            tape.watch(point := tf.constant(point))
            expected = log_prob(point)
        values, gradients = cheap.values_and_gradients(tf.stack([point] * 3), cheap.data)
        np.testing.assert_allclose(values[1], expected, 1e-10)
        np.testing.assert_allclose(
            gradients[1], tf.convert_to_tensor(tape.gradient(expected, point)), 1e-8
        )


def test_new_data_are_pooled_afresh():
    model = tb.linear_regression(X, Y, prior_scale=5, noise_scale=1, intercept=False)
    for sign, each in ((1, model), (-1, model.with_data(X, -Y))):
        exact = np.linalg.solve(X.T @ X + np.eye(4) / 25, sign * X.T @ Y)
        np.testing.assert_allclose(tb.sample(each, seed=0).mean()["coefficients"], exact, atol=2e-3)

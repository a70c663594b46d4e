"""Problems with exact answers, shared by the tests."""

import functools
import math

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb

tfd = tfp.distributions

# The worked example is N(1, 0.5^2) + N(0, 1), unnormalised.
MEAN, VARIANCE, LOG_Z = 0.5, 0.875, math.log(2)
SMALLEST_K = 2 * math.exp(2 / 3) + 1


def two_bumps(x):
    return tfp.math.log_add_exp(tfd.Normal(1.0, 0.5).log_prob(x), tfd.Normal(0.0, 1.0).log_prob(x))


def funnel(x):
    return -(x[0] ** 2) / 18 - 0.5 * tf.reduce_sum(x[1:] ** 2 * tf.exp(-x[0]) + x[0])


@functools.cache
def worked_example():
    return tb.Target(two_bumps, 0.0)


@functools.cache
def linear_gaussian():
    """A regression with correlated predictors, and its exact mean, covariance and log evidence."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 2)) @ np.array([[1, 0.9], [0, 0.19**0.5]])
    y = x @ [1.0, -2.0] + 0.5 * rng.normal(size=100)
    covariance = np.linalg.inv(x.T @ x / 0.25 + np.eye(2) / 25)
    marginal = tfd.MultivariateNormalTriL(
        scale_tril=np.linalg.cholesky(25 * x @ x.T + 0.25 * np.eye(100))
    )
    model = tb.linear_regression(x, y, prior_scale=5, noise_scale=0.5, intercept=False)
    return model, covariance @ x.T @ y / 0.25, covariance, float(marginal.log_prob(y))


def assert_moments(result, mean, variance, name=None, min_ess=1000, kurtosis=3):
    """Within five Monte Carlo errors, with a floor on the ESS so that the errors are small."""
    ess = result.info["ess"]
    assert ess >= min_ess
    found_mean, found_variance = (
        each[name] if name else each for each in (result.mean(), result.variance())
    )
    assert np.all(np.abs(found_mean - np.asarray(mean)) < 5 * np.sqrt(np.asarray(variance) / ess))
    # Squares mix about half as fast as the values do.
    assert np.all(np.abs(found_variance / variance - 1) < 5 * np.sqrt(2 * (kurtosis - 1) / ess))


def assert_estimate(estimate, exact, largest_error):
    assert np.all(estimate.standard_error < largest_error)
    assert np.all(np.abs(estimate.value - exact) <= 5 * estimate.standard_error + 1e-6)

"""Targets whose means and standard deviations are known exactly."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb

tfd, tfb = tfp.distributions, tfp.bijectors
F = np.float64


@dataclass
class Known:
    """`mean` and `sd` are those of the first rows of a result's summary."""

    target: Any
    mean: Any
    sd: Any
    easy: bool = False
    # For the methods that take a proposal, where a user would have to give one.
    proposal: Any = None


def worked_example():
    def log_prob(x):
        return tfp.math.log_add_exp(tfd.Normal(1.0, 0.5).log_prob(x), tfd.Normal(0, 1).log_prob(x))

    return Known(tb.Target(log_prob, 0.0), 0.5, 0.875**0.5, easy=True)


def _gaussian(mean, sd, correlation, **options):
    covariance = np.outer(sd, sd) * (correlation + (1 - correlation) * np.eye(len(sd)))
    whiten = np.linalg.inv(np.linalg.cholesky(covariance))

    def log_prob(x):
        return -0.5 * tf.reduce_sum(tf.linalg.matvec(whiten, x - mean) ** 2)

    return Known(tb.Target(log_prob, np.zeros(len(sd))), mean, sd, **options)


def correlated_normal():
    return _gaussian(np.arange(5.0), np.linspace(0.5, 3, 5), 0.8, easy=True)


def regression():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 2)) @ np.array([[1, 0.9], [0, 0.19**0.5]])
    y = x @ [1.0, -2.0] + 0.5 * rng.normal(size=100)
    covariance = np.linalg.inv(x.T @ x / 0.25 + np.eye(2) / 25)
    model = tb.linear_regression(x, y, prior_scale=5, noise_scale=0.5, intercept=False)
    return Known(model, covariance @ x.T @ y / 0.25, np.sqrt(np.diag(covariance)), easy=True)


def proportion():
    exact = tfd.Beta(301.0, 701.0)
    target = tb.Target(
        lambda p: 300 * tf.math.log(p) + 700 * tf.math.log1p(-p), 0.5, constraints=tfb.Sigmoid()
    )
    return Known(target, exact.mean().numpy(), exact.stddev().numpy(), easy=True)


def simplex():
    exact = tfd.Dirichlet([20.0, 30.0, 50.0])
    return Known(exact, exact.mean().numpy(), exact.stddev().numpy(), easy=True)


def funnel():
    def log_prob(x):
        return -(x[0] ** 2) / 18 - 0.5 * tf.reduce_sum(x[1:] ** 2 * tf.exp(-x[0]) + x[0])

    # The other coordinates have tails too heavy for any sample's sd to be near their own.
    return Known(tb.Target(log_prob, np.zeros(10)), [0.0], [3.0])


def banana():
    def log_prob(x):
        return -0.5 * x[0] ** 2 - 0.5 * ((x[1] - x[0] ** 2) / 0.5) ** 2

    return Known(tb.Target(log_prob, np.zeros(2)), [0.0, 1.0], [1.0, 1.5])


def heavy_tails():
    return Known(tfd.Sample(tfd.StudentT(F(5), 0, 1), 3), np.zeros(3), np.full(3, (5 / 3) ** 0.5))


def _two_modes(centres, **options):
    shares, centres = np.array([0.3, 0.7]), np.asarray(centres, F)
    exact = tfd.MixtureSameFamily(tfd.Categorical(probs=shares), tfd.Normal(centres, 1))
    return Known(tb.Target(exact.log_prob, F(0)), exact.mean(), exact.stddev(), **options)


def far_modes():
    return _two_modes([-8, 8], proposal=tfd.StudentT(F(5), 0, 10))


def hidden_mode():
    """The start lies in the smaller mode, and nothing points to the larger."""
    return _two_modes([0, 60])


def hidden_mode_of_a_model():
    """The same posterior, from a prior that covers both modes."""
    prior, centres = tfd.Normal(F(0), 50), F([0, 60])
    shares = np.array([0.3, 0.7]) / prior.prob(centres).numpy()

    def likelihood(location, x):
        choice = tfd.Categorical(probs=shares / shares.sum())
        return tfd.MixtureSameFamily(choice, tfd.Normal(location - centres, 1))

    known = hidden_mode()
    return Known(tb.Model(prior, likelihood, None, [0.0]), known.mean, known.sd)


def bad_scaling():
    sd = np.logspace(-3, 5, 6)
    return _gaussian(30 * sd, sd, 0.999)


def boundary():
    """The mass piles up against a bound that is declared."""
    exact = tfd.Gamma(F([0.5, 1.0]), 1)
    return Known(exact, exact.mean().numpy(), exact.stddev().numpy())


def undeclared_wall():
    def log_prob(x):
        return tf.where(x > 0, -0.5 * x**2, F(-np.inf))

    return Known(tb.Target(log_prob, F(1)), (2 / np.pi) ** 0.5, (1 - 2 / np.pi) ** 0.5)


def high_dimension():
    sd = np.logspace(-1, 1, 500)
    target = tb.Target(lambda x: -0.5 * tf.reduce_sum(((x - 1) / sd) ** 2), np.zeros(500))
    return Known(target, np.ones(500), sd)


def coarse_float32():
    return Known(tb.Target(lambda x: -0.5 * x**2 - 1e8, 0.0), 0.0, 1.0)


TARGETS = [
    worked_example,
    correlated_normal,
    regression,
    proportion,
    simplex,
    funnel,
    banana,
    heavy_tails,
    far_modes,
    hidden_mode,
    hidden_mode_of_a_model,
    bad_scaling,
    boundary,
    undeclared_wall,
    high_dimension,
    coarse_float32,
]

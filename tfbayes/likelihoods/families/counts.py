"""Families of counts."""

import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution
from tfbayes.likelihoods.families.family import COUNT, Family, shape_parameter

tfd, lgamma = tfp.distributions, tf.math.lgamma

# Past this the counts are Poisson, and the log gammas would cancel to mere rounding.
_LARGEST_SHAPE = 1e10


def _beta_binomial(eta: tf.Tensor, shape: tf.Tensor, trials: tf.Tensor) -> Distribution:
    return tfd.BetaBinomial(trials, shape * tf.sigmoid(eta), shape * tf.sigmoid(-eta))


def _beta_binomial_density(
    y: tf.Tensor, eta: tf.Tensor, shape: tf.Tensor, trials: tf.Tensor
) -> tf.Tensor:
    shape = tf.minimum(shape, _LARGEST_SHAPE)
    a, b, rest = shape * tf.sigmoid(eta), shape * tf.sigmoid(-eta), trials - y
    ways = lgamma(trials + 1) - lgamma(y + 1) - lgamma(rest + 1)
    sides = lgamma(y + a) - lgamma(a) + lgamma(rest + b) - lgamma(b)
    return ways + sides + lgamma(shape) - lgamma(trials + shape)


def _binomial(y: tf.Tensor, eta: tf.Tensor, trials: tf.Tensor) -> tf.Tensor:
    ways = lgamma(trials + 1) - lgamma(y + 1) - lgamma(trials - y + 1)
    return y * eta - trials * tf.nn.softplus(eta) + ways


def _negative_binomial(y: tf.Tensor, eta: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    shape = tf.minimum(shape, _LARGEST_SHAPE)
    logits, total = eta - tf.math.log(shape), y + shape
    return (
        y * logits - total * tf.nn.softplus(logits) + lgamma(total) - lgamma(shape) - lgamma(y + 1)
    )


BINOMIAL = Family(
    lambda eta, trials: tfd.Binomial(trials, logits=eta),
    "logit",
    support=COUNT,
    needs="trials",
    log_density=_binomial,
)
BETA_BINOMIAL = Family(
    _beta_binomial,
    "logit",
    shape_parameter(lambda response: 10.0),
    COUNT,
    needs="trials",
    log_density=_beta_binomial_density,
)
POISSON = Family(
    lambda eta: tfd.Poisson(log_rate=eta),
    "log",
    support=COUNT,
    log_density=lambda y, eta: y * eta - tf.exp(eta) - lgamma(y + 1),
)
NEGATIVE_BINOMIAL = Family(
    lambda eta, shape: tfd.NegativeBinomial(shape, logits=eta - tf.math.log(shape)),
    "log",
    shape_parameter(lambda response: 2.0),
    COUNT,
    log_density=_negative_binomial,
)

"""Families of counts."""

import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution
from tfbayes.likelihoods.families.family import COUNT, Auxiliary, Family, shape_parameter

tfd, lgamma = tfp.distributions, tf.math.lgamma

# Past this the counts are Poisson, and the log gammas would cancel to mere rounding.
_LARGEST_SHAPE = 1e10


def _zero_inflated(eta: tf.Tensor, zero_probability: tf.Tensor) -> Distribution:
    shares, zero = zero_probability * tf.ones_like(eta), tf.zeros((), eta.dtype)
    return tfd.Inflated(tfd.Poisson(log_rate=eta), inflated_loc_probs=shares, inflated_loc=zero)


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
_ZEROS = Auxiliary(lambda response: 0.2, lambda share: tfd.Beta(tf.ones_like(share), 1.0), "logit")
ZERO_INFLATED_POISSON = Family(_zero_inflated, "log", {"zero_probability": _ZEROS}, COUNT)

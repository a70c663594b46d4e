"""Families of counts."""

import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution
from tfbayes.likelihoods.families.family import COUNT, Auxiliary, Family, shape_parameter

tfd = tfp.distributions


def _zero_inflated(eta: tf.Tensor, zero_probability: tf.Tensor) -> Distribution:
    shares, zero = zero_probability * tf.ones_like(eta), tf.zeros((), eta.dtype)
    return tfd.Inflated(tfd.Poisson(log_rate=eta), inflated_loc_probs=shares, inflated_loc=zero)


BINOMIAL = Family(
    lambda eta, trials: tfd.Binomial(trials, logits=eta), "logit", support=COUNT, needs="trials"
)
POISSON = Family(lambda eta: tfd.Poisson(log_rate=eta), "log", support=COUNT)
NEGATIVE_BINOMIAL = Family(
    lambda eta, shape: tfd.NegativeBinomial(shape, logits=eta - tf.math.log(shape)),
    "log",
    shape_parameter(lambda response: 2.0),
    COUNT,
)
_ZEROS = Auxiliary(lambda response: 0.2, lambda share: tfd.Beta(tf.ones_like(share), 1.0), "logit")
ZERO_INFLATED_POISSON = Family(_zero_inflated, "log", {"zero_probability": _ZEROS}, COUNT)

"""Families of positive measurements, and of proportions."""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution
from tfbayes.likelihoods.families.family import POSITIVE, Family, Response, Support, shape_parameter

tfd = tfp.distributions


def _beta(eta: tf.Tensor, shape: tf.Tensor) -> Distribution:
    return tfd.Beta(shape * tf.sigmoid(eta), shape * tf.sigmoid(-eta))


def _beta_precision(response: Response) -> float:
    mean, sd = response.moments()
    return mean * (1 - mean) / sd**2 - 1


_GAMMA = shape_parameter(lambda response: np.divide(*response.moments()) ** 2)
_WEIBULL = shape_parameter(lambda response: 1.28 / response.moments(np.log)[1])
_PROPORTION = Support(lambda y: (y > 0) & (y < 1), "strictly between 0 and 1")

GAMMA = Family(lambda eta, shape: tfd.Gamma(shape, shape * tf.exp(-eta)), "log", _GAMMA, POSITIVE)
WEIBULL = Family(lambda eta, shape: tfd.Weibull(shape, tf.exp(eta)), "log", _WEIBULL, POSITIVE)
BETA = Family(_beta, "logit", shape_parameter(_beta_precision), _PROPORTION)

"""The normal family, and its relatives."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution
from tfbayes.likelihoods.families.family import POSITIVE, Auxiliary, Family, diagonal_root

tfd = tfp.distributions

# Softplus underflows to zero, where the density is NaN. Saved models depend on this value.
_MIN_SCALE = 1e-6

_NOISE = Auxiliary(lambda response: response.moments()[1], lambda sd: tfd.Exponential(1 / sd))
_DF = Auxiliary(lambda response: 10.0, lambda typical: tfd.Gamma(2.0, 1 / typical))


def _gaussian(y: tf.Tensor, eta: tf.Tensor, noise_scale: tf.Tensor) -> tf.Tensor:
    constant = tf.math.log(noise_scale) + 0.5 * math.log(2 * math.pi)
    return -0.5 * tf.square((y - eta) / noise_scale) - constant


def _student_root(eta: tf.Tensor, noise_scale: tf.Tensor, df: tf.Tensor) -> tf.Tensor:
    return diagonal_root(tf.ones_like(eta) * tf.sqrt((df + 1) / (df + 3)) / noise_scale)


def _heteroscedastic(outputs: tf.Tensor) -> Distribution:
    mean, raw_scale = tf.split(outputs, 2, axis=-1)
    return tfd.Normal(mean, tf.nn.softplus(raw_scale) + _MIN_SCALE)


def _heteroscedastic_root(outputs: tf.Tensor) -> tf.Tensor:
    root, raw_scale = 1 / _heteroscedastic(outputs).stddev(), tf.split(outputs, 2, -1)[1]
    return diagonal_root(tf.concat([root, math.sqrt(2) * tf.sigmoid(raw_scale) * root], -1))


def _noise_factor(noise_scale: tf.Tensor, noise_correlation: tf.Tensor) -> tf.Tensor:
    return noise_scale[..., None] * tf.linalg.cholesky(noise_correlation)


def _multivariate_root(eta: tf.Tensor, **own: tf.Tensor) -> tf.Tensor:
    identity = tf.eye(eta.shape[-1], dtype=eta.dtype)
    root = tf.linalg.triangular_solve(_noise_factor(**own), identity, adjoint=True)
    return tf.ones_like(eta)[..., None] * root


def with_known_sd(family: Family) -> Family:
    """The family with each row's `known_sd` in place of its `noise_scale`."""

    def renamed(function: Callable) -> Callable:
        return lambda *given, known_sd, **own: function(*given, noise_scale=known_sd, **own)

    return replace(
        family,
        distribution=renamed(family.distribution),
        parameters={k: own for k, own in family.parameters.items() if k != "noise_scale"},
        needs="known_sd",
        information_root=None,
        log_density=family.log_density and renamed(family.log_density),
    )


GAUSSIAN = Family(
    lambda eta, noise_scale: tfd.Normal(eta, noise_scale),
    parameters={"noise_scale": _NOISE},
    information_root=lambda eta, noise_scale: diagonal_root(tf.ones_like(eta) / noise_scale),
    is_normal=True,
    log_density=_gaussian,
)
_CORRELATION = Auxiliary(
    lambda response: 0.0,
    lambda like: tfd.LKJ(like.shape[-1], tf.ones((), like.dtype)),
    "correlation",
)
MULTIVARIATE_GAUSSIAN = Family(
    lambda eta, **own: tfd.MultivariateNormalTriL(eta, _noise_factor(**own)),
    parameters={"noise_scale": _NOISE, "noise_correlation": _CORRELATION},
    information_root=_multivariate_root,
    is_normal=True,
    is_joint=True,
)
STUDENT = Family(
    lambda eta, noise_scale, df: tfd.StudentT(df, eta, noise_scale),
    parameters={"noise_scale": _NOISE, "df": _DF},
    information_root=_student_root,
)
LOGNORMAL = Family(
    lambda eta, noise_scale: tfd.LogNormal(eta, noise_scale),
    parameters={"noise_scale": _NOISE._replace(typical=lambda y: y.moments(np.log)[1])},
    support=POSITIVE,
    of_log_y=GAUSSIAN,
)
# A network's outputs are the means, and then as many raw scales.
HETEROSCEDASTIC = Family(
    _heteroscedastic, information_root=_heteroscedastic_root, outputs_per_value=2, is_normal=True
)

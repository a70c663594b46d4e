"""Both tails of the standard distributions as logs, with gradients in every argument.

The smaller tail is always computed as itself, and the larger from it. TensorFlow's incomplete gamma
and beta functions underflow, and their gradients hold loops, so both are integrals on fixed nodes.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.special
import tensorflow as tf
import tensorflow_probability as tfp

# Stands for the log of 0, since -inf would put NaN in the gradient of a term that is not used.
IMPOSSIBLE = -1e300
# Enough nodes for a relative error of 1e-8, at shapes from 0.01 to 100,000.
_NODES, _WEIGHTS = scipy.special.roots_laguerre(20)


class Tails(NamedTuple):
    """The log CDF and the log survival function."""

    below: tf.Tensor
    above: tf.Tensor

    def swapped(self, where: tf.Tensor | bool = True) -> "Tails":
        below, above = self
        return Tails(tf.where(where, above, below), tf.where(where, below, above))

    def outside(self, is_under: tf.Tensor | bool, is_over: tf.Tensor | bool = False) -> "Tails":
        """With exact values where the point is under or over the support."""
        none, whole = (tf.constant(each, tf.float64) for each in (IMPOSSIBLE, 0))
        below = tf.where(is_under, none, tf.where(is_over, whole, self.below))
        return Tails(below, tf.where(is_under, whole, tf.where(is_over, none, self.above)))


def log1mexp(x: tf.Tensor) -> tf.Tensor:
    """log(1 - exp(x)) for a negative x, with a finite gradient in both branches."""
    near = tf.clip_by_value(x, -1, -np.finfo(x.dtype.name).tiny)
    far = tf.math.log1p(-tf.exp(tf.minimum(x, -1)))
    return tf.where(x > -1, tf.math.log(-tf.math.expm1(near)), far)


def from_above(log_survival: tf.Tensor) -> Tails:
    return Tails(log1mexp(log_survival), log_survival)


def positive(x: tf.Tensor, tails: Callable[[tf.Tensor], Tails]) -> Tails:
    """The tails of a positive variable at any x. `tails` sees only positive values."""
    return tails(tf.where(x > 0, x, tf.ones_like(x))).outside(x <= 0)


def symmetric(z: tf.Tensor, of_size: Callable[[tf.Tensor], Tails]) -> Tails:
    """The tails of a variable that is symmetric about 0, from those of its absolute value."""
    size = tf.where(z < 0, -z, z) + 1e-12  # The slope of tf.abs at 0 is 0.
    return from_above(of_size(size).above - math.log(2)).swapped(z < 0)


def log_ndtr(z: tf.Tensor) -> tf.Tensor:
    return tfp.distributions.Normal(tf.zeros((), z.dtype), 1).log_cdf(z)


def normal(z: tf.Tensor) -> Tails:
    return Tails(log_ndtr(z), log_ndtr(-z))


def log_normal_mass(low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
    """The log probability of an interval under the standard normal. Its ends may be infinite."""
    is_right = low > -high
    near = tf.minimum(tf.where(is_right, -low, high), 40)
    far = tf.maximum(tf.where(is_right, -high, low), tf.minimum(near, 0) - 40)
    return (whole := log_ndtr(near)) + log1mexp(log_ndtr(far) - whole)


def logistic(z: tf.Tensor) -> Tails:
    return Tails(tf.math.log_sigmoid(z), tf.math.log_sigmoid(-z))


def of_log_hazard(log_hazard: tf.Tensor) -> Tails:
    """The tails where the cumulative hazard has this log."""
    above = -tf.exp(tf.minimum(log_hazard, 690))
    return Tails(tf.where(log_hazard < -40, log_hazard, log1mexp(above)), above)


def gamma(shape: tf.Tensor, x: tf.Tensor) -> Tails:
    """The logs of the regularised incomplete gamma functions, at a positive x."""
    is_low = x < shape + 1
    # The density of log x is integrated outwards. Downwards that is done for the next shape, whose
    # density falls fast enough, and P(a, x) = P(a + 1, x) + x^a exp(-x) / Γ(a + 1).
    power, sign = tf.where(is_low, -shape - 1, shape), 1 - 2 * tf.cast(is_low, x.dtype)

    def log_ratio(t: tf.Tensor) -> tf.Tensor:
        return _last(power) * t - _last(x) * tf.math.expm1(_last(sign) * t)

    area = _integral(log_ratio, sign * x - power, x)
    factor = tf.where(is_low, (1 + x * area) / shape, area)
    log_density = shape * tf.math.log(x) - x - tf.math.lgamma(shape)
    return from_above(log_density + tf.math.log(factor)).swapped(is_low)


def beta(a: tf.Tensor, b: tf.Tensor, logit: tf.Tensor) -> Tails:
    """The logs of the regularised incomplete beta function and its complement, at a logit of x."""
    log_beta = tf.math.lgamma(a) + tf.math.lgamma(b) - tf.math.lgamma(a + b)
    is_low = logit < tf.math.log((a + 1) / (b + 1))
    a, b, logit = tf.where(is_low, a, b), tf.where(is_low, b, a), tf.where(is_low, logit, -logit)
    x, rest, total = tf.sigmoid(logit), tf.sigmoid(-logit), a + b + 1

    def log_ratio(t: tf.Tensor) -> tf.Tensor:  # As for the gamma, with a + 1 in place of a.
        return -_last(a + 1) * t - _last(total) * tf.math.log1p(_last(x) * tf.math.expm1(-t))

    area = _integral(log_ratio, (a + 1) * rest - b * x, total * x * rest)
    log_density = a * tf.math.log_sigmoid(logit) + b * tf.math.log_sigmoid(-logit) - log_beta
    return from_above(log_density + tf.math.log((1 + (a + b) * x * area) / a)).swapped(is_low)


def _integral(log_ratio: Callable, slope: tf.Tensor, curvature: tf.Tensor) -> tf.Tensor:
    """The integral of exp(log_ratio(t)) over t > 0, by Gauss-Laguerre quadrature.

    `log_ratio` is concave, and falls from 0 with this slope and curvature.
    """
    scale = tf.stop_gradient(1 / (3 * slope + 4 * tf.sqrt(curvature)))
    terms = tf.exp(log_ratio(_last(scale) * _NODES) + (_NODES + np.log(_WEIGHTS)))
    return scale * tf.reduce_sum(terms, -1)


def _last(x: tf.Tensor) -> tf.Tensor:
    return tf.expand_dims(x, -1)

"""Quantiles of a mixture over draws of any family of numbers, as graph code."""

import tensorflow as tf

from tfbayes.annotations import Distribution
from tfbayes.likelihoods.families.family import COUNT, REAL, Support

# Bisection on a log scale, between about 1e-15 and 1e15, to a relative error of 1e-7.
_REACH, _STEPS = 35.0, 30


def mixture_quantile(each: Distribution, support: Support, level: float) -> tf.Tensor:
    """The `level` quantile of an equal mixture, whose parts lie along the first batch axis."""

    def value(place: tf.Tensor) -> tf.Tensor:
        if support is REAL:
            return tf.sign(place) * tf.exp(2 * tf.abs(place) - _REACH)
        return tf.floor(tf.exp(place)) if support is COUNT else tf.exp(place)

    def halved(low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        middle = (low + high) / 2
        is_below = tf.reduce_mean(each.cdf(value(middle)), 0) < level
        return tf.where(is_below, middle, low), tf.where(is_below, high, middle)

    reach = tf.fill(each.batch_shape_tensor()[1:], tf.constant(_REACH, each.dtype))
    loose = (tf.TensorShape(None),) * 2
    ends = tf.while_loop(lambda *_: True, halved, (-reach, reach), loose, maximum_iterations=_STEPS)
    return value(ends[1])

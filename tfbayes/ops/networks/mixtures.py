"""Summaries of a mixture over draws of a network's outputs."""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp


def class_moments(logits: tf.Tensor, is_binary: bool) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The mean and variance of the probabilities, and the mean entropy.

    `logits` are [..., class, draw], or [..., draw] if binary. With the draws last, every op runs
    along a long axis.
    """
    if is_binary:
        probs = tf.sigmoid(logits)
        entropy = tf.nn.softplus(-tf.abs(logits)) + tf.abs(logits) * tf.sigmoid(-tf.abs(logits))
    else:
        logits -= tf.reduce_max(logits, -2, keepdims=True)
        odds = tf.exp(logits)
        total = tf.reduce_sum(odds, -2, keepdims=True)
        probs = odds / total
        entropy = tf.math.log(total[..., 0, :]) - tf.reduce_sum(probs * logits, -2)
    return *tf.nn.moments(probs, [-1]), tf.reduce_mean(entropy, -1)


def entropy_of(probs: tf.Tensor, is_binary: bool) -> tf.Tensor:
    if is_binary:
        return -tf.math.xlogy(probs, probs) - tf.math.xlog1py(1 - probs, -probs)
    return -tf.reduce_sum(tf.math.xlogy(probs, probs), -1)


def normal_quantile(means: tf.Tensor, sds: tf.Tensor, level: float) -> tf.Tensor:
    """The `level` quantile of an equal mixture of normals, which lie along the first axis."""
    each = means + sds * tf.math.ndtri(tf.constant(level, means.dtype))
    low, high = tf.reduce_min(each, 0), tf.reduce_max(each, 0)

    def excess(x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.math.erfc((means - x) / sds * 0.5**0.5), 0) / (2 * level) - 1

    # The tolerance is relative, to suit any units of y.
    eps = np.finfo(means.dtype.as_numpy_dtype).eps
    tolerance = eps * (tf.minimum(tf.abs(low), tf.abs(high)) + tf.reduce_min(sds, 0))
    return tfp.math.find_root_chandrupatla(excess, low, high, tolerance, eps).estimated_root

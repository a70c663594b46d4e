"""Underdamped Langevin steps without an acceptance test, on [chain, dim] tensors."""

from typing import NamedTuple

import tensorflow as tf


class Curvature(NamedTuple):
    """Running estimates of the Hessian, from the covariance of mini-batch gradients.

    Attributes:
        diagonal: The Hessian's diagonal.
        stiffest: The leading eigenvector of the Hessian in units of that diagonal, times its value.
    """

    diagonal: tf.Tensor
    stiffest: tf.Tensor


def learn_curvature(
    known: Curvature, gradient: tf.Tensor, floor: tf.Tensor, ratio: tf.Tensor, rates: list
) -> tuple[Curvature, tf.Tensor]:
    """Update the estimates with one gradient. Also returns each coordinate's conditional sd.

    The gradients' covariance is `ratio` times the Hessian, and `floor` is the prior's precision.
    The eigenvector follows Oja's rule.
    """
    diagonal = known.diagonal + rates[0] * (tf.square(gradient) / ratio - known.diagonal)
    scale = tf.math.rsqrt(diagonal + floor)
    white = scale * gradient
    along = tf.reduce_sum(white * tf.math.l2_normalize(known.stiffest, -1), -1, keepdims=True)
    stiffest = known.stiffest + rates[1] * (white * (along / ratio) - known.stiffest)
    return Curvature(diagonal, stiffest), scale


def drift(
    momentum: tf.Tensor, force: tf.Tensor, step: tf.Tensor, friction: tf.Tensor, noise: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The new momentum and the displacement, at unit mass. `friction` is the share lost a step.

    This order of kick, drift and noise (Leimkuhler and Matthews's BAOAB) leaves a Gaussian's
    positions exactly invariant at any stable step.
    """
    kicked = momentum + step * force
    refreshed = (1 - friction) * kicked + tf.sqrt(friction * (2 - friction)) * noise
    return refreshed, 0.5 * step * (kicked + refreshed)

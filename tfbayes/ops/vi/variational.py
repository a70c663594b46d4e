"""The variational loss and its gradient."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfbayes.ops import random
from tfbayes.ops.batch import check_one_per_point
from tfbayes.ops.mcmc.hamiltonian import ValueAndGradient
from tfbayes.ops.vi.families import MeanField, VariationalFamily


def loss_and_gradient(
    density: ValueAndGradient,
    family: VariationalFamily,
    parameters: tf.Tensor,
    noise: tf.Tensor,
    path_only: bool = False,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The negative ELBO, its gradient in the family's parameters, and whether both are finite.

    `path_only` drops the score term, whose mean is zero. The gradient then has no noise at all
    where q equals the target, but more of it where q is far too narrow.
    """
    with tf.GradientTape() as tape:
        tape.watch(parameters)
        points, weights = family.draw(parameters, noise)
        fixed = tf.stop_gradient(points)
        # The density brings its own gradient: taping around `vectorized_map` recompiles each call.
        with tape.stop_recording():
            log_target, slope = density(fixed)
        log_target += tf.reduce_sum(slope * (points - fixed), -1)
        log_q = family.log_prob(tf.stop_gradient(parameters) if path_only else parameters, points)
        loss = tf.reduce_sum(weights * (log_q - log_target))
    gradient = tf.convert_to_tensor(tape.gradient(loss, parameters))
    finite = tf.math.is_finite(loss + tf.reduce_sum(tf.square(gradient)))
    # One NaN would spoil an optimiser's moments for good.
    return loss, tf.where(finite, gradient, tf.zeros_like(gradient)), finite


def vi_step(
    log_prob: Callable[[tf.Tensor], tf.Tensor],
    loc: Any,
    log_scale: Any,
    optimizer: Any,
    *,
    seed: Any,
    num_draws: int = 1,
) -> tf.Tensor:
    """Move a Gaussian one optimiser step towards the unnormalised, batched `log_prob`.

    Args:
        loc: The means, a TensorFlow or Keras variable with the shape of one point.
        log_scale: The log standard deviations, a variable of the same shape.
        optimizer: A Keras optimiser. Inside a `tf.while_loop`, `build` it beforehand.

    Returns:
        The loss, E_q[log q - log_prob]. Where it is not finite, a zero gradient was applied.
    """
    shape = tuple(loc.shape)
    parameters = tf.concat([tf.reshape(loc, [-1]), tf.reshape(log_scale, [-1])], 0)
    family = MeanField(parameters.shape[0] // 2)

    def density(points: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(points)
            values = log_prob(tf.reshape(points, (num_draws, *shape)))
        return check_one_per_point(values, num_draws), tape.gradient(values, points)

    noise = random.normal([num_draws, family.dim], random.split(seed, 1)[0], parameters.dtype)
    loss, gradient, _ = loss_and_gradient(density, family, parameters, noise)
    optimizer.apply([tf.reshape(half, shape) for half in tf.split(gradient, 2)], [loc, log_scale])
    return loss

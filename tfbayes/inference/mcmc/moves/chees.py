"""HMC with one jittered trajectory length, learned by the ChEES criterion."""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from tfbayes.inference.mcmc.moves.move import Inputs, Move, Outputs
from tfbayes.ops import random
from tfbayes.ops.batch import select
from tfbayes.ops.mcmc import chees, delayed


def _log_uniforms(seed: tf.Tensor, steps: int, chains: int, dtype: tf.DType) -> tf.Tensor:
    return random.log_uniform([steps, chains], seed, dtype)


def _transition(step: Callable[..., tuple], given: Inputs) -> Outputs:
    settings, metric = given.settings, given.metric
    log_length, mean_square = tf.unstack(tf.reshape(given.length, [2]))
    length = tf.exp(log_length) * (0.5 + given.jitter)
    count = tf.math.ceil(length * tf.exp(-tf.reduce_mean(given.log_step)))
    count = tf.clip_by_value(count, 1.0, settings.max_steps)
    step_size = tf.minimum(tf.exp(given.log_step), length / count)
    new, report, end = step(
        given.density,
        metric,
        given.point,
        step_size,
        tf.cast(count, tf.int32),
        given.momentum,
        given.choice,
        given.gradient_only,
    )
    first, last = (metric.whiten(k.position - given.centre) for k in (given.point, end.point))
    slope = chees.length_gradient(first, last, end.momentum, report.acceptance_rate, length)
    # RMSprop on the log length, since the criterion's scale is unknown.
    slope = tf.clip_by_value(slope, -1e15, 1e15)
    square = tf.square(slope)
    mean_square = select(mean_square > 0, 0.9 * mean_square + 0.1 * square, square)
    change = settings.length_rate * slope * tf.math.rsqrt(mean_square + 1e-20)
    change = select(count < settings.max_steps, change, tf.minimum(change, 0))
    adapted = tf.reshape(tf.stack([log_length + change, mean_square]), [1, 2])
    return Outputs(new, report, adapted, {}, step_size, count)


MOVE = Move(_log_uniforms, partial(_transition, chees.step))
DELAYED = Move(_log_uniforms, partial(_transition, delayed.step))

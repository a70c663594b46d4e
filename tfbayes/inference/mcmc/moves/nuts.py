"""The No-U-Turn sampler, which chooses each trajectory's length by itself."""

import math

import tensorflow as tf

from tfbayes.inference.mcmc.moves.move import Inputs, Move, Outputs
from tfbayes.ops import random
from tfbayes.ops.mcmc import nuts


def _seeds(seed: tf.Tensor, steps: int, chains: int, dtype: tf.DType) -> tf.Tensor:
    return random.many_seeds(seed, steps)


def _transition(given: Inputs) -> Outputs:
    # Without jitter, an orbit whose period fits the step can hide its U-turn at every depth.
    step_size = tf.exp(given.log_step) * (0.8 + 0.2 * given.jitter)
    depth = tf.math.ceil(tf.math.log(given.settings.max_steps + 0.5) / math.log(2))
    new, report, depths = nuts.step(
        given.density,
        given.metric,
        given.point,
        step_size,
        tf.cast(depth, tf.int32),
        given.momentum,
        given.choice,
    )
    return Outputs(new, report, given.length, {"tree_depth": depths}, step_size)


MOVE = Move(_seeds, _transition)

"""HMC for trajectories that are too long for one draw. The schedule must set their length."""

import numpy as np
import tensorflow as tf

from tfbayes.inference.mcmc.moves.move import Inputs, Move, Outputs
from tfbayes.ops import random
from tfbayes.ops.batch import select
from tfbayes.ops.mcmc import persistent

# Warm-up has far to go and need not be exact, so it turns back only from an unstable step.
_WARM_UP_LEVEL = 1e-3


def first_memory(rng: np.random.Generator, chains: int, dim: int) -> np.ndarray:
    """Each chain's momentum and then its level, in one row."""
    return np.column_stack([rng.normal(size=(chains, dim)), rng.uniform(-1, 1, chains)])


def _uniforms(seed: tf.Tensor, steps: int, chains: int, dtype: tf.DType) -> tf.Tensor:
    return random.uniform([steps, chains], seed, dtype)


def _transition(given: Inputs) -> Outputs:
    assert given.memory is not None
    length, step_size = tf.exp(given.length[0, 0]), tf.exp(given.log_step)
    whole = length * tf.exp(-tf.reduce_mean(given.log_step))
    # The jitter must leave the longest piece within `max_steps`.
    share = tf.minimum(given.settings.max_steps / (1.5 * whole), 1)
    piece = share * (0.5 + given.jitter)
    count = tf.clip_by_value(tf.math.ceil(piece * whole), 1.0, given.settings.max_steps)
    step_size = tf.minimum(step_size, length * (0.5 + given.jitter) / count)
    memory = persistent.Memory(given.memory[:, :-1], given.memory[:, -1])
    memory = persistent.refreshed(memory, share, given.momentum, given.choice)
    if_tuning = memory._replace(level=_WARM_UP_LEVEL * tf.ones_like(memory.level))
    memory = select(given.settings.step_rate > 0, if_tuning, memory)
    steps = tf.cast(count, tf.int32)
    point, report, memory = persistent.step(
        given.density, given.metric, given.point, memory, step_size, steps, given.gradient_only
    )
    packed = tf.concat([memory.momentum, memory.level[:, None]], 1)
    return Outputs(point, report, given.length, {}, step_size, count, packed)


MOVE = Move(_uniforms, _transition)

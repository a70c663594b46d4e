"""HMC whose momentum outlasts a step, so that many short trajectories make a long one.

The partial refreshment is that of Horowitz (1991). A rejection turns the chain back, so the uniform
of the Metropolis test persists too, which gathers the rejections into runs (Neal, 2020).
"""

from typing import NamedTuple

import tensorflow as tf

from tfbayes.ops.batch import select
from tfbayes.ops.mcmc import hamiltonian
from tfbayes.ops.mcmc.hamiltonian import Point, Transition, ValueAndGradient
from tfbayes.ops.mcmc.metric import Metric


class Memory(NamedTuple):
    """A standard normal `momentum`, and a `level` that is uniform on (-1, 1), for each chain.

    The level's absolute value is the uniform of the Metropolis test.
    """

    momentum: tf.Tensor
    level: tf.Tensor


def refreshed(memory: Memory, share: tf.Tensor, normal: tf.Tensor, uniform: tf.Tensor) -> Memory:
    """Forget a `share` of the memory. With a share of 1, the next step is one of plain HMC."""
    kept = 1 - share
    momentum = kept * memory.momentum + tf.sqrt(1 - tf.square(kept)) * normal
    level = memory.level + 2 * share * uniform
    return Memory(momentum, select(level < 1, level, level - 2))


def step(
    density: ValueAndGradient,
    metric: Metric,
    point: Point,
    memory: Memory,
    step_size: tf.Tensor,
    num_steps: tf.Tensor,
    gradient_only: ValueAndGradient | None = None,
) -> tuple[Point, Transition, Memory]:
    """Go on along the trajectory for `num_steps`, or stay and turn back."""
    start = hamiltonian.launch(metric, point, memory.momentum)
    end = hamiltonian.trajectory(density, metric, start, step_size, num_steps, gradient_only)
    log_uniform = tf.math.log(tf.maximum(tf.abs(memory.level), 1e-30))
    new, report = hamiltonian.accept_or_reject(start, end, 0.0, log_uniform, num_steps)
    # The level is a share of the density, and the height that it stands for must not change.
    gain = start.energy - end.energy
    onward = Memory(end.momentum, tf.sign(memory.level) * tf.exp(log_uniform - gain))
    is_accepted = tf.math.is_finite(gain) & (log_uniform <= gain)
    return new, report, select(is_accepted, onward, Memory(-memory.momentum, memory.level))

"""HMC with one trajectory length for all chains, and the ChEES criterion that tunes it.

Hoffman, Radul and Sountsov (2021), "An adaptive MCMC scheme for setting trajectory lengths in
Hamiltonian Monte Carlo".
"""

import tensorflow as tf

from tfbayes.ops.batch import finite_or_zero
from tfbayes.ops.mcmc import hamiltonian
from tfbayes.ops.mcmc.hamiltonian import PhasePoint, Point, Transition, ValueAndGradient
from tfbayes.ops.mcmc.metric import Metric

_COST_POWER = 0.4


def step(
    density: ValueAndGradient,
    metric: Metric,
    point: Point,
    step_size: tf.Tensor,
    num_steps: tf.Tensor,
    momentum: tf.Tensor,
    log_uniform: tf.Tensor,
    gradient_only: ValueAndGradient | None = None,
) -> tuple[Point, Transition, PhasePoint]:
    """One HMC transition. Also returns the end of the trajectory, accepted or not."""
    start = hamiltonian.launch(metric, point, momentum)
    end = hamiltonian.trajectory(density, metric, start, step_size, num_steps, gradient_only)
    return *hamiltonian.accept_or_reject(start, end, 0.0, log_uniform, num_steps), end


def length_gradient(
    start: tf.Tensor, end: tf.Tensor, momentum: tf.Tensor, acceptance: tf.Tensor, length: tf.Tensor
) -> tf.Tensor:
    """The gradient of the ChEES criterion in the log trajectory length, averaged over chains.

    `start` and `end` are whitened and centred on the posterior's mean. The criterion is divided by
    a small power of the length, or the length would wander upwards where the criterion is flat.
    """
    change = tf.reduce_sum(tf.square(end) - tf.square(start), -1)
    rise = length * tf.reduce_sum(end * momentum, -1)
    slopes = acceptance * change * (rise - _COST_POWER / 4 * change)
    return tf.reduce_mean(finite_or_zero(slopes))


def harmonic_mean(acceptance: tf.Tensor) -> tf.Tensor:
    """The harmonic mean acceptance rate. Unlike the plain mean, it is low if any chain's is."""
    return 1 / tf.reduce_mean(tf.math.reciprocal(tf.maximum(acceptance, 1e-6)))

"""Delayed-rejection HMC: an unstable trajectory is repeated with a smaller step size.

The fine trajectory is accepted only if the usual steps also fail on the way back, which makes the
choice reversible. See Modi, Barnett and Carpenter (arXiv:2110.00610) on delayed rejection, and
Bou-Rabee, Carpenter, Kleppe and Liu (arXiv:2506.18746) on choosing steps by the energy error.
"""

import math

import tensorflow as tf

from tfbayes.ops.batch import invalid_to_minus_inf, select
from tfbayes.ops.mcmc import hamiltonian
from tfbayes.ops.mcmc.hamiltonian import PhasePoint, Point, Transition, ValueAndGradient
from tfbayes.ops.mcmc.metric import Metric

# A trajectory fails if its energy changes by more than this, either way.
TOLERANCE = 10.0
_FINER_BY = 4
_USUAL, _FINE, _BACK = range(3)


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
    """One transition. Also returns the end of the usual trajectory, whose acceptance it reports."""
    start = hamiltonian.launch(metric, point, momentum)

    # One loop runs all three trajectories, so that the density is compiled once.
    def run(stage: tf.Tensor, usual: PhasePoint, end: PhasePoint, _: PhasePoint) -> tuple:
        parts = 1 + (_FINER_BY - 1) * tf.cast(stage == _FINE, tf.int32)
        origin = select(stage == _BACK, end._replace(momentum=-end.momentum), start)
        size, count = step_size / tf.cast(parts, step_size.dtype), num_steps * parts
        new = hamiltonian.trajectory(density, metric, origin, size, count, gradient_only)
        usual = select(stage == _USUAL, new, usual)
        return stage + 1, usual, select(stage == _BACK, end, new), new

    def continues(stage: tf.Tensor, usual: PhasePoint, *_: PhasePoint) -> tf.Tensor:
        return (stage == _USUAL) | ((stage <= _BACK) & tf.reduce_any(_fails(start, usual)))

    stages, usual, fine, back = tf.while_loop(continues, run, (_USUAL, start, start, start))
    is_redone = _fails(start, usual)
    end = select(is_redone, fine, usual)
    never = tf.constant(-math.inf, step_size.dtype)
    correction = tf.where(is_redone & ~_fails(fine, back), never, tf.zeros_like(never))
    steps = num_steps * tf.where(stages > _FINE, 2 + _FINER_BY, 1)
    point, transition = hamiltonian.accept_or_reject(start, end, correction, log_uniform, steps)
    usual_rate = tf.exp(tf.minimum(invalid_to_minus_inf(start.energy - usual.energy), 0))
    return point, transition._replace(acceptance_rate=usual_rate), usual


def _fails(start: PhasePoint, end: PhasePoint) -> tf.Tensor:
    return invalid_to_minus_inf(-tf.abs(end.energy - start.energy)) < -TOLERANCE

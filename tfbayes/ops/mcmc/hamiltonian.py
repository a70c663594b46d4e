"""The leapfrog integrator, shared by the gradient moves. Momenta are in whitened coordinates."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.ops.batch import finite_or_zero, invalid_to_minus_inf, is_invalid
from tfbayes.ops.mcmc import metropolis
from tfbayes.ops.mcmc.metric import Metric

ValueAndGradient = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]

# An energy error past this is a divergence.
MAX_ENERGY_ERROR = 1000.0
# A stable trajectory's momentum grows by less: its norm has an sd under 1, in any dimension.
_MAX_STABLE_MOMENTUM_GAIN = 3.0


class Point(NamedTuple):
    position: tf.Tensor
    log_prob: tf.Tensor
    gradient: tf.Tensor


class PhasePoint(NamedTuple):
    """A point in phase space. `force` is the gradient in whitened coordinates."""

    point: Point
    momentum: tf.Tensor
    force: tf.Tensor

    @property
    def squared_speed(self) -> tf.Tensor:
        return tf.reduce_sum(tf.square(self.momentum), -1)

    @property
    def energy(self) -> tf.Tensor:
        return 0.5 * self.squared_speed - self.point.log_prob


class Transition(NamedTuple):
    """What one step reports for each chain. The names are ArviZ's, except `is_invalid`."""

    acceptance_rate: tf.Tensor
    diverging: tf.Tensor
    energy: tf.Tensor
    n_steps: tf.Tensor
    is_invalid: tf.Tensor


def launch(metric: Metric, point: Point, momentum: tf.Tensor) -> PhasePoint:
    return PhasePoint(point, momentum, metric.pull(point.gradient))


def leapfrog(
    density: ValueAndGradient, metric: Metric, phase: PhasePoint, step: tf.Tensor
) -> PhasePoint:
    """One leapfrog step. `step` is the signed step size, of shape [chains, 1]."""
    halfway = phase.momentum + 0.5 * step * phase.force
    position = phase.point.position + step * metric.push(halfway)
    log_prob, gradient = density(position)
    force = metric.pull(gradient)
    return PhasePoint(Point(position, log_prob, gradient), halfway + 0.5 * step * force, force)


def trajectory(
    density: ValueAndGradient,
    metric: Metric,
    start: PhasePoint,
    step_size: tf.Tensor,
    num_steps: tf.Tensor,
    gradient_only: ValueAndGradient | None,
) -> PhasePoint:
    """Take `num_steps` leapfrog steps, and return the end of the trajectory.

    With `gradient_only`, all steps but the last call that density and use only its gradient. The
    density is then compiled twice, and XLA drops the logs and gamma functions from those steps.
    """
    size = tf.expand_dims(step_size, 1)
    squared_size = tf.square(size)

    def evaluate(fn: ValueAndGradient, position: tf.Tensor) -> Point:
        log_prob, gradient = fn(position)
        # Any force that depends on the position alone leaves the target invariant.
        return Point(position, log_prob, finite_or_zero(gradient))

    # The loop follows the position's stride. The momentum is found once, from the impulse.
    def advance(count: tf.Tensor, last: tuple, stride: tf.Tensor, impulse: tf.Tensor) -> tuple:
        new = evaluate(gradient_only or density, last[0] + stride)
        stride += squared_size * metric.accelerate(new.gradient)
        return count + 1, new[: len(last)], stride, impulse + new.gradient

    halfway = start.momentum + 0.5 * size * start.force
    count, carried = (1, start.point[:1]) if gradient_only else (0, start.point[:])
    first = count, carried, size * metric.push(halfway), tf.zeros_like(start.force)
    _, last, stride, impulse = tf.while_loop(lambda count, *_: count < num_steps, advance, first)
    end = evaluate(density, last[0] + stride) if gradient_only else Point(*last)
    impulse += (0.5 if gradient_only else -0.5) * end.gradient
    return launch(metric, end, halfway + size * metric.pull(impulse))


def accept_or_reject(
    start: PhasePoint, end: PhasePoint, correction: Nest, log_uniform: tf.Tensor, steps: tf.Tensor
) -> tuple[Point, Transition]:
    """The Metropolis test at the end of a trajectory that took `steps` gradients."""
    old, new = (start.point, -start.energy), (end.point, -end.energy)
    (point, minus_energy), decision = metropolis.step(old, new, correction, log_uniform)
    diverging = invalid_to_minus_inf(new[1] - old[1]) < -MAX_ENERGY_ERROR
    # A NaN or +inf is the density's fault only if the trajectory did not diverge, and gain speed.
    before, after = (tf.sqrt(each.squared_speed) for each in (start, end))
    invalid = is_invalid(end.point.log_prob) & (after < before + _MAX_STABLE_MOMENTUM_GAIN)
    n_steps = tf.fill(invalid.shape, steps)
    return point, Transition(decision.probability, diverging, -minus_energy, n_steps, invalid)

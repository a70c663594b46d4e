"""The Kalman filter and smoother of one series, for a batch of models (Durbin and Koopman, 2012).

The batch is the last axis, so that a transition is one matrix product for all of it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfbayes.annotations import Nest


class System(NamedTuple):
    """A linear Gaussian state-space model, in float64.

    Attributes:
        kinds: For each step, which of the `transitions` and `roots` follow it.
        rows: Pairs of a unit vector and [state, batch], whose outer products join every transition.
        roots: [kind, state, source]: with `scales`, [source, batch], the root of the states' noise.
        drift: [state, batch], which is added at every step.
        observations: [step, component, state]. With `offsets`, they give what each adds to `y`.
        noise: The sd of the noise of `y`.
        first_mean: Of the first states, and `first_root` the root of their covariance.
    """

    kinds: Nest
    transitions: Nest
    rows: list[tuple[Nest, Nest]]
    roots: Nest
    scales: Nest
    drift: Nest
    observations: Nest
    offsets: Nest
    noise: Nest
    first_mean: Nest
    first_root: Nest


def _times(matrix: Nest, values: tf.Tensor) -> tf.Tensor:
    """The product along the first axis of `values`."""
    flat = tf.matmul(matrix, tf.reshape(values, [values.shape[0], -1]))
    return tf.reshape(flat, [matrix.shape[0], *values.shape[1:]])


def _forwards(system: System, transition: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Apply the transition to values of shape [state, any, batch]."""
    found = _times(transition, values)
    for unit, row in system.rows:
        found += unit[:, None, None] * tf.reduce_sum(row[:, None] * values, 0)
    return found


def _backwards(system: System, transition: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Apply its transpose."""
    found = _times(tf.transpose(transition), values)
    for unit, row in system.rows:
        found += row[:, None] * _times(unit[None], values)
    return found


def _on_both_sides(apply: Callable, system: System, transition: Nest, matrix: Nest) -> tf.Tensor:
    found = apply(system, transition, tf.transpose(apply(system, transition, matrix), [1, 0, 2]))
    # An explosive transition would magnify the rounding that makes it asymmetric.
    return (found + tf.transpose(found, [1, 0, 2])) / 2 if system.rows else found


def _loop(step: Callable, state: Nest, inputs: Nest, outputs: int, backwards: bool = False) -> Nest:
    """`step` maps a state and one step of the `inputs` to a state and that many outputs."""
    inputs = [*map(tf.convert_to_tensor, inputs)]
    count = inputs[0].shape[0]

    def advance(index: tf.Tensor, state: Nest, arrays: list) -> tuple:
        at = count - 1 - index if backwards else index
        state, found = step(state, *(tf.gather(each, at) for each in inputs))
        return index + 1, state, [k.write(at, v) for k, v in zip(arrays, found, strict=False)]

    first = 0, state, [tf.TensorArray(tf.float64, count) for _ in range(outputs)]
    _, state, arrays = tf.while_loop(
        lambda at, *_: at < count, advance, first, maximum_iterations=count
    )
    return state, [each.stack() for each in arrays]


def _filter(system: System, residuals: tf.Tensor, counts: Nest, keeps: bool) -> Nest:
    """Filter `residuals` [step, 1, batch], of which a step counts if its `counts` is 1."""
    transitions, variance = tf.convert_to_tensor(system.transitions), tf.square(system.noise)
    pairs = system.roots[:, :, None] * system.roots[:, None]
    added = tf.tensordot(pairs, tf.square(system.scales), 1)

    def step(
        state: Nest, residual: Nest, count: Nest, kind: Nest, reading: Nest, parts: Nest
    ) -> Nest:
        mean, covariance, total = state
        across = _times(reading, covariance)[0]
        spread = tf.matmul(reading, across)[0] + variance
        error, weight = residual - _times(reading, mean)[0], count / spread
        kept = (
            [error, weight, across, _times(parts, mean), _times(parts, covariance)] if keeps else []
        )
        gain, transition = (across * weight)[:, None], tf.gather(transitions, kind)
        mean = _forwards(system, transition, mean + gain * error) + system.drift[:, None]
        covariance = _on_both_sides(_forwards, system, transition, covariance - gain * across)
        total += count * tf.math.log(spread) + weight * tf.square(error[0])
        return (mean, covariance + tf.gather(added, kind), total), kept

    zeros = tf.zeros(variance.shape, tf.float64)
    covariance = (system.first_root @ system.first_root.T)[..., None]
    first = system.first_mean[:, None, None] + zeros, covariance + zeros, zeros
    readings = system.observations.sum(1, keepdims=True)
    inputs = residuals, counts, system.kinds, readings, system.observations
    return _loop(step, first, inputs, 5 * keeps)


def _residuals(system: System, y: Nest) -> tf.Tensor:
    return y[:, None, None] - tf.reduce_sum(system.offsets, 1, True)


def log_likelihood(system: System, y: Nest, counts: Nest) -> tf.Tensor:
    (_, _, total), _ = _filter(system, _residuals(system, y), counts, False)
    return -0.5 * (total + tf.reduce_sum(counts) * math.log(2 * math.pi))


def _smooth(system: System, residuals: Nest, counts: Nest, with_variances: bool) -> Nest:
    """By step: the components' means, and the smoothing error. With variances, theirs follow."""
    transitions, size = tf.convert_to_tensor(system.transitions), len(system.first_mean)
    kept = _filter(system, residuals, counts, True)[1]

    def step(state: Nest, kind: Nest, reading: Nest, *kept: Nest) -> Nest:
        error, weight, across, means, by_part = kept
        transition, reading = tf.gather(transitions, kind), reading[:, None]
        pull = _backwards(system, transition, state[0])[:, 0]
        smoothed = weight * (error[0] - tf.reduce_sum(across * pull, 0))
        pull += reading * smoothed
        found = [means[:, 0] + tf.reduce_sum(by_part * pull, 1), smoothed]
        if not with_variances:
            return [pull[:, None]], found
        later = _on_both_sides(_backwards, system, transition, state[1])
        reach = tf.reduce_sum(later * across, 1)
        precision = weight + tf.square(weight) * tf.reduce_sum(reach * across, 0)
        half = reading[:, None] * (precision * reading / 2 - weight * reach)
        information = later + half + tf.transpose(half, [1, 0, 2])
        known = tf.reduce_sum(tf.reduce_sum(information * across, 1) * across, 0)
        variance = tf.reduce_sum(reading * across, 0) - known
        return [pull[:, None], information], [*found, variance, precision]

    state = [tf.zeros([size, k, system.noise.shape[0]], tf.float64) for k in (1, size)]
    inputs = system.kinds, system.observations.sum(1), *kept
    return _loop(step, state[: 1 + with_variances], inputs, 2 + 2 * with_variances, True)[1]


def moments(system: System, y: Nest, counts: Nest) -> dict[str, tf.Tensor]:
    """As [batch, step]: the "mean" and "variance" of `y` without its noise, given all that counts.

    For a step that counts, "left out" is its log density given the others.
    """
    means, error, variance, precision = _smooth(system, _residuals(system, y), counts, True)
    left_out = 0.5 * (tf.math.log(precision / (2 * math.pi)) - tf.square(error) / precision)
    found = {"mean": tf.reduce_sum(means + system.offsets, 1), "variance": variance}
    return {name: tf.transpose(each) for name, each in (found | {"left out": left_out}).items()}


def draw(system: System, y: Nest, counts: Nest, start: Nest, noise: Nest) -> tf.Tensor:
    """A joint draw of the components, [batch, step, component], by the simulation smoother.

    `start`, [state, batch], and `noise`, [step, 1 + source, batch], are standard normal.
    """
    transitions, roots = map(tf.convert_to_tensor, (system.transitions, system.roots))

    def step(state: tf.Tensor, kind: Nest, parts: Nest, own: Nest) -> Nest:
        moved = _forwards(system, tf.gather(transitions, kind), state[:, None])[:, 0]
        moved += tf.matmul(tf.gather(roots, kind), system.scales * own[1:])
        return moved, [tf.matmul(parts, state)]

    inputs = system.kinds, system.observations, noise
    drawn = _loop(step, tf.matmul(system.first_root, start), inputs, 1)[1][0]
    made = tf.reduce_sum(drawn, 1, True) + system.noise * noise[:, :1]
    means = _smooth(system, _residuals(system, y) - made, counts, False)[0]
    return tf.transpose(drawn + means + system.offsets, [2, 0, 1])

"""Stateless noise.

The generator is always named, because XLA's default is several times slower. Noise is drawn in
float32, which is faster still and finer than any Monte Carlo error.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf


def split(seed: Any, count: int = 2) -> list[tf.Tensor]:
    """Independent seeds from a pair. An int becomes a pair, since TFP's int seeds are stateful."""
    seed = tf.cast(seed, tf.int32)
    if seed.shape.rank == 0:
        seed = tf.stack([0, seed])
    return tf.unstack(many_seeds(seed, count), count)


def many_seeds(seed: tf.Tensor, count: int) -> tf.Tensor:
    return _philox(tf.raw_ops.StatelessRandomUniformFullIntV2, [count, 2], seed, tf.int32)


def _philox(
    op: Callable[..., tf.Tensor], shape: Any, seed: tf.Tensor, dtype: tf.DType
) -> tf.Tensor:
    """The seed is the key itself. `tf.random` would first scramble it, in dozens of ops."""
    key = tf.bitcast(tf.reshape(tf.cast(seed, tf.int32), [1, 2]), tf.uint64)
    shape, algorithm = tf.convert_to_tensor(shape, tf.int32), tf.random.Algorithm.PHILOX.value
    return op(shape=shape, key=key, counter=np.zeros(2, np.uint64), alg=algorithm, dtype=dtype)


def normal(shape: Sequence[int] | tf.Tensor, seed: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(_philox(tf.raw_ops.StatelessRandomNormalV2, shape, seed, tf.float32), dtype)


def many_normals(shape: list[int], seed: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Standard normals by Box-Muller, which beats TensorFlow's kernel on a large array."""
    size = math.prod(shape)
    for_radius, for_angle = tf.unstack(uniform([2, -(-size // 2)], seed, tf.float32))
    radius, angle = tf.sqrt(-2 * tf.math.log(for_radius)), 2 * math.pi * for_angle
    draws = tf.concat([radius * tf.cos(angle), radius * tf.sin(angle)], 0)
    return tf.cast(tf.reshape(draws[:size], shape), dtype)


def uniform(shape: Sequence[int] | tf.Tensor, seed: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Uniform on (0, 1]: an exact 0 would accept a point of no density."""
    return tf.cast(1 - _philox(tf.raw_ops.StatelessRandomUniformV2, shape, seed, tf.float32), dtype)


def log_uniform(shape: Sequence[int] | tf.Tensor, seed: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(tf.math.log(uniform(shape, seed, tf.float32)), dtype)


class Noise:
    """One seed's random numbers in float64, for a step that needs many arrays of them in turn."""

    def __init__(self, seed: tf.Tensor) -> None:
        self._seed, self._count = seed, 0

    def seed(self) -> tf.Tensor:
        self._count += 1
        return self._seed + tf.constant([0, self._count])

    def normal(self, *shape: int) -> tf.Tensor:
        return normal(shape, self.seed(), tf.float64)

    def uniform(self, *shape: int) -> tf.Tensor:
        return uniform(shape, self.seed(), tf.float64)

    def gamma(self, shapes: tf.Tensor) -> tf.Tensor:
        return tf.random.stateless_gamma(shapes.shape, self.seed(), shapes, dtype=tf.float64)

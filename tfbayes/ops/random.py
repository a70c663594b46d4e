"""Stateless noise.

The generator is always named, because XLA's default is several times slower. Noise is drawn in
float32, which is faster still and finer than any Monte Carlo error.
"""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf


def split(seed: Any, count: int = 2) -> list[tf.Tensor]:
    """Independent seeds from a pair. An int becomes a pair, since TFP's int seeds are stateful."""
    seed = tf.cast(seed, tf.int32)
    if seed.shape.rank == 0:
        seed = tf.stack([0, seed])
    return tf.unstack(tf.random.split(seed, count, alg="philox"), count)


def normal(shape: Sequence[int] | tf.Tensor, seed: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(tf.random.stateless_normal(shape, seed, alg="philox"), dtype)


def many_normals(shape: list[int], seed: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Standard normals by Box-Muller, which beats TensorFlow's kernel on a large array."""
    size = math.prod(shape)
    for_radius, for_angle = tf.unstack(uniform([2, -(-size // 2)], seed, tf.float32))
    radius, angle = tf.sqrt(-2 * tf.math.log(for_radius)), 2 * math.pi * for_angle
    draws = tf.concat([radius * tf.cos(angle), radius * tf.sin(angle)], 0)
    return tf.cast(tf.reshape(draws[:size], shape), dtype)


def uniform(shape: Sequence[int] | tf.Tensor, seed: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Uniform on (0, 1]: an exact 0 would accept a point of no density."""
    return tf.cast(1.0 - tf.random.stateless_uniform(shape, seed, alg="philox"), dtype)


def log_uniform(shape: Sequence[int] | tf.Tensor, seed: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(tf.math.log(uniform(shape, seed, tf.float32)), dtype)

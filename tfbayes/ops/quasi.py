"""Randomised low-discrepancy points, for quasi-Monte Carlo."""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution
from tfbayes.errors import ModelError

tfd = tfp.distributions

MAX_DIM = 21_200
_BITS = 31


def shifted_sobol(
    dim: int, count: int, block: tf.Tensor, num_blocks: int, replicates: int, seed: tf.Tensor
) -> tf.Tensor:
    """One block of a Sobol sequence under independent digital shifts: [replicates * count, dim]."""
    # TensorFlow leaves out the sequence's first point, so start at a later, aligned stretch.
    first = 1 << (count * num_blocks - 1).bit_length()
    points = tf.math.sobol_sample(dim, count, first - 1 + block * count, tf.float64)
    shifts = tf.random.stateless_uniform([replicates, 1, dim], seed, 0, 2**_BITS, tf.int64)
    digits = tf.bitwise.bitwise_xor(tf.cast(points * 2**_BITS, tf.int64), shifts)
    return tf.reshape((tf.cast(digits, tf.float64) + 0.5) / 2**_BITS, [-1, dim])


def from_unit_cube(distribution: Distribution, cube: tf.Tensor) -> tf.Tensor:
    """Map uniform points, shaped like draws of `distribution`, to draws of it."""
    if isinstance(distribution, tfd.Independent | tfd.Sample):
        return from_unit_cube(distribution.distribution, cube)
    if isinstance(distribution, tfd.TransformedDistribution) and distribution.event_shape.rank:
        base = distribution.distribution
        cube = tf.reshape(cube, [-1, *distribution.batch_shape, *base.event_shape])
        return distribution.bijector.forward(from_unit_cube(base, cube))
    try:
        dtype = distribution.dtype
        below_one = 1 - np.finfo(dtype.as_numpy_dtype).epsneg
        return distribution.quantile(tf.minimum(tf.cast(cube, dtype), below_one))
    except (NotImplementedError, ValueError) as error:
        raise ModelError(
            f"quasi=True needs quantiles, which a {type(distribution).__name__} lacks. Leave quasi "
            "out, or use another distribution."
        ) from error

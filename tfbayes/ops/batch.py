"""Operations on batches of points and of their log densities."""

import math

import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.errors import ModelError


def select(mask: tf.Tensor, chosen: Nest, other: Nest) -> Nest:
    """Pick whole batch members from two nests. `mask` covers the leading axes."""

    def pick(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        trailing = (tf.newaxis,) * (first.shape.rank - mask.shape.rank)
        return tf.where(mask[(..., *trailing)] if trailing else mask, first, second)

    return tf.nest.map_structure(pick, chosen, other)


def sum_trailing(values: tf.Tensor, batch_rank: int = 1) -> tf.Tensor:
    return tf.reduce_sum(values, list(range(batch_rank, values.shape.rank)))


def is_invalid(log_prob: tf.Tensor) -> tf.Tensor:
    """Where a log density is NaN or +inf. -inf is valid: the point is outside the support."""
    # Not `~(x < inf)`: a plain graph rewrites that to `x >= inf`, which is false for NaN.
    return tf.math.is_nan(log_prob) | (log_prob == math.inf)


def invalid_to_minus_inf(log_prob: tf.Tensor) -> tf.Tensor:
    """Replace NaN and +inf by -inf, so that such a point is never kept."""
    return tf.where(is_invalid(log_prob), tf.constant(-math.inf, log_prob.dtype), log_prob)


def check_one_per_point(log_prob: tf.Tensor, count: int) -> tf.Tensor:
    if not log_prob.shape.is_compatible_with([count]):
        raise ModelError(
            f"log_prob returned shape {log_prob.shape} for a batch of {count} points. It must "
            "return one value for each: sum over the other axes only."
        )
    return log_prob

"""Operations on batches of points and of their log densities."""

import math

import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.errors import ModelError

# A choice among arrays of one shape is quicker than one that broadcasts, up to this size.
_MOST_FILLED = 2**13


def select(mask: tf.Tensor, chosen: Nest, other: Nest) -> Nest:
    """Pick whole batch members from two nests. `mask` covers the leading axes."""

    def pick(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        is_alike = first.shape.is_fully_defined() and first.shape == second.shape
        if is_alike and mask.shape in ((), first.shape[:1], first.shape):
            return tf.raw_ops.Select(condition=mask, x=first, y=second)  # It takes half as long.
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
    return select(log_prob < math.inf, log_prob, _full_like(log_prob, -math.inf))


def finite_or_zero(values: tf.Tensor) -> tf.Tensor:
    return select(tf.math.is_finite(values), values, _full_like(values, 0.0))


def _full_like(values: tf.Tensor, number: float) -> tf.Tensor:
    """A constant that broadcasts to `values`: of their whole shape, if they are few."""
    is_small = (values.shape.num_elements() or math.inf) <= _MOST_FILLED
    return tf.constant(number, values.dtype, values.shape if is_small else ())


def check_one_per_point(log_prob: tf.Tensor, count: int) -> tf.Tensor:
    if not log_prob.shape.is_compatible_with([count]):
        raise ModelError(
            f"log_prob returned shape {log_prob.shape} for a batch of {count} points. It must "
            "return one value for each: sum over the other axes only."
        )
    return log_prob

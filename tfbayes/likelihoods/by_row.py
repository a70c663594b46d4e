"""Lining the distribution that a likelihood returns up with the rows of `y`."""

import math

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution
from tfbayes.errors import ModelError
from tfbayes.likelihoods.bounds import log_prob_inside

tfd = tfp.distributions


def by_row(distribution: Distribution, num_rows: int, row_shape: tuple[int, ...]) -> Distribution:
    """`distribution` with the rows as its first batch axis, each a value of `row_shape`'s size.

    Anything else is refused: a mean of shape (n, 1) against a `y` of shape (n,) would otherwise
    broadcast to (n, n) without a word.
    """
    if not isinstance(distribution, tfd.Distribution):
        raise ModelError(
            "likelihood(params, x) must return the TFP distribution of y, such as "
            f"tfd.Normal(mean, scale), not {type(distribution).__name__}."
        )
    require_known_shape(distribution, "The likelihood")
    while isinstance(distribution, tfd.Independent):
        distribution = distribution.distribution
    if isinstance(distribution, tfd.Sample) and distribution.batch_shape == ():
        repeats = tuple(np.atleast_1d(tf.get_static_value(distribution.sample_shape)))
        if repeats == (num_rows,):
            distribution = distribution.distribution
    batch, event = tuple(distribution.batch_shape), tuple(distribution.event_shape)
    if batch[:1] == (num_rows,) and math.prod(batch[1:] + event) == math.prod(row_shape):
        return distribution
    if batch + event == row_shape or math.prod(batch + event) == math.prod(row_shape) == 1:
        return tfd.BatchBroadcast(distribution, to_shape=(num_rows, *batch))
    raise ModelError(
        f"The likelihood has batch shape {batch} and event shape {event}, but y has shape "
        f"{(num_rows, *row_shape)}. It needs one batch member for each row. Look for a column of "
        "shape (n, 1) added to a vector of shape (n,)."
    )


def require_known_shape(distribution: Distribution, what: str) -> None:
    if None in (distribution.batch_shape.rank, distribution.event_shape.rank):
        raise ModelError(
            f"{what} is a {type(distribution).__name__} distribution that does not state its "
            "shape. Write its log density in a Target."
        )


def row_log_prob(distribution: Distribution, y: tf.Tensor, has_gaps: bool = False) -> tf.Tensor:
    """The log likelihood of each row, for a distribution from `by_row`.

    With `has_gaps`, a NaN in `y` is a value that was not observed, and counts for nothing.
    """
    y = tf.reshape(y, (*distribution.batch_shape, *distribution.event_shape))
    if has_gaps:
        gaps = tf.math.is_nan(y)
        # Any value in the support will do. NaN would reach the gradient.
        y = tf.where(gaps, tf.ones_like(y), y)
    log_prob = log_prob_inside(distribution, tf.cast(y, distribution.dtype))
    if has_gaps:
        gaps = tf.reduce_any(gaps, tf.range(log_prob.shape.rank, y.shape.rank))
        log_prob = tf.where(gaps, tf.zeros_like(log_prob), log_prob)
    return tf.reduce_sum(log_prob, list(range(1, log_prob.shape.rank)))


def unwrapped(distribution: Distribution) -> Distribution:
    """The user's own distribution, for one from `by_row`."""
    while isinstance(distribution, tfd.BatchBroadcast):
        distribution = distribution.distribution
    return distribution

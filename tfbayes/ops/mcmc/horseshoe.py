"""Updates of the scales of a regularised horseshoe (Piironen and Vehtari, 2017), by chain.

Given its coefficient, a small local scale stays small for hundreds of steps. So `flip` and `swap`
move local scales with the coefficients integrated out, and `given_coefficients` only stirs them.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.ops import wide_regression as wide
from tfbayes.ops.batch import select
from tfbayes.ops.random import Noise

# Large scales are proposed from a Pareto of this index, whose tail is heavier than the prior's.
_PARETO = 0.5
# A sweep calls a scale large if the prior expects about so many to be larger.
_FEWEST_LARGE, _MOST_LARGE = 2.0, 16.0
_STIRRING_STEP = 3.0


def variances(local: Nest, overall: Nest, slab_variance: Nest) -> tf.Tensor:
    """Of each coefficient. The local scales have one more axis than the others."""
    square = tf.square(local * overall[..., None])
    return square / (1 + square / slab_variance[..., None])


def log_half_cauchy(scale: tf.Tensor) -> tf.Tensor:
    return math.log(2 / math.pi) - tf.math.log1p(tf.square(scale))


def flip(
    rows: wide.Rows, covariance: tf.Tensor, local: tf.Tensor, variance_of: Callable, noise: Noise
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Offer each small scale in turn a large value, and each large one a small value.

    Few offers are accepted, so all are judged at once, and again only after each that is. Returns
    the scales, the response's new `covariance`, and its inverse.
    """
    count, size = local.shape
    expected = _FEWEST_LARGE * (_MOST_LARGE / _FEWEST_LARGE) ** noise.uniform()
    small_share = 1 - tf.minimum(expected / size, 0.5)
    limit, shares = tf.tan(math.pi / 2 * small_share), noise.uniform(count, size)
    is_large = local > limit
    rising = limit * tf.exp(-tf.math.log(shares) / _PARETO)
    offers = select(is_large, tf.tan(math.pi / 2 * small_share * shares), rising)
    large = select(is_large, local, rising)
    log_pareto = tf.math.log(_PARETO / limit) - (1 + _PARETO) * tf.math.log(large / limit)
    log_odds = log_half_cauchy(large) - log_pareto - tf.math.log(small_share)
    needed = 2 * (tf.math.log(noise.uniform(count, size)) + select(is_large, log_odds, -log_odds))
    changes, places = variance_of(offers) - variance_of(local), tf.range(size)
    countdown = tf.cast(size - places, tf.float32)

    def next_accepted(done: tf.Tensor, lengths: tf.Tensor, pulls: tf.Tensor) -> tf.Tensor:
        growth = 1 + changes * lengths
        is_accepted = changes * tf.square(pulls) / growth - tf.math.log(growth) > needed
        is_next = tf.cast(is_accepted & (places > done[:, None]), tf.float32)
        return size - tf.cast(tf.reduce_max(is_next * countdown, 1), tf.int32)

    def accept(at: tf.Tensor, taken: tf.Tensor, covariance: tf.Tensor, *others: tf.Tensor) -> tuple:
        own = tf.one_hot(at, size, dtype=local.dtype)  # All 0 for a chain that has finished.
        column = wide.column(rows.shrunk, tf.minimum(at, size - 1))
        change = tf.reduce_sum(own * changes, 1)
        covariance += tf.matmul((change[:, None] * column)[..., None], column[:, None])
        inverse, *sums = wide.with_variance(rows, others, column, change)
        return next_accepted(at, *sums), taken + own, covariance, inverse, *sums

    sums = wide.column_sums(rows, inverse := wide.inverse_of(covariance))
    first = next_accepted(-tf.ones(count, tf.int32), *sums), 0 * local, covariance, inverse, *sums
    _, taken, *matrices, _, _ = tf.while_loop(
        lambda at, *_: tf.reduce_min(at) < size, accept, first
    )
    return select(taken > 0, offers, local), *matrices


def likeness(correlations: Nest) -> Nest:
    """How readily two columns swap their scales."""
    squares = correlations * correlations
    ratios = squares / (1.02 - squares)
    return ratios * ratios + 1e-9


def likeness_totals(directions: np.ndarray) -> np.ndarray:
    """For each of the unit columns, the sum of its likeness to the others."""
    parts = np.array_split(directions, -(-directions.shape[1] // 256), 1)
    totals = np.concatenate([likeness(each.T @ directions).sum(1) for each in parts])
    return np.maximum(totals - likeness(np.square(directions).sum(0)), 1e-9)


def swap(
    rows: wide.Rows,
    local: tf.Tensor,
    variance: tf.Tensor,
    covariance: tf.Tensor,
    directions: tf.Tensor,
    totals: tf.Tensor,
    noise: Noise,
) -> list[tf.Tensor]:
    """Offer a large scale to a column like its own, in exchange for that one's.

    Returns the local scales and the response's covariance.
    """
    (count, size), pick = local.shape, lambda k, at: tf.gather(k, at, batch_dims=1)[:, None]
    one = _choose(variance, noise)
    first = tf.one_hot(one, size, dtype=local.dtype)
    other = _choose(likeness(wide.column(directions, one) @ directions) * (1 - first), noise)
    signs = first - tf.one_hot(other, size, dtype=local.dtype)
    own, its = pick(variance, one), pick(variance, other)
    gaining, losing = (wide.outer(wide.column(rows.shrunk, at)) for at in (other, one))
    moved = covariance + (own - its)[..., None] * (gaining - losing)
    exchanged = tf.where(
        signs == 0, local, tf.where(signs > 0, pick(local, other), pick(local, one))
    )
    new, old = (wide.log_density(wide.factor(each), rows.response) for each in (moved, covariance))
    ours, theirs = (tf.gather(totals, at)[:, None] for at in (one, other))
    back = tf.math.log((its / ours + own / theirs) / (own / ours + its / theirs))[:, 0]
    is_accepted = tf.math.log(noise.uniform(count)) < new - old + back
    return select(is_accepted, [exchanged, moved], [local, covariance])


def _choose(weights: tf.Tensor, noise: Noise) -> tf.Tensor:
    sums = tf.cumsum(weights, 1)
    return tf.searchsorted(sums, sums[:, -1:] * noise.uniform(sums.shape[0], 1))[:, 0]


def log_normal(coefficients: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
    return -0.5 * (tf.square(coefficients) / variance + tf.math.log(variance))


def given_coefficients(
    coefficients: tf.Tensor, local: tf.Tensor, variance_of: Callable, noise: Noise
) -> tf.Tensor:
    """A step of a random walk for the log of every local scale."""

    def log_density(scale: tf.Tensor) -> tf.Tensor:
        return log_normal(coefficients, variance_of(scale)) + log_half_cauchy(scale)

    steps = _STIRRING_STEP * (2 * noise.uniform(*local.shape) - 1)
    gain = log_density(offers := local * tf.exp(steps)) - log_density(local) + steps
    return select(tf.math.log(noise.uniform(*local.shape)) < gain, offers, local)

"""Counts without their zeros, and distributions with point masses where they had none."""

from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution
from tfbayes.likelihoods.distributions.base import Tailed
from tfbayes.likelihoods.special import IMPOSSIBLE, Tails, log1mexp
from tfbayes.likelihoods.tails import tails_of

tfd = tfp.distributions


def log_zero(log_mean: tf.Tensor, shape: tf.Tensor | None = None) -> tf.Tensor:
    """The log probability of 0 under a Poisson or, with a `shape`, a negative binomial."""
    if shape is None:
        return -tf.exp(log_mean)
    return -shape * tf.nn.softplus(log_mean - tf.math.log(shape))


class PositiveCounts(Tailed):
    """A Poisson or, with a `shape`, a negative binomial, given that the count is not 0."""

    def __init__(self, counts: Distribution, log_mean: tf.Tensor, shape: Any = None) -> None:
        self.distribution, self._log_mean = counts, log_mean
        self._shape = None if shape is None else tf.convert_to_tensor(shape, log_mean.dtype)
        super().__init__(log_mean, *([] if shape is None else [self._shape]))

    def _log_zero(self, dtype: tf.DType) -> tf.Tensor:
        return log_zero(*(tf.cast(each, dtype) for each in self._parts))

    def _log_prob(self, y: tf.Tensor) -> tf.Tensor:
        return self.distribution.log_prob(y) - log1mexp(self._log_zero(self.dtype))

    def log_tails(self, y: tf.Tensor, is_strict: tf.Tensor | bool) -> Tails:
        below, above = tails_of(self.distribution, y, is_strict)
        zero = self._log_zero(tf.float64)
        above -= log1mexp(zero)
        below += log1mexp(zero - below) - log1mexp(zero)
        below = tf.where(above < -1, log1mexp(above), below)
        return Tails(below, above).outside(tf.where(is_strict, y <= 1, y < 1))

    def _mean(self) -> tf.Tensor:
        return tf.exp(self._log_mean - log1mexp(self._log_zero(self.dtype)))

    def _variance(self) -> tf.Tensor:
        growth = 1 if self._shape is None else 1 + 1 / self._shape
        return self._mean() * tf.maximum(1 + growth * tf.exp(self._log_mean) - self._mean(), 0)

    def _sample_n(self, n: tf.Tensor, seed: Any = None) -> tf.Tensor:
        """As events in a unit of time: when the first comes, and how many follow it."""
        first, second, third = tfp.random.split_seed(seed, 3)
        hazard = -tf.math.log1p(self._uniform(n, first) * tf.math.expm1(self._log_zero(self.dtype)))
        mean = tf.exp(self._log_mean)
        if self._shape is None:
            rest = mean - hazard
        else:
            spent = self._shape * tf.math.expm1(hazard / self._shape)
            rest = tfd.Gamma(self._shape + 1, self._shape + spent).sample(seed=second)
            rest *= mean - spent
        return 1 + tfd.Poisson(tf.maximum(rest, 1e-30)).sample(seed=third)


class Hurdle(Tailed):
    """Each of some values with its share, and otherwise a distribution that never takes them.

    Args:
        inside: Any value that `distribution` does take.
    """

    def __init__(
        self, distribution: Distribution, shares: dict[float, Any], inside: float, support: Any
    ) -> None:
        self.distribution, self._inside = distribution, inside
        self.atoms, self.stated_support = tuple(shares), support
        self._shares = {k: tf.convert_to_tensor(v, distribution.dtype) for k, v in shares.items()}
        self._rest = 1 - sum(self._shares.values())
        zeros = tf.zeros(distribution.batch_shape_tensor(), distribution.dtype)
        super().__init__(tf.ensure_shape(zeros, distribution.batch_shape), self._rest)

    def _log_prob(self, y: tf.Tensor) -> tf.Tensor:
        share, inside = self._rest, y
        for value, own in self._shares.items():
            share = tf.where(y == value, own, share)
            inside = tf.where(y == value, tf.constant(self._inside, y.dtype), inside)
        others = self.distribution.log_prob(inside)
        return tf.math.log(share) + tf.where(y == inside, others, tf.zeros((), y.dtype))

    def log_tails(self, y: tf.Tensor, is_strict: tf.Tensor | bool) -> Tails:
        def log(share: tf.Tensor) -> tf.Tensor:
            return tf.math.log(tf.maximum(tf.cast(share, tf.float64), 1e-300))

        below, above = (k + log(self._rest) for k in tails_of(self.distribution, y, is_strict))
        none = tf.constant(IMPOSSIBLE, tf.float64)
        for value, share in self._shares.items():
            is_above = tf.where(is_strict, y <= value, y < value)
            below = _log_add(below, tf.where(is_above, none, log(share)))
            above = _log_add(above, tf.where(is_above, log(share), none))
        return Tails(below, above)

    def _mean(self) -> tf.Tensor:
        atoms = sum(value * share for value, share in self._shares.items())
        return atoms + self._rest * self.distribution.mean()

    def _variance(self) -> tf.Tensor:
        mean, others = self._mean(), self.distribution
        atoms = sum(share * tf.square(value - mean) for value, share in self._shares.items())
        return atoms + self._rest * (others.variance() + tf.square(others.mean() - mean))

    def _sample_n(self, n: tf.Tensor, seed: Any = None) -> tf.Tensor:
        first, second = tfp.random.split_seed(seed)
        level, y = self._uniform(n, first), self.distribution.sample(n, seed=second)
        for value, share in self._shares.items():
            y = tf.where((level > 0) & (level <= share), tf.constant(value, y.dtype), y)
            level -= share
        return y


def _log_add(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    gap = first - second
    return tf.where(gap > 0, first + tf.nn.softplus(-gap), second + tf.nn.softplus(gap))

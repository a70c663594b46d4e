"""Proportional hazards, with a smooth baseline."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.likelihoods import special
from tfbayes.likelihoods.distributions.base import Tailed
from tfbayes.likelihoods.families.family import POSITIVE, Family

# Logs of a standard exponential variable, with the weights of the trapezoid rule.
_NODES = np.linspace(-9, 3, 25)
_WEIGHTS = np.exp(_NODES - np.exp(_NODES)) / np.exp(_NODES - np.exp(_NODES)).sum()


class ProportionalHazards(Tailed):
    """A time whose log cumulative hazard is `eta` plus a quadratic spline in log time.

    As in Royston and Parmar (2002), the spline is straight beyond its `knots`. It is 0 at the
    middle one. Its slopes at the knots are the `baseline`, each the shape of a Weibull there.
    """

    stated_support = POSITIVE

    def __init__(self, eta: tf.Tensor, baseline: tf.Tensor, knots: Nest = (-1.0, 0, 1)) -> None:
        self._eta, self._baseline = eta, tf.convert_to_tensor(baseline, eta.dtype)
        self._knots, self._widths = np.asarray(knots), np.diff(knots)
        super().__init__(eta)

    def _spline(self, log_time: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The value and the slope. Both are linear in the baseline."""
        knots, widths, x = self._knots, self._widths, log_time[..., None]
        is_first, is_last = np.eye(len(knots))[[0, -1]]
        # How far x has gone through the pieces that rise to each knot and that fall from it.
        before, after = np.r_[1, widths], np.r_[widths, 1]
        rise = tf.clip_by_value((x - knots) / before + 1, 0, 1) * (1 - is_first)
        fall = tf.clip_by_value((x - knots) / after, 0, 1) * (1 - is_last)
        areas = before * rise**2 / 2 + after * (fall - fall**2 / 2)
        areas += is_first * tf.minimum(x - knots, 0) + is_last * tf.maximum(x - knots, 0)
        middle = np.arange(len(knots)) - len(knots) // 2
        at_middle = (np.r_[0, widths] * (middle <= 0) + after * (middle < 0)) / 2
        baseline = tf.cast(self._baseline, x.dtype)
        bases = areas - at_middle, rise + is_first - fall
        value, slope = (tf.linalg.matvec(each, baseline) for each in bases)
        return value, slope

    def _time_at(self, log_hazard: tf.Tensor) -> tf.Tensor:
        """When the cumulative hazard has this log."""
        slopes, level = self._baseline, log_hazard - self._eta
        heights = self._spline(tf.constant(self._knots, self.dtype))[0]
        log_time = tf.minimum(level - heights[0], 0) / slopes[0] + self._knots[0]
        for at, width in enumerate(self._widths):
            gain = tf.maximum(tf.minimum(level, heights[at + 1]) - heights[at], 0)
            square = slopes[at] ** 2 + 2 * (slopes[at + 1] - slopes[at]) / width * gain
            log_time += 2 * gain / (slopes[at] + tf.sqrt(tf.maximum(square, 0)))
        return tf.exp(log_time + tf.maximum(level - heights[-1], 0) / slopes[-1])

    def _log_prob(self, y: tf.Tensor) -> tf.Tensor:
        value, slope = self._spline(tf.math.log(tf.reshape(y, [-1])))
        log_hazard = self._eta + tf.reshape(value, tf.shape(y))
        return log_hazard - tf.exp(log_hazard) + tf.math.log(tf.reshape(slope, tf.shape(y)) / y)

    def log_tails(self, y: tf.Tensor, is_strict: tf.Tensor | bool) -> special.Tails:
        def tails(y: tf.Tensor) -> special.Tails:
            value = tf.reshape(self._spline(tf.math.log(tf.reshape(y, [-1])))[0], tf.shape(y))
            return special.of_log_hazard(tf.cast(self._eta, y.dtype) + value)

        return special.positive(y, tails)

    def _moment(self, power: int) -> tf.Tensor:
        shape = (-1, *[1] * self._eta.shape.rank)
        nodes, weights = (tf.constant(k.reshape(shape), self.dtype) for k in (_NODES, _WEIGHTS))
        return tf.reduce_sum(weights * self._time_at(nodes) ** power, 0)

    def _mean(self) -> tf.Tensor:
        return self._moment(1)

    def _variance(self) -> tf.Tensor:
        return self._moment(2) - self._moment(1) ** 2

    def _sample_n(self, n: tf.Tensor, seed: Any = None) -> tf.Tensor:
        return self._time_at(tf.math.log(-tf.math.log1p(-self._uniform(n, seed))))


COX = Family(
    ProportionalHazards,
    "log",
    support=POSITIVE,
    needs="baseline",
    rough_level=lambda response: (-1.0, 1.0),
    has_one_link=True,
)

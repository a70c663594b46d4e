"""The working likelihood of quantile regression."""

import math
from typing import Any

import scipy.special
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.likelihoods import special
from tfbayes.likelihoods.distributions.base import Tailed
from tfbayes.likelihoods.families.family import Family

tfd = tfp.distributions


class AsymmetricLaplace(Tailed):
    """Its log density is minus the pinball loss over `scale`, with the kink rounded.

    The rounding is `smoothing` scales wide, and makes it the logit of a beta variable. `loc` is
    the quantile, and stands for the mean, since it is what every answer is to be about.
    """

    def __init__(
        self, loc: tf.Tensor, scale: tf.Tensor, quantile: float = 0.5, smoothing: float = 0.1
    ) -> None:
        self._loc, self._width = loc, smoothing * tf.convert_to_tensor(scale, loc.dtype)
        self._shapes = smoothing * (1 - quantile), smoothing * quantile
        super().__init__(self._loc, self._width)

    def _log_prob(self, y: tf.Tensor) -> tf.Tensor:
        (a, b), z = self._shapes, (y - self._loc) / self._width
        constant = tf.math.log(self._width) + scipy.special.betaln(a, b)
        return a * z - (a + b) * tf.nn.softplus(z) - constant

    def log_tails(self, y: tf.Tensor, is_strict: tf.Tensor | bool) -> special.Tails:
        loc, width = (tf.cast(each, y.dtype) for each in self._parts)
        a, b = (tf.constant(each, y.dtype) for each in self._shapes)
        return special.beta(a, b, (y - loc) / width)

    def _mean(self) -> tf.Tensor:
        return self._whole(self._loc)

    def _variance(self) -> tf.Tensor:
        factor = math.fsum(scipy.special.polygamma(1, self._shapes))
        return self._whole(factor * tf.square(self._width))

    def _sample_n(self, n: tf.Tensor, seed: Any = None) -> tf.Tensor:
        shapes = (self._whole(tf.constant(each, self.dtype)) for each in self._shapes)
        pairs = zip(shapes, tfp.random.split_seed(seed), strict=True)
        first, second = (tfd.ExpGamma(shape, 1).sample(n, seed=own) for shape, own in pairs)
        return self._loc + self._width * (first - second)


QUANTILE = Family(AsymmetricLaplace, needs="scale", has_one_link=True)

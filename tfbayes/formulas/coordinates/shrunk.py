"""The block of coefficients under a horseshoe prior."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.formulas.coordinates.blocks import (
    Affine,
    join_fixed,
    shifted,
    split_fixed,
    with_entries,
)
from tfbayes.ops.mcmc.horseshoe import variances


@dataclass(frozen=True, eq=False)
class Shrunk(Affine):
    """The entries at `places` are standardised by their own posterior, given the `scales`.

    Each has a log likelihood of about pull * b - precision * b**2 / 2. `root` is a vector, and the
    intercept is that at the `centre` of the columns.
    """

    centre: np.ndarray
    places: np.ndarray
    sizes: np.ndarray
    scales: list[str]
    precision: np.ndarray
    pull: np.ndarray

    def _conditional(self, values: Values) -> tuple[tf.Tensor, tf.Tensor]:
        prior = self.sizes**2 * variances(*(values[name] for name in self.scales))
        variance = prior / (1 + self.precision * prior)
        return variance * self.pull, tf.sqrt(variance)

    def _moved(self, free: Values, shift: tf.Tensor, factor: tf.Tensor) -> Values:
        vector = join_fixed(self.names, free)
        own = shift + factor * tf.gather(vector, self.places, axis=-1)
        return split_fixed(self.names, with_entries(vector, self.places, own))

    def constrain(self, free: Values, earlier: Values) -> tuple[Values, Nest]:
        mean, sd = self._conditional(earlier)
        values, log_det = super().constrain(self._moved(free, mean, sd), earlier)
        log_det = log_det + tf.reduce_sum(tf.math.log(sd), -1)
        return shifted(self.names, values, self.centre, -1), log_det

    def unconstrain(self, values: Values) -> Values:
        mean, sd = self._conditional(values)
        centred = shifted(self.names, values, self.centre, 1)
        return self._moved(super().unconstrain(centred), -mean / sd, 1 / sd)

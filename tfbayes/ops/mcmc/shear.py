"""A reparameterisation that removes the ridge between an intercept and its group effects.

The data pin the sum of an intercept and the mean of some effects. If each effect is a scale times a
raw value, that ridge is thin and curved. So a few coordinates take up that mean:

    x = y + (y * scale(drivers)) @ weights, for those few

The Jacobian determinant is 1, since they themselves have no weight and drive no scale.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.ops.mcmc.hamiltonian import Point, ValueAndGradient


class Shear(NamedTuple):
    """Shifts intercepts by the mean of their effects. Columns of zeros are unused slots.

    Attributes:
        pick: [dim, driver], one-hot.
        is_soft: 1 for a driver whose scale is its softplus, and 0 for its exponential.
        powers: [driver, dim]: the power of each driver's scale in each coordinate's.
        weights: [dim, intercept].
        place: [dim, intercept], one-hot.
    """

    pick: Nest
    is_soft: Nest
    powers: Nest
    weights: Nest
    place: Nest

    def straighten(self, point: Point) -> Point:
        """Map a point, with its gradient, from x to the sheared y."""
        offset, pull = self._frame(point.position)
        return Point(point.position - offset, point.log_prob, point.gradient + pull(point.gradient))

    def bend(self, point: Point) -> Point:
        """Map a point, with its gradient, from the sheared y back to x."""
        offset, pull = self._frame(point.position)
        return Point(point.position + offset, point.log_prob, point.gradient - pull(point.gradient))

    def straightened(self, density: ValueAndGradient) -> ValueAndGradient:
        """Turn a density of x into the density of the sheared y."""

        def evaluate(position: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            offset, pull = self._frame(position)
            log_prob, gradient = density(position + offset)
            return log_prob, gradient + pull(gradient)

        return evaluate

    def _frame(self, position: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        """The offset, and the map from a gradient in it to one in the position."""
        drivers = tf.matmul(position, self.pick)
        # Below this, a softplus is the exponential, and its log would underflow.
        is_soft = (self.is_soft > 0) & (drivers > -15)
        soft = tf.nn.softplus(drivers)
        scale = tf.exp(tf.matmul(tf.where(is_soft, tf.math.log(soft), drivers), self.powers))
        rise = tf.where(is_soft, tf.sigmoid(drivers) / soft, tf.ones_like(soft))
        effects = position * scale

        def pull(gradient: tf.Tensor) -> tf.Tensor:
            by_effect = tf.matmul(tf.matmul(gradient, self.place), self.weights, transpose_b=True)
            by_driver = rise * tf.matmul(by_effect * effects, self.powers, transpose_b=True)
            return by_effect * scale + tf.matmul(by_driver, self.pick, transpose_b=True)

        return tf.matmul(tf.matmul(effects, self.weights), self.place, transpose_b=True), pull

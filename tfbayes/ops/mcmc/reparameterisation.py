"""Learned nonlinear reparameterisations of a hierarchy, in which a few coordinates are drivers.

A `Curve` is a non-centring, which removes a funnel. The drivers u set each other coordinate to

    x = centre + (u - origin) @ shift + exp(features(u) @ slopes) * w

That covers the centred, non-centred and partly centred forms (Gorinova, Moore and Hoffman, 2020).
The features are each driver and soft hinges of it, since data hold a group's effect at large scales
and its prior does at small ones.

A `Shear` removes a ridge. Data pin the sum of an intercept and the mean of some effects. If each
effect is a scale times a raw value, that ridge is thin and curved. So intercepts take up that mean:

    x = y + (y * scale(u)) @ weights

Its Jacobian determinant is 1, since the intercepts themselves have no weight and drive no scale.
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


class Curve(NamedTuple):
    """The non-centring. A driver's own entries in `centre`, `shift` and `slopes` are zero.

    Attributes:
        pick: [dim, driver], one-hot. A column of zeros is an unused slot.
        knots: [hinge, driver], measured from the origin.
        sharpness: How sharp each driver's softplus hinges are.
        slopes: [(1 + hinge) * driver, dim].
    """

    pick: Nest
    origin: Nest
    knots: Nest
    sharpness: Nest
    centre: Nest
    shift: Nest
    slopes: Nest

    def straighten(self, point: Point) -> Point:
        """Map a point, with its density and gradient, from x to the non-centred w."""
        at = self._frame(point.position)
        position = (point.position - at.location) / at.scale
        gradient = self._pull(at, position, point.gradient)
        return Point(position, point.log_prob + at.log_det, gradient)

    def bend(self, point: Point) -> Point:
        """Map a point, with its density and gradient, from the non-centred w back to x."""
        at = self._frame(point.position)
        # Only the drivers' gradients get a term from the others, whose own are only scaled.
        scaled = point.gradient / at.scale
        gradient = scaled - self._through_drivers(at, point.position, scaled)
        return Point(at.location + at.scale * point.position, point.log_prob - at.log_det, gradient)

    def straightened(self, density: ValueAndGradient) -> ValueAndGradient:
        """Turn a density of x into the density of the non-centred w."""

        def evaluate(position: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            at = self._frame(position)
            log_prob, gradient = density(at.location + at.scale * position)
            return log_prob + at.log_det, self._pull(at, position, gradient)

        return evaluate

    def _frame(self, position: tf.Tensor) -> "_Frame":
        drivers = tf.matmul(position, self.pick) - self.origin
        past = [(drivers - knot) * self.sharpness for knot in tf.unstack(self.knots)]
        features = tf.concat([drivers, *(tf.nn.softplus(k) / self.sharpness for k in past)], -1)
        log_scale = tf.matmul(features, self.slopes)
        location = self.centre + tf.matmul(drivers, self.shift)
        rises = [1.0, *map(tf.sigmoid, past)]
        return _Frame(location, tf.exp(log_scale), tf.reduce_sum(log_scale, -1), rises)

    def _pull(self, at: "_Frame", position: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        return gradient * at.scale + self._through_drivers(at, position, gradient)

    def _through_drivers(self, at: "_Frame", position: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        by_feature = tf.matmul(gradient * at.scale * position + 1, self.slopes, transpose_b=True)
        parts = zip(tf.split(by_feature, len(at.rises), -1), at.rises, strict=True)
        by_driver = sum(part * rise for part, rise in parts)
        by_driver += tf.matmul(gradient, self.shift, transpose_b=True)
        return tf.matmul(by_driver, self.pick, transpose_b=True)


class Reparameterisation(NamedTuple):
    """The whole reparameterisation from w to x: a `Curve`, and then a `Shear`."""

    curve: Curve
    shear: Shear

    def straighten(self, point: Point) -> Point:
        return self.curve.straighten(self.shear.straighten(point))

    def bend(self, point: Point) -> Point:
        return self.shear.bend(self.curve.bend(point))

    def straightened(self, density: ValueAndGradient) -> ValueAndGradient:
        return self.curve.straightened(self.shear.straightened(density))


class _Frame(NamedTuple):
    """Locations and scales at given drivers. `rises` are the features' derivatives in them."""

    location: tf.Tensor
    scale: tf.Tensor
    log_det: tf.Tensor
    rises: list[tf.Tensor | float]

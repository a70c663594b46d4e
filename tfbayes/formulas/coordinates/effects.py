"""Normal effects, standardised by their conditional posterior given the scales and coefficients.

That posterior comes from the pilot fit's quadratic log likelihood. A level with few rows is then
non-centred, one with many is centred, and the scales move without a funnel. The change of
coordinates is exact, whatever the pilot.
"""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.formulas.coordinates import small
from tfbayes.formulas.coordinates.blocks import FixedNames, join_fixed


def covariance_factor(scale: tf.Tensor, correlation: tf.Tensor | None) -> small.Matrix:
    """The Cholesky factor of a level's prior covariance. Its entries broadcast over the levels."""
    scales = tf.unstack(scale, axis=-1)
    identity = [[0.0] * i + [1.0] for i in range(len(scales))]
    lower = identity if correlation is None else small.cholesky_of(correlation)
    return [[(sd * k)[..., None] for k in row] for sd, row in zip(scales, lower, strict=True)]


@dataclass(frozen=True, eq=False)
class Standardised:
    """Effects u of shape [level, term], whose levels are independent.

    A level's log likelihood is about u'(pull + slope d) - u' precision u / 2, where d is how far
    the `fixed` intercept and coefficients are from their `origin`.
    """

    name: str
    scale: str
    correlation: str | None
    fixed: FixedNames
    origin: np.ndarray
    precision: np.ndarray
    pull: np.ndarray
    slope: np.ndarray

    def _conditional(self, values: Values) -> tuple[small.Matrix, small.Matrix, small.Vector]:
        """L, U and m, such that U' L^-1 u - m is about standard normal."""
        lower = covariance_factor(values[self.scale], values.get(self.correlation or ""))
        terms = range(len(lower))
        half = [small.transposed_times(lower, [*row]) for row in self.precision.transpose(1, 2, 0)]
        inner = [small.transposed_times(lower, [column[i] for column in half]) for i in terms]
        root = small.cholesky([[inner[i][j] + (i == j) for j in terms] for i in terms])
        pulls = list(self.pull.T)
        if any(self.fixed):
            moved = join_fixed(self.fixed, values) - self.origin
            pulls = [pulls[i] + tf.tensordot(moved, self.slope[:, i].T, 1) for i in terms]
        return lower, root, small.solve(root, small.transposed_times(lower, pulls))

    def constrain(self, free: Values, earlier: Values) -> tuple[Values, Nest]:
        lower, root, mean = self._conditional(earlier)
        shifted = [a + b for a, b in zip(mean, tf.unstack(free[self.name], axis=-1), strict=True)]
        effects = tf.stack(small.times(lower, small.solve_transposed(root, shifted)), -1)
        log_det = len(self.pull) * small.log_det(lower)[..., 0]
        return {self.name: effects}, log_det - tf.reduce_sum(small.log_det(root), -1)

    def unconstrain(self, values: Values) -> Values:
        lower, root, mean = self._conditional(values)
        white = small.solve(lower, tf.unstack(values[self.name], axis=-1))
        shifted = small.transposed_times(root, white)
        return {self.name: tf.stack([a - b for a, b in zip(shifted, mean, strict=True)], -1)}


@dataclass(frozen=True, eq=False)
class Rotated(Standardised):
    """A vector of effects with one scale, which is `rotation` times such independent levels."""

    rotation: np.ndarray

    def _as_levels(self, values: Values, own: tf.Tensor) -> Values:
        return values | {self.name: own[..., None], self.scale: values[self.scale][..., None]}

    def constrain(self, free: Values, earlier: Values) -> tuple[Values, Nest]:
        levels = self._as_levels(earlier, free[self.name])
        values, log_det = super().constrain(levels, levels)
        effects = tf.tensordot(values[self.name][..., 0], self.rotation.T, 1)
        return {self.name: effects}, log_det + np.linalg.slogdet(self.rotation)[1]

    def unconstrain(self, values: Values) -> Values:
        levels = tf.tensordot(values[self.name], np.linalg.inv(self.rotation).T, 1)
        return {self.name: super().unconstrain(self._as_levels(values, levels))[self.name][..., 0]}

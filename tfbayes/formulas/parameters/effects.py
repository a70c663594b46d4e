"""Normal effects: those of a group's levels, or of a smooth's columns.

Their coordinates are standardised by their own posterior, given their scales and the coefficients,
as a pilot fit's quadratic log likelihood has it. A level with few rows is then non-centred, one
with many is centred, and the scales move without a funnel. The change is exact whatever the pilot.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.formulas.parameters import small
from tfbayes.formulas.parameters.correlation import Correlation
from tfbayes.formulas.parameters.fixed import Fixed
from tfbayes.formulas.parameters.part import Part, Positive
from tfbayes.models.layout import Values
from tfbayes.ops import random


class Evidence(NamedTuple):
    """A level's log likelihood is about u'(pull + slope d) - u' precision u / 2.

    Here u are its effects, and d is how far the fixed vector is from the pilot's.

    Attributes:
        precision: Of shape [level, term, term].
        pull: Of shape [level, term].
        slope: Of shape [level, term, fixed].
        rotation: For a smooth, maps such independent "levels" to its effects.
    """

    precision: np.ndarray
    pull: np.ndarray
    slope: np.ndarray
    rotation: np.ndarray | None = None


class Effects(Part):
    """Of shape [level, term] or, for a smooth, a vector.

    Args:
        key: Starts the names of its arrays in `x`.
        axes: The labels of the levels and terms, or a smooth's number of columns.
    """

    evidence: Evidence

    def __init__(
        self,
        name: str,
        key: str,
        axes: list[list[str]] | int,
        scale: Positive,
        correlation: Correlation | None,
        fixed: Fixed | None,
    ) -> None:
        self.name, self.key, self.scale, self._correlation = name, key, scale, correlation
        self._fixed, self.is_smooth = fixed, isinstance(axes, int)
        shape = (axes,) if isinstance(axes, int) else tuple(map(len, axes))
        self.shapes = self.free_shapes = {name: shape}
        self.axes = {} if isinstance(axes, int) else {name: axes}
        self.num_levels, self.num_terms = (*shape, 1)[:2]

    def predictor(self, values: Values, x: dict[str, tf.Tensor]) -> tf.Tensor:
        if self.is_smooth:
            return tf.linalg.matvec(x[f"{self.key} basis"], values[self.name])
        own = [tf.gather(each, x[f"{self.key} codes"]) for each in self._columns(values[self.name])]
        if f"{self.key} terms" not in x:
            return own[0]
        return small.times([own], tf.unstack(x[f"{self.key} terms"], axis=1))[0]

    def factor(self, values: Values) -> small.Matrix:
        """The Cholesky factor of a level's prior covariance. Its entries broadcast over levels."""
        scales = (
            [values[self.scale.name]] if self.is_smooth else self._columns(values[self.scale.name])
        )
        unit = [[0.0] * i + [1.0] for i in range(self.num_terms)]
        lower = self._correlation.factor(values) if self._correlation else unit
        return [
            [(scale * k)[..., None] for k in row] for scale, row in zip(scales, lower, strict=True)
        ]

    def _columns(self, value: tf.Tensor) -> small.Vector:
        return [value] if self.is_smooth else tf.unstack(value, axis=-1)

    def _from_columns(self, columns: small.Vector) -> tf.Tensor:
        return columns[0] if self.is_smooth else tf.stack(columns, -1)

    def _posterior(self, values: Values) -> tuple[small.Matrix, small.Matrix, small.Vector]:
        """L, U and m, such that U' L^-1 u - m is about standard normal."""
        lower, (precision, pull, slope, _), size = (
            self.factor(values),
            self.evidence,
            self.num_terms,
        )
        columns = [small.transposed_times(lower, list(row)) for row in precision.transpose(1, 2, 0)]
        inner = [small.transposed_times(lower, [each[i] for each in columns]) for i in range(size)]
        root = small.cholesky(
            [[k + (i == j) for j, k in enumerate(row)] for i, row in enumerate(inner)]
        )
        pulls = list(pull.T)
        if self._fixed:
            moved = self._fixed.vector(values) - self._fixed.vector_at_origin
            pulls = [pull[:, i] + tf.tensordot(moved, slope[:, i].T, 1) for i in range(size)]
        return lower, root, small.solve(root, small.transposed_times(lower, pulls))

    def constrain(self, free: Values, earlier: Values, natural: bool) -> tuple[Values, Any]:
        if natural:
            return {self.name: free[self.name]}, 0.0
        lower, root, mean = self._posterior(earlier)
        shifted = [a + b for a, b in zip(mean, self._columns(free[self.name]), strict=True)]
        effects = self._from_columns(small.times(lower, small.solve_transposed(root, shifted)))
        if (rotation := self.evidence.rotation) is not None:
            effects = tf.tensordot(effects, rotation.T, 1)
        log_det = self.num_levels * small.log_det(lower)[..., 0]
        return {self.name: effects}, log_det - tf.reduce_sum(small.log_det(root), -1)

    def unconstrain(self, values: Values, natural: bool) -> Values:
        effects = values[self.name]
        if natural:
            return {self.name: effects}
        if (rotation := self.evidence.rotation) is not None:
            effects = tf.tensordot(effects, rotation, 1)
        lower, root, mean = self._posterior(values)
        shifted = small.transposed_times(root, small.solve(lower, self._columns(effects)))
        return {self.name: self._from_columns([a - b for a, b in zip(shifted, mean, strict=True)])}

    def log_prior(self, values: Values) -> Any:
        lower = self.factor(values)
        squares = sum(map(tf.square, small.solve(lower, self._columns(values[self.name]))))
        constant = small.log_det(lower)[0] + 0.5 * self.num_terms * math.log(2 * math.pi)
        return -0.5 * tf.reduce_sum(squares) - self.num_levels * constant

    def sample_prior(self, count: int, seed: Any, earlier: Values) -> Values:
        noise = random.normal([self.num_terms, count, self.num_levels], seed, tf.float64)
        return {self.name: self.from_noise(earlier, noise)}

    def from_noise(self, values: Values, noise: tf.Tensor) -> tf.Tensor:
        """Effects from the population, for standard normal noise of shape [term, draw, level]."""
        return self._from_columns(small.times(self.factor(values), tf.unstack(noise)))

    def describe(self) -> dict[str, str]:
        spread = [each.name for each in (self.scale, self._correlation) if each]
        return {self.name: f"Normal(0, {', '.join(spread)})"}

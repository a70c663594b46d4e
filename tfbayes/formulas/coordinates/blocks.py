"""The blocks of a regression's reparameterisation. Each block is 0 at the pilot fit.

Files store their class names and their fields. Values may have leading batch axes.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Bijector, Nest, Values
from tfbayes.formulas.coordinates import small

# The names of a predictor's intercept and of its coefficients. It may lack either.
FixedNames = tuple[str | None, str | None]


class Block(Protocol):
    def constrain(self, free: Values, earlier: Values) -> tuple[Values, Nest]:
        """The block's values and log Jacobian determinant, given the earlier blocks' values."""

    def unconstrain(self, values: Values) -> Values: ...


def join_fixed(names: FixedNames, values: Values) -> tf.Tensor:
    """One vector of the intercept and then the coefficients."""
    parts = [values[names[0]][..., None]] if names[0] else []
    return tf.concat([*parts, values[names[1]]] if names[1] else parts, -1)


def split_fixed(names: FixedNames, vector: tf.Tensor) -> Values:
    parts = vector[..., 0] if names[0] else None, vector[..., int(bool(names[0])) :]
    return {name: part for name, part in zip(names, parts, strict=True) if name}


def at_centre(names: FixedNames, values: Values, centre: np.ndarray) -> Nest:
    """What the coefficients add to the predictor at a `centre` of the columns."""
    return tf.reduce_sum(values[names[1]] * centre, -1) if names[1] else 0.0


def shifted(names: FixedNames, values: Values, centre: np.ndarray, sign: float) -> Values:
    """The values with any intercept moved to that centre or, with a `sign` of -1, back."""
    name = names[0]
    return (
        values | {name: values[name] + sign * at_centre(names, values, centre)} if name else values
    )


def with_entries(vector: tf.Tensor, places: np.ndarray, new: tf.Tensor) -> tf.Tensor:
    order = np.arange(size := vector.shape[-1])
    order[places] = size + np.arange(len(places))
    return tf.gather(tf.concat([vector, new], -1), order, axis=-1)


@dataclass(frozen=True, eq=False)
class Affine:
    """The intercept and coefficients as `origin + root @ free`, and then within any `bounds`.

    A `root` that is a vector stands for a diagonal matrix.
    """

    names: FixedNames
    origin: np.ndarray
    root: np.ndarray
    bounds: list[tuple[np.ndarray, Bijector]]

    def constrain(self, free: Values, earlier: Values) -> tuple[Values, Nest]:
        own, is_diagonal = join_fixed(self.names, free), np.ndim(self.root) == 1
        vector = self.origin + (
            own * self.root if is_diagonal else tf.tensordot(own, self.root.T, 1)
        )
        log_det = np.log(self.root).sum() if is_diagonal else np.linalg.slogdet(self.root)[1]
        for places, bijector in self.bounds:
            moved = tf.gather(vector, places, axis=-1)
            log_det += bijector.forward_log_det_jacobian(moved, 1)
            vector = with_entries(vector, places, bijector.forward(moved))
        return split_fixed(self.names, vector), log_det

    def unconstrain(self, values: Values) -> Values:
        vector = join_fixed(self.names, values)
        for places, bijector in self.bounds:
            bounded = tf.gather(vector, places, axis=-1)
            vector = with_entries(vector, places, bijector.inverse(bounded))
        if np.ndim(self.root) == 1:
            return split_fixed(self.names, (vector - self.origin) / self.root)
        free = tf.tensordot(vector - self.origin, np.linalg.inv(self.root).T, 1)
        return split_fixed(self.names, free)


@dataclass(frozen=True, eq=False)
class Saturated(Affine):
    """Coefficients that can fit every row, standardised by their posterior given the noise.

    Otherwise they would meet the noise's `scale` in a funnel. Where that is `typical`, the rows
    give these `shares` of the precision, and these `pulls`, along orthonormal `directions`.
    """

    scale: str
    typical: np.ndarray
    directions: np.ndarray
    shares: np.ndarray
    pulls: np.ndarray

    def _conditional(self, values: Values) -> tuple[tf.Tensor, tf.Tensor]:
        gain = tf.square(self.typical / values[self.scale])[..., None] - 1
        precision = 1 + gain * self.shares
        return gain * self.pulls / precision, tf.math.rsqrt(precision)

    def _moved(self, free: Values, shift: tf.Tensor, factor: tf.Tensor) -> Values:
        vector = join_fixed(self.names, free)
        change = shift + (factor - 1) * tf.tensordot(vector, self.directions, 1)
        return split_fixed(self.names, vector + tf.tensordot(change, self.directions.T, 1))

    def constrain(self, free: Values, earlier: Values) -> tuple[Values, Nest]:
        mean, sd = self._conditional(earlier)
        values, log_det = super().constrain(self._moved(free, mean, sd), earlier)
        return values, log_det + tf.reduce_sum(tf.math.log(sd), -1)

    def unconstrain(self, values: Values) -> Values:
        mean, sd = self._conditional(values)
        return self._moved(super().unconstrain(values), -mean / sd, 1 / sd)


@dataclass(frozen=True, eq=False)
class Elementwise:
    """A parameter as `bijector(origin + unit * free)`. Both arrays have the parameter's shape."""

    name: str
    bijector: Bijector
    origin: np.ndarray
    unit: np.ndarray

    def constrain(self, free: Values, earlier: Values) -> tuple[Values, Nest]:
        moved = self.origin + self.unit * free[self.name]
        log_det = self.bijector.forward_log_det_jacobian(moved, np.ndim(self.unit))
        return {self.name: self.bijector.forward(moved)}, log_det + np.log(self.unit).sum()

    def unconstrain(self, values: Values) -> Values:
        moved = self.bijector.inverse(tf.identity(values[self.name]))
        return {self.name: (moved - self.origin) / self.unit}


@dataclass(frozen=True, eq=False)
class Increasing:
    """Cutpoints as the first and the log gaps, measured from the predictor at the mean row."""

    name: str
    coefficients: str | None
    centre: np.ndarray
    origin: np.ndarray
    unit: float

    def _at_centre(self, values: Values) -> Nest:
        if self.coefficients is None:
            return 0.0
        return tf.reduce_sum(values[self.coefficients] * self.centre, -1, keepdims=True)

    def constrain(self, free: Values, earlier: Values) -> tuple[Values, Nest]:
        moved = self.origin + self.unit * free[self.name]
        gaps = tf.concat([moved[..., :1], tf.exp(moved[..., 1:])], -1)
        log_det = tf.reduce_sum(moved[..., 1:], -1) + len(self.origin) * math.log(self.unit)
        return {self.name: tf.cumsum(gaps, -1) + self._at_centre(earlier)}, log_det

    def unconstrain(self, values: Values) -> Values:
        own = values[self.name] - self._at_centre(values)
        moved = tf.concat([own[..., :1], tf.math.log(own[..., 1:] - own[..., :-1])], -1)
        return {self.name: (moved - self.origin) / self.unit}


@dataclass(frozen=True, eq=False)
class PartialCorrelations:
    """A correlation matrix that is block diagonal, with blocks of these `sizes`."""

    name: str
    sizes: list[int]

    @property
    def powers(self) -> dict[tuple[int, int], float]:
        """For each partial correlation r, by place: the power of 1 - r^2 in the Jacobian."""
        runs = np.split(np.arange(sum(self.sizes)), np.cumsum(self.sizes)[:-1])
        pairs = ((run, pair) for run in runs for pair in itertools.combinations(run.tolist(), 2))
        return {(i, j): (run[-1] - j - 1) / 2 for run, (j, i) in pairs}

    def matrix(self, partial: tf.Tensor) -> tf.Tensor:
        zero = tf.zeros_like(partial[..., 0])
        given, lower = dict(zip(self.powers, tf.unstack(partial, axis=-1), strict=True)), []
        for i in range(sum(self.sizes)):
            row, left = [], zero + 1
            for j in range(i):
                row.append(left * given.get((i, j), zero))
                left *= tf.sqrt(1 - tf.square(given.get((i, j), zero)))
            lower.append([*row, left])
        rows = [[zero + 1 if a is b else small.times([a], b)[0] for b in lower] for a in lower]
        return tf.stack([tf.stack(row, -1) for row in rows], -2)

    def constrain(self, free: Values, earlier: Values) -> tuple[Values, Nest]:
        partial, powers = tf.tanh(0.5 * free[self.name]), np.array([*self.powers.values()])
        log_det = (1 + powers) * tf.math.log1p(-tf.square(partial)) + np.log(0.5)
        return {self.name: self.matrix(partial)}, tf.reduce_sum(log_det, -1)

    def unconstrain(self, values: Values) -> Values:
        lower = small.cholesky_of(values[self.name])
        squares = {(i, j): sum(map(tf.square, lower[i][j:])) for i, j in self.powers}
        partial = [lower[i][j] * tf.math.rsqrt(rest) for (i, j), rest in squares.items()]
        return {self.name: 2 * tf.atanh(tf.stack(partial, -1))}


def mixed_covariance(
    values: Values, names: tuple[str, str], sizes: list[int], matrix: np.ndarray
) -> tuple[Values, tf.Tensor]:
    """The scales and correlations of `matrix @ effects`, and that map's log Jacobian determinant.

    The matrix is triangular and, like the correlations, has blocks of these `sizes`.
    """
    scale, correlation = (values[name] for name in names)
    lower = [[k[..., 0] for k in row] for row in covariance_factor(scale, correlation)]
    rows = [small.transposed_times(lower, [*row]) for row in matrix]
    new = [tf.sqrt(sum(k * k for k in row)) for row in rows]
    rows = [[k / sd for k in row] for row, sd in zip(rows, new, strict=True)]
    mixed = tf.stack([tf.stack(small.times(rows, row), -1) for row in rows], -2)
    powers, new_scale = np.repeat(sizes, sizes).astype(float), tf.stack(new, -1)
    log_det = tf.reduce_sum(powers * tf.math.log(scale / new_scale), -1)
    log_det += (powers + 1) @ np.log(np.diag(matrix))
    return dict(zip(names, (new_scale, mixed), strict=True)), log_det


@dataclass(frozen=True, eq=False)
class MixedCovariance:
    """Scales and correlations, as log scales and partial correlations of `mixing @ effects`."""

    names: tuple[str, str]
    sizes: list[int]
    mixing: np.ndarray
    origin: np.ndarray
    unit: np.ndarray

    @property
    def _parts(self) -> tuple[Block, Block]:
        scales = Elementwise(self.names[0], tfp.bijectors.Exp(), self.origin, self.unit)
        return scales, PartialCorrelations(self.names[1], self.sizes)

    def constrain(self, free: Values, earlier: Values) -> tuple[Values, Nest]:
        (scale, first), (correlation, second) = (k.constrain(free, earlier) for k in self._parts)
        unmixing = np.linalg.inv(self.mixing)
        values, third = mixed_covariance(scale | correlation, self.names, self.sizes, unmixing)
        return values, first + second + third

    def unconstrain(self, values: Values) -> Values:
        own = mixed_covariance(values, self.names, self.sizes, self.mixing)[0]
        return self._parts[0].unconstrain(own) | self._parts[1].unconstrain(own)


def covariance_factor(scale: tf.Tensor, correlation: tf.Tensor | None) -> small.Matrix:
    """The Cholesky factor of a level's prior covariance. Its entries broadcast over the levels."""
    scales = tf.unstack(scale, axis=-1)
    identity = [[0.0] * i + [1.0] for i in range(len(scales))]
    lower = identity if correlation is None else small.cholesky_of(correlation)
    return [[(sd * k)[..., None] for k in row] for sd, row in zip(scales, lower, strict=True)]


@dataclass(frozen=True, eq=False)
class Standardised:
    """Effects u of shape [level, term], standardised by their conditional posterior.

    A level with few rows is then non-centred, one with many is centred, and the scales move without
    a funnel. By the pilot fit, a level's log likelihood is about u'(pull + slope d) - u' precision
    u / 2, where d is how far the `fixed` intercept and coefficients are from their `origin`.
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

"""The blocks of effects that depend on one another, and of an autoregression's coefficients."""

import math
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.formulas.coordinates.blocks import FixedNames, join_fixed


def free_name(name: str) -> str:
    """The key under which `unconstrain` finds the free coordinates of an earlier block."""
    return f"free\n{name}"


def _flattened(value: tf.Tensor, shape: Nest) -> tf.Tensor:
    batch = [-1 if size is None else size for size in value.shape[: value.shape.rank - len(shape)]]
    return value if len(shape) == 1 else tf.reshape(value, [*batch, math.prod(shape)])


@dataclass(frozen=True, eq=False)
class Unchanged:
    """Arrays that are their own coordinates."""

    shapes: dict[str, tuple[int, ...]]

    def join(self, values: Values) -> tf.Tensor:
        return tf.concat([_flattened(values[k], shape) for k, shape in self.shapes.items()], -1)

    def split(self, flat: tf.Tensor) -> Values:
        batch = [-1 if size is None else size for size in flat.shape[:-1]]
        parts = tf.split(flat, [*map(math.prod, self.shapes.values())], -1)
        pairs = zip(self.shapes.items(), parts, strict=True)
        return {name: tf.reshape(part, [*batch, *shape]) for (name, shape), part in pairs}

    def constrain(self, free: Values, earlier: Values) -> tuple[Values, Nest]:
        return self.unconstrain(free), 0.0

    def unconstrain(self, values: Values) -> Values:
        return {name: values[name] for name in self.shapes}


@dataclass(frozen=True, eq=False)
class Spectral(Unchanged):
    """Effects as a sum of waves, whose weights are standardised by their conditional posterior.

    A wave that the rows say little of is then non-centred, and one that they fix is centred. With
    t the free coordinates of the `parents`, a weight has the precision

        exp(log_prior + prior_slope t) + gain information,   where gain = exp(gain_slope t),

    and that times its mean is `gain (pull + slope (t, d))`, where d is how far the `fixed`
    intercept and coefficients are from their `origin`. Without `waves`, each effect is its own.
    """

    parents: dict[str, tuple[int, ...]]
    fixed: FixedNames
    origin: np.ndarray
    waves: np.ndarray | None
    inverse: np.ndarray | None
    log_det: float
    log_prior: np.ndarray
    prior_slope: np.ndarray
    information: np.ndarray
    gain_slope: np.ndarray
    pull: np.ndarray
    slope: np.ndarray

    def _moves(self, free: Values, values: Values) -> tuple[tf.Tensor, tf.Tensor]:
        """t, and (t, d)."""
        own = Unchanged(self.parents).join(free)
        fixed = [join_fixed(self.fixed, values) - self.origin] if any(self.fixed) else []
        return own, tf.concat([own, *fixed], -1)

    def _gain(self, moved: tf.Tensor, values: Values) -> Nest:
        if not self.gain_slope.any():
            return 1.0
        return tf.exp(tf.reduce_sum(moved * self.gain_slope, -1, keepdims=True))

    def _conditional(self, free: Values, values: Values) -> tuple[tf.Tensor, tf.Tensor]:
        own, moved = self._moves(free, values)
        precision = tf.exp(self.log_prior + tf.tensordot(own, self.prior_slope.T, 1))
        precision += self.information * (gain := self._gain(own, values))
        return gain * (self.pull + tf.tensordot(moved, self.slope.T, 1)) / precision, precision

    def _free_parents(self, values: Values) -> Values:
        return {name: values[free_name(name)] for name in self.parents}

    def constrain(self, free: Values, earlier: Values) -> tuple[Values, Nest]:
        mean, precision = self._conditional(free, earlier)
        weights = mean + self.join(free) * tf.math.rsqrt(precision)
        effects = weights if self.waves is None else tf.tensordot(weights, self.waves.T, 1)
        return self.split(effects), self.log_det - 0.5 * tf.reduce_sum(tf.math.log(precision), -1)

    def unconstrain(self, values: Values) -> Values:
        mean, precision = self._conditional(self._free_parents(values), values)
        effects = self.join(values)
        weights = effects if self.inverse is None else tf.tensordot(effects, self.inverse.T, 1)
        return self.split((weights - mean) * tf.sqrt(precision))


@dataclass(frozen=True, eq=False)
class Convolved(Spectral):
    """Such effects, and then those of `name`, which add independent noise to them, as BYM2's do.

    The noise has the variance `scale**2 (1 - share)`. As that grows past its `typical` value, the
    rows say less of each wave, by its `saturation`. Given the waves, an effect of `name` has the
    log likelihood of `own_information`, `own_pull` and `own_slope`.
    """

    name: str
    scale: str
    share: str
    typical: float
    saturation: np.ndarray
    own_information: np.ndarray
    own_pull: np.ndarray
    own_slope: np.ndarray

    def _variance(self, values: Values) -> tf.Tensor:
        return (tf.square(values[self.scale]) * (1 - values[self.share]))[..., None]

    def _gain(self, moved: tf.Tensor, values: Values) -> Nest:
        of_rows = (1 - self.typical * self.saturation) / super()._gain(moved, values)
        return 1 / (of_rows + self._variance(values) * self.saturation)

    def _own(self, free: Values, values: Values) -> tuple[tf.Tensor, tf.Tensor]:
        own, moved = self._moves(free, values)
        gain, prior = super()._gain(own, values), 1 / self._variance(values)
        pull = self.own_pull + tf.tensordot(moved, self.own_slope.T, 1)
        precision = prior + gain * self.own_information
        return (prior * self.join(values) + gain * pull) / precision, precision

    def constrain(self, free: Values, earlier: Values) -> tuple[Values, Nest]:
        values, log_det = super().constrain(free, earlier)
        mean, precision = self._own(free, earlier | values)
        values[self.name] = mean + free[self.name] * tf.math.rsqrt(precision)
        return values, log_det - 0.5 * tf.reduce_sum(tf.math.log(precision), -1)

    def unconstrain(self, values: Values) -> Values:
        mean, precision = self._own(self._free_parents(values), values)
        own = (values[self.name] - mean) * tf.sqrt(precision)
        return super().unconstrain(values) | {self.name: own}


def coefficients_of(partial: list[Nest]) -> list[Nest]:
    """An autoregression's coefficients from its partial autocorrelations (Durbin, 1960)."""
    found: list[Nest] = []
    for last in partial:
        found = [*(a - last * b for a, b in zip(found, found[::-1], strict=True)), last]
    return found


def lower_orders(coefficients: list[Nest]) -> list[list[Nest]]:
    """The best predictors from 1, 2, ... earlier values. Each ends in a partial autocorrelation."""
    found = [coefficients]
    while len(found[0]) > 1:
        *rest, last = found[0]
        pairs = zip(rest, rest[::-1], strict=True)
        found.insert(0, [(a + last * b) / (1 - last * last) for a, b in pairs])
    return found


@dataclass(frozen=True, eq=False)
class Stationary:
    """Coefficients whose partial autocorrelations are `tanh((origin + unit * free) / 2)`."""

    name: str
    origin: np.ndarray
    unit: np.ndarray

    def constrain(self, free: Values, earlier: Values) -> tuple[Values, Nest]:
        partial = tf.tanh(0.5 * (self.origin + self.unit * free[self.name]))
        lags = np.arange(1, len(self.origin) + 1)
        # The Jacobian of the recursion is that of Jones (1987).
        log_det = (lags // 2 + 1) * tf.math.log1p(-partial) + np.log(0.5 * self.unit)
        log_det += (lags + 1) // 2 * tf.math.log1p(partial)
        found = tf.stack(coefficients_of(tf.unstack(partial, axis=-1)), -1)
        return {self.name: found}, tf.reduce_sum(log_det, -1)

    def unconstrain(self, values: Values) -> Values:
        orders = lower_orders(tf.unstack(values[self.name], axis=-1))
        partial = tf.stack([each[-1] for each in orders], -1)
        return {self.name: (2 * tf.atanh(partial) - self.origin) / self.unit}

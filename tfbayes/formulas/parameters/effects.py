"""Random effects: normal, with a scale that is learned. They belong to a group, or to a basis."""

import math
from abc import abstractmethod

import numpy as np
import scipy.sparse
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Values
from tfbayes.formulas.coordinates import blocks, small
from tfbayes.formulas.parameters.component import (
    Component,
    CorrelationMatrix,
    Estimates,
    OrthogonalCovariance,
    Positive,
)
from tfbayes.formulas.parameters.fixed import Coefficients
from tfbayes.ops import random

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Effects(Component):
    """Random effects. Unless they are a `Process`, they form equal, independent blocks.

    Attributes:
        pattern: The rows and columns of the `entries`, on and below the precision's diagonal.
        penalty: The prior precision of one block, with scales of 1 and no correlation.
        rough_scale: A guess at each entry of `scale`, for the pilot fit to start from.
        covariance: `scale` and `correlation` as one, if their priors are on orthogonalised terms.
            `rough_scale` is then of those terms too.
        fixed: The coefficients of the same linear predictor, if it has any.
    """

    pattern: tuple[np.ndarray, ...]
    scale: Positive
    correlation: CorrelationMatrix | None = None
    covariance: OrthogonalCovariance | None = None
    penalty: np.ndarray
    rough_scale: np.ndarray
    fixed: Coefficients | None = None

    @property
    def components(self) -> list[Component]:
        """The scale, any correlation, and then the effects, whose prior depends on them."""
        parents = (self.covariance,) if self.covariance else (self.scale, self.correlation)
        return [each for each in (*parents, self) if each]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def flattened(self, draws: Values) -> np.ndarray:
        """The effects of some draws, as [draw, effect]."""
        return np.concatenate([draws[k].reshape(len(draws[k]), -1) for k in self.shapes], 1)

    @abstractmethod
    def entries(self, values: Values) -> np.ndarray:
        """The prior precision of the flattened effects, as [..., entry], on the host."""

    def constraints(self, values: Values) -> np.ndarray | None:
        """C, [..., constraint, effect], if the precision also has a dense part C'C."""
        return None

    def precision(self, values: Values) -> scipy.sparse.sparray:
        lower = scipy.sparse.csr_array((self.entries(values), self.pattern), (self.size,) * 2)
        return lower + scipy.sparse.tril(lower, -1).T

    def describe(self) -> dict[str, str]:
        parents = (name for each in self.components[:-1] for name in each.shapes)
        return {self.name: f"Normal(0, {', '.join(parents)})"}

    def block(self, estimates: Estimates) -> blocks.Block:
        own, fixed = dict(estimates[self.name]), self.fixed
        origin = fixed.uncentring() @ estimates[fixed.name]["mean"] if fixed else np.zeros(0)
        own["slope"] = own["slope"] @ fixed.uncentring(-1) if fixed else own["slope"]
        names = self.scale.name, self.correlation.name if self.correlation else None
        kind = blocks.Rotated if "rotation" in own else blocks.Standardised
        return kind(self.name, *names, fixed.names if fixed else (None, None), origin, **own)

    def natural_block(self, estimates: Estimates) -> blocks.Block:
        ones = np.ones(self.shapes[self.name])
        return blocks.Elementwise(self.name, tfp.bijectors.Identity(), 0 * ones, ones)


class GroupEffects(Effects):
    """Effects of shape [level, term]. Levels are independent draws of one multivariate normal."""

    def __init__(
        self, name: str, levels: list[str], scale: Positive, correlation: CorrelationMatrix | None
    ) -> None:
        self.name, self.scale, self.correlation = name, scale, correlation
        self._shape = (len(levels), *scale.shapes[scale.name])
        self.shapes, self.axes = {name: self._shape}, {name: [levels, *scale.axes[scale.name]]}
        self.penalty, self._lower = np.eye(self._shape[1]), np.tril_indices(self._shape[1])
        firsts = self._shape[1] * np.arange(len(levels))[:, None]
        self.pattern = tuple(np.ravel(firsts + each) for each in self._lower)

    def factor(self, values: Values) -> small.Matrix:
        correlation = self.correlation and values[self.correlation.name]
        return blocks.covariance_factor(values[self.scale.name], correlation)

    def log_prior(self, values: Values) -> tf.Tensor:
        lower, (levels, terms) = self.factor(values), self._shape
        squares = sum(map(tf.square, small.solve(lower, tf.unstack(values[self.name], axis=-1))))
        constant = small.log_det(lower)[0] + terms * _LOG_ROOT_TWO_PI
        return -0.5 * tf.reduce_sum(squares) - levels * constant

    def sample_prior(self, count: int, seed: tf.Tensor, earlier: Values) -> Values:
        noise = random.normal([self._shape[1], count, self._shape[0]], seed, tf.float64)
        return {self.name: self.from_noise(earlier, noise)}

    def from_noise(self, values: Values, noise: tf.Tensor) -> tf.Tensor:
        """Effects from the population, for standard normal noise of shape [term, draw, level]."""
        return tf.stack(small.times(self.factor(values), tf.unstack(noise)), -1)

    def level_precision(self, values: Values) -> np.ndarray:
        correlation = values[self.correlation.name] if self.correlation else self.penalty
        scales = values[self.scale.name]
        # The ridge keeps a correlation of 1 from failing a whole batch.
        inverse = np.linalg.inv(correlation + 1e-15 * self.penalty)
        return inverse / (scales[..., None] * scales[..., None, :])

    def entries(self, values: Values) -> np.ndarray:
        return np.tile(self.level_precision(values)[..., *self._lower], self._shape[0])


class BasisEffects(Effects):
    """A vector whose entries may depend on one another: its precision is `penalty / scale**2`."""

    def __init__(self, name: str, penalty: scipy.sparse.sparray, scale: Positive) -> None:
        self.name, self.scale, self.penalty = name, scale, penalty.toarray()
        self.shapes, self.axes = {name: penalty.shape[:1]}, {}
        self._entries = scipy.sparse.coo_array(penalty)
        self._root = np.linalg.cholesky(self.penalty)
        self.pattern = np.nonzero(np.tril(self.penalty))

    def log_prior(self, values: Values) -> tf.Tensor:
        entries, scale = self._entries, values[self.scale.name]
        effects = values[self.name] / scale
        products = tf.gather(effects, entries.row) * tf.gather(effects, entries.col) * entries.data
        constant = len(self._root) * (tf.math.log(scale) + _LOG_ROOT_TWO_PI)
        return np.log(np.diag(self._root)).sum() - 0.5 * tf.reduce_sum(products) - constant

    def sample_prior(self, count: int, seed: tf.Tensor, earlier: Values) -> Values:
        noise = random.normal([count, len(self._root)], seed, tf.float64)
        return {self.name: earlier[self.scale.name][:, None] * noise @ np.linalg.inv(self._root)}

    def entries(self, values: Values) -> np.ndarray:
        return self.penalty[self.pattern] / np.asarray(values[self.scale.name])[..., None] ** 2

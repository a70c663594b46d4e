"""Mass matrices, as a change of coordinates x = A z. The inverse mass matrix is A A'.

`push` maps a velocity in z to one in x, `pull` maps a gradient in x to one in z, and `whiten`
maps a displacement in x to one in z. `accelerate` is a pull and then a push, at the cost of one of
them. All act on rows.
"""

import contextlib
from typing import NamedTuple

import tensorflow as tf

from tfbayes.annotations import Nest


class DenseMetric(NamedTuple):
    factor: Nest
    inverse: Nest

    def push(self, velocity: tf.Tensor) -> tf.Tensor:
        return tf.matmul(velocity, self.factor, transpose_b=True)

    def pull(self, gradient: tf.Tensor) -> tf.Tensor:
        return tf.matmul(gradient, self.factor)

    def whiten(self, displacement: tf.Tensor) -> tf.Tensor:
        return tf.matmul(displacement, self.inverse, transpose_b=True)

    def accelerate(self, gradient: tf.Tensor) -> tf.Tensor:
        # In the factor's own graph, which is outside any loop that calls this.
        is_traced = tf.is_symbolic_tensor(self.factor)
        with self.factor.graph.as_default() if is_traced else contextlib.nullcontext():
            covariance = tf.matmul(self.factor, self.factor, transpose_b=True)
        return tf.matmul(gradient, covariance)


class LowRankMetric(NamedTuple):
    """A = diag(scale) (I + U diag(stretch - 1) U'), with orthonormal or zero columns in U."""

    scale: Nest
    basis: Nest
    stretch: Nest

    def push(self, velocity: tf.Tensor) -> tf.Tensor:
        return self.scale * self._stretched(velocity, self.stretch)

    def pull(self, gradient: tf.Tensor) -> tf.Tensor:
        return self._stretched(self.scale * gradient, self.stretch)

    def whiten(self, displacement: tf.Tensor) -> tf.Tensor:
        return self._stretched(displacement / self.scale, 1 / self.stretch)

    def accelerate(self, gradient: tf.Tensor) -> tf.Tensor:
        return self.scale * self._stretched(self.scale * gradient, tf.square(self.stretch))

    def _stretched(self, rows: tf.Tensor, stretch: tf.Tensor) -> tf.Tensor:
        if self.basis.shape[1] == 0:
            return rows
        along = tf.matmul(rows, self.basis) * (stretch - 1)
        return rows + tf.matmul(along, self.basis, transpose_b=True)


class PairedMetric(NamedTuple):
    """A = diag(scale) P (I + U diag(stretch - 1) U'), where P mixes each coordinate with a partner.

    P is symmetric, with `own` on its diagonal and `cross` at the partner's place. It corrects the
    correlations that every group of a hierarchy has, which are too many for a low rank.
    """

    scale: Nest
    basis: Nest
    stretch: Nest
    partner: Nest
    own: Nest
    cross: Nest

    def push(self, velocity: tf.Tensor) -> tf.Tensor:
        return self.scale * self._mixed(self._inner.push(velocity))

    def pull(self, gradient: tf.Tensor) -> tf.Tensor:
        return self._inner.pull(self._mixed(self.scale * gradient))

    def whiten(self, displacement: tf.Tensor) -> tf.Tensor:
        rows, other = displacement / self.scale, self._of_partner(self.own)
        unmixed = other * rows - self.cross * self._of_partner(rows)
        return self._inner.whiten(unmixed / (self.own * other - tf.square(self.cross)))

    def accelerate(self, gradient: tf.Tensor) -> tf.Tensor:
        return self.scale * self._mixed(self._inner.accelerate(self._mixed(self.scale * gradient)))

    @property
    def _inner(self) -> LowRankMetric:
        return LowRankMetric(1, self.basis, self.stretch)

    def _of_partner(self, values: tf.Tensor) -> tf.Tensor:
        return tf.gather(values, self.partner, axis=-1)

    def _mixed(self, rows: tf.Tensor) -> tf.Tensor:
        return self.own * rows + self.cross * self._of_partner(rows)


Metric = DenseMetric | LowRankMetric | PairedMetric


def metric_from(parts: dict[str, Nest]) -> Metric:
    """Rebuild a metric from the fields that its `_asdict` gave."""
    kinds = DenseMetric, LowRankMetric, PairedMetric
    return next(kind(**parts) for kind in kinds if set(kind._fields) == set(parts))

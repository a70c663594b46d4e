"""`Tailed`: a distribution of one number, which states its own tails and support."""

from abc import abstractmethod
from functools import reduce
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.likelihoods.special import Tails

tfd = tfp.distributions


class Tailed(tfd.Distribution):  # type: ignore[name-defined]
    """Its batch shape and dtype are those of its `parts`, which are tensors.

    Attributes:
        stated_support: The values that `y` may take, if not all.
        atoms: The values that have a probability, where the others have a density.
    """

    stated_support: Any = None
    atoms: tuple[float, ...] = ()

    def __init__(self, *parts: tf.Tensor) -> None:
        self._parts = parts
        super().__init__(parts[0].dtype, tfd.NOT_REPARAMETERIZED, False, True, parameters={})

    @abstractmethod
    def log_tails(self, y: tf.Tensor, is_strict: tf.Tensor | bool) -> Tails:
        """In float64, and finite. With `is_strict`, a point mass at `y` counts as above it."""

    def _cdf(self, y: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.exp(self.log_tails(tf.cast(y, tf.float64), False).below), self.dtype)

    def _batch_shape(self) -> tf.TensorShape:
        return reduce(tf.broadcast_static_shape, (each.shape for each in self._parts))

    def _batch_shape_tensor(self) -> tf.Tensor:
        return reduce(tf.broadcast_dynamic_shape, map(tf.shape, self._parts))

    def _event_shape(self) -> tf.TensorShape:
        return tf.TensorShape(())

    def _event_shape_tensor(self) -> tf.Tensor:
        return tf.zeros(0, tf.int32)

    def _whole(self, value: tf.Tensor) -> tf.Tensor:
        """`value` for each member of the batch."""
        return sum(map(tf.zeros_like, self._parts), value)

    def _uniform(self, count: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Draws strictly between 0 and 1, for each member of the batch."""
        zeros = self._whole(tf.zeros((), self.dtype))
        return tf.maximum(tfd.Uniform(zeros, zeros + 1).sample(count, seed=seed), 1e-30)

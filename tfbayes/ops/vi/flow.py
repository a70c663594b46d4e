"""A normalising flow: affine couplings, each followed by an elementwise sinh-arcsinh."""

import math
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfbayes.ops.vi.families import equal_weights, standard_log_prob

Layer = list[tf.Tensor]


@dataclass(frozen=True)
class Flow:
    dim: int
    num_layers: int = 4
    width: int = 16

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        dim, width = self.dim, self.width
        return [(dim, width), (width,), (width, 2 * dim), (2 * dim,), (dim,), (dim,)]

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        """Parameters of the identity map: only the hidden units' weights start away from zero."""
        layers = np.zeros((self.num_layers, sum(map(math.prod, self._shapes))))
        hidden = (self.dim + 1) * self.width
        layers[:, :hidden] = rng.normal(size=(self.num_layers, hidden))
        return layers.ravel()

    def draw(self, parameters: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return self.forward(parameters, noise), equal_weights(noise)

    def log_prob(self, parameters: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
        noise, log_det = self.inverse(parameters, points)
        return standard_log_prob(noise) + log_det

    def forward(self, parameters: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
        for index, layer in enumerate(self._layers(parameters)):
            shift, log_scale = self._coupling(index, layer, points)
            skew, log_tail = self._skew_and_log_tail(layer)
            points = points * tf.exp(log_scale) + shift
            points = tf.sinh((tf.asinh(points) + skew) * tf.exp(log_tail))
        return points

    def inverse(self, parameters: tf.Tensor, points: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The noise behind `points`, and the log determinant of that map."""
        log_det = 0.0
        for index, layer in reversed(list(enumerate(self._layers(parameters)))):
            skew, log_tail = self._skew_and_log_tail(layer)
            unwarped = tf.sinh(tf.asinh(points) * tf.exp(-log_tail) - skew)
            slope = tf.math.log1p(tf.square(unwarped)) - tf.math.log1p(tf.square(points))
            shift, log_scale = self._coupling(index, layer, unwarped)
            log_det += tf.reduce_sum(0.5 * slope - log_tail - log_scale, -1)
            points = (unwarped - shift) * tf.exp(-log_scale)
        return points, log_det

    def _layers(self, parameters: tf.Tensor) -> list[Layer]:
        sizes = [math.prod(shape) for shape in self._shapes]
        return [
            list(map(tf.reshape, tf.split(row, sizes), self._shapes))
            for row in tf.split(parameters, self.num_layers)
        ]

    def _coupling(self, index: int, layer: Layer, points: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """A shift and log scale for half of the coordinates, computed from the other half."""
        fixed = ((np.arange(self.dim) >> (index // 2)) + index) % 2
        inner, inner_bias, outer, outer_bias = layer[:4]
        hidden = tf.nn.softplus(
            tf.tensordot(points * fixed, inner, 1) / math.sqrt(self.dim) + inner_bias
        )
        shift, raw = tf.split(tf.tensordot(hidden, outer, 1) / self.width + outer_bias, 2, -1)
        return shift * (1 - fixed), 3 * tf.tanh(raw / 3) * (1 - fixed)

    def _skew_and_log_tail(self, layer: Layer) -> tuple[tf.Tensor, tf.Tensor]:
        return 0.5 * layer[4], 0.5 * tf.tanh(0.5 * layer[5])

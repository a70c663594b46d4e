"""Variational families on [batch, dim] points. A family's parameters are one flat vector."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import tensorflow as tf

Layer = list[tf.Tensor]


class VariationalFamily(Protocol):
    """A family of surrogate posteriors with reparameterised draws."""

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        """Parameters that give about a standard normal."""

    def draw(self, parameters: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Points made from standard normal `noise`, and weights for them that sum to 1."""

    def log_prob(self, parameters: tf.Tensor, points: tf.Tensor) -> tf.Tensor: ...


def standard_log_prob(noise: tf.Tensor) -> tf.Tensor:
    return -0.5 * tf.reduce_sum(tf.square(noise) + math.log(2 * math.pi), -1)


def equal_weights(noise: tf.Tensor) -> tf.Tensor:
    return tf.constant(1 / noise.shape[0], noise.dtype, noise.shape[:1])


@dataclass(frozen=True)
class MeanField:
    """A diagonal Gaussian. Its parameters are the means, then the log standard deviations."""

    dim: int

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        return np.zeros(2 * self.dim)

    def loc_and_scale(self, parameters: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        loc, log_scale = tf.split(parameters, 2)
        return loc, tf.exp(log_scale)

    def draw(self, parameters: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        loc, scale = self.loc_and_scale(parameters)
        return loc + scale * noise, equal_weights(noise)

    def log_prob(self, parameters: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
        loc, log_scale = tf.split(parameters, 2)
        return standard_log_prob((points - loc) * tf.exp(-log_scale)) - tf.reduce_sum(log_scale)


@dataclass(frozen=True)
class FullRank:
    """A full-rank Gaussian. `MeanField`'s parameters, then a square for the Cholesky factor."""

    dim: int

    @property
    def size(self) -> int:
        return self.dim * (self.dim + 2)

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        return np.zeros(self.size)

    def loc_and_scale(self, parameters: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The mean and the Cholesky factor. `parameters` may have leading axes."""
        dim = self.dim
        loc, log_scale, mixing = tf.split(parameters, [dim, dim, dim * dim], -1)
        # Damped by dimension, so that the optimiser's noise leaves the factor well conditioned.
        mask = np.tril(np.ones((dim, dim)), -1) / math.sqrt(dim)
        mixing = tf.reshape(mixing, [*loc.shape, dim]) * mask + np.eye(dim)
        return loc, tf.exp(log_scale)[..., None] * mixing

    def draw(self, parameters: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        loc, factor = self.loc_and_scale(parameters)
        return loc[..., None, :] + tf.matmul(noise, factor, transpose_b=True), equal_weights(noise)

    def log_prob(self, parameters: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
        loc, factor = self.loc_and_scale(parameters)
        centred = tf.linalg.matrix_transpose(points - loc[..., None, :])
        noise = tf.linalg.matrix_transpose(tf.linalg.triangular_solve(factor, centred))
        log_scale = parameters[..., self.dim : 2 * self.dim]
        return standard_log_prob(noise) - tf.reduce_sum(log_scale, -1, keepdims=True)


@dataclass(frozen=True)
class Mixture:
    """A mixture of Gaussians. Each has the parameters of `FullRank`, then a logit."""

    dim: int
    num_components: int = 4

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        parameters = np.zeros((self.num_components, FullRank(self.dim).size + 1))
        offsets = rng.normal(size=(self.num_components // 2, self.dim))
        offsets /= np.linalg.norm(offsets, axis=1, keepdims=True)
        offsets *= np.linspace(0.5, 1.5, len(offsets))[:, None]
        parameters[:, : self.dim] = np.concatenate([offsets, -offsets])
        return parameters.ravel()

    def components(self, parameters: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        rows = tf.reshape(parameters, [self.num_components, -1])
        return rows[:, :-1], tf.nn.log_softmax(rows[:, -1])

    def draw(self, parameters: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # Drawing from every component keeps the mixing weights differentiable.
        components, log_weights = self.components(parameters)
        points, weights = FullRank(self.dim).draw(components, noise)
        weights = tf.exp(log_weights)[:, None] * weights
        return tf.reshape(points, [-1, self.dim]), tf.reshape(weights, [-1])

    def log_prob(self, parameters: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
        components, log_weights = self.components(parameters)
        each = FullRank(self.dim).log_prob(components, points)
        return tf.reduce_logsumexp(each + log_weights[:, None], 0)


@dataclass(frozen=True)
class Flow:
    """A normalising flow: affine couplings, each followed by an elementwise sinh-arcsinh."""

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
        mixed = tf.tensordot(points * fixed, inner, 1) / math.sqrt(self.dim)
        hidden = tf.nn.softplus(mixed + inner_bias)
        shift, raw = tf.split(tf.tensordot(hidden, outer, 1) / self.width + outer_bias, 2, -1)
        return shift * (1 - fixed), 3 * tf.tanh(raw / 3) * (1 - fixed)

    def _skew_and_log_tail(self, layer: Layer) -> tuple[tf.Tensor, tf.Tensor]:
        return 0.5 * layer[4], 0.5 * tf.tanh(0.5 * layer[5])

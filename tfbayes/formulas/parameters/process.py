"""`Process`: effects that depend on one another, such as a trend's levels or a map's areas."""

import math
from abc import abstractmethod

import numpy as np
import scipy.sparse
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.formulas.coordinates.blocks import Block
from tfbayes.formulas.coordinates.processes import Spectral, Unchanged
from tfbayes.formulas.parameters.component import Component, Estimates
from tfbayes.formulas.parameters.effects import Effects
from tfbayes.ops import random


class Process(Effects):
    """A Gaussian whose precision the `parents` set. Rows read the first of its arrays, `name`.

    Attributes:
        guesses: A rough value of each parent, to start from.
        steps: The time of each flattened effect, if they have one. That order gives a narrow band.
        is_dense: Whether so many effects are linked that their factor is about full.
        seconds: About how long its `entries` and its `log_prior` take, if that is long.
    """

    parents: list[Component]
    guesses: dict[str, Nest]
    steps: np.ndarray | None = None
    is_dense, seconds = False, 0.0

    @property
    def components(self) -> list[Component]:
        return [*self.parents, self]

    @abstractmethod
    def from_noise(self, values: Values, noise: np.ndarray) -> np.ndarray:
        """Flattened draws of the prior, from standard normal noise of shape [draw, size]."""

    def own_variance(self, values: Values) -> float:
        """If the first of two arrays is the second plus independent noise, its variance."""
        return 0.0

    def describe(self) -> dict[str, str]:
        parents = ", ".join(name for each in self.parents for name in each.shapes)
        return {self.name: f"{type(self).__name__}({parents})"}

    def sample_prior(self, count: int, seed: tf.Tensor, earlier: Values) -> Values:
        names = [name for each in self.parents for name in each.shapes]

        def draw(noise: np.ndarray, *parents: np.ndarray) -> np.ndarray:
            return self.from_noise(dict(zip(names, parents, strict=True)), noise)

        noise = random.normal([count, self.size], seed, tf.float64)
        flat = tf.numpy_function(draw, [noise, *map(earlier.get, names)], tf.float64, False)
        return Unchanged(self.shapes).split(tf.ensure_shape(flat, noise.shape))

    def block(self, estimates: Estimates) -> Block:
        own = estimates.get(self.name)
        return Spectral(self.shapes, **own) if own else self.natural_block(estimates)

    def natural_block(self, estimates: Estimates) -> Block:
        return Unchanged(self.shapes)


class Innovations:
    """The precision of effects x for which each of some `matrices @ x` is white noise."""

    def __init__(self, *matrices: scipy.sparse.sparray) -> None:
        products = [scipy.sparse.tril(each.T @ each, format="csr") for each in matrices]
        self.pattern = sum(map(abs, products)).nonzero()  # type: ignore[union-attr]
        self._basis = np.array([each[self.pattern] for each in products])

    def entries(self, *sds: Nest) -> np.ndarray:
        return np.stack(np.broadcast_arrays(*sds), -1) ** -2.0 @ self._basis


def white_noise(values: tf.Tensor, sd: Nest) -> tf.Tensor:
    """The log density of independent normals with a mean of 0 and one `sd`."""
    sd = tf.convert_to_tensor(sd, tf.float64)
    constant = values.shape.num_elements() * (tf.math.log(sd) + 0.5 * math.log(2 * math.pi))
    return -0.5 * tf.reduce_sum(tf.square(values)) / tf.square(sd) - constant

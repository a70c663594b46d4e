"""A noise scale that is learned but does not depend on the inputs."""

import math
from typing import Any

import keras
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Stored
from tfbayes.layers import _checks


@keras.saving.register_keras_serializable(package="tfbayes")
class LearnedNoise(keras.layers.Layer):
    """Appends one learned noise scale for each output, in the form `HeteroscedasticNLL` reads.

    Keras does not train a loss's variables, so the scale lives in this last layer. It is a point
    estimate that maximises the ELBO.

    Args:
        initial_scale: The noise's sd before training, in the units of `y`.
        **kwargs: `name`, `dtype` and the other arguments of `keras.layers.Layer`.
    """

    def __init__(self, initial_scale: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.initial_scale = _checks.positive_float("initial_scale", initial_scale)
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    @property
    def noise_scale(self) -> tf.Tensor:
        """The present sd of each output's noise."""
        return tf.exp(self.log_scale)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        shape = (_checks.known_size(self.name, input_shape, -1),)
        first = keras.initializers.Constant(math.log(self.initial_scale))
        # On the log scale a step changes the noise by the same factor in any units.
        self.log_scale = self.add_weight(name="log_scale", shape=shape, initializer=first)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        raw_scale = tfp.math.softplus_inverse(self.noise_scale)
        return tf.concat([inputs, tf.zeros_like(inputs) + raw_scale], axis=-1)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*input_shape[:-1], 2 * _checks.known_size(self.name, input_shape, -1))

    def get_config(self) -> dict[str, Stored]:
        return {**super().get_config(), "initial_scale": self.initial_scale}

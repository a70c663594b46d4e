"""The variational dense layer."""

from typing import Any

import keras
import tensorflow as tf

from tfbayes.annotations import Stored
from tfbayes.layers import _checks
from tfbayes.layers._variational import VariationalLayer


@keras.saving.register_keras_serializable(package="tfbayes")
class Dense(VariationalLayer):
    """`keras.layers.Dense` with a mean-field Gaussian posterior over its weights.

    Every call draws new weights, in training and outside it. The KL divergence from the prior,
    divided by `num_rows`, joins the model's losses.

    Args:
        units: The size of the outputs' last axis.
        activation: As in Keras.
        num_rows: Required. The number of rows in the whole training set, not in a batch.
        prior_scale: The sd of the zero-mean normal prior on every weight and bias.
        estimator: How training draws weights. `"flipout"` gives each row its own, for steadier
            gradients at twice the arithmetic; `"reparameterization"` draws once a batch.
        use_bias: As in Keras.
        kernel_initializer: Gives the kernel's first mean.
        bias_initializer: Gives the bias's first mean.
        seed: Fixes the sequence of draws. Give each layer its own.
        **kwargs: `name`, `dtype` and the other arguments of `keras.layers.Layer`.
    """

    def __init__(
        self,
        units: int,
        activation: Any = None,
        *,
        num_rows: int | None = None,
        prior_scale: float = 1.0,
        estimator: str = "flipout",
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_rows, prior_scale, estimator, seed, **kwargs)
        self._configure(activation, use_bias, kernel_initializer, bias_initializer)
        self.units = _checks.positive_int("units", units)
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        features = _checks.known_size(self.name, input_shape, -1)
        self._add_posterior((features, self.units))
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: features})

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, Stored]:
        return {**super().get_config(), "units": self.units}

    def _apply_kernel(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.matmul(inputs, kernel)

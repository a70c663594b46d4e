"""What the variational layers share: Gaussian weights, their KL divergence and their draws."""

import math
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes import options
from tfbayes.annotations import Stored
from tfbayes.errors import ModelError
from tfbayes.layers import _checks

_UNSUPPORTED = ("kernel_regularizer", "bias_regularizer", "kernel_constraint", "bias_constraint")


# The KL divergence is a term in the means plus a term in the scales, so it can be two regularisers.
# Keras counts those once a variable; `add_loss` would count a shared layer once a call.
@dataclass(eq=False)
class _KLRegularizer(keras.regularizers.Regularizer):
    prior_scale: float
    num_rows: int
    is_log_scale: bool

    def __call__(self, variable: keras.Variable) -> tf.Tensor:
        values = tf.convert_to_tensor(variable)
        if self.is_log_scale:
            log_ratio = values - math.log(self.prior_scale)
            terms = 0.5 * tf.math.expm1(2 * log_ratio) - log_ratio
        else:
            terms = 0.5 * tf.square(values / self.prior_scale)
        # Keras adds up a model's losses in its default dtype, and refuses any other.
        return tf.cast(tf.reduce_sum(terms) / self.num_rows, keras.config.floatx())


class VariationalLayer(keras.layers.Layer):
    """A linear map with independent Gaussian weights, then an activation.

    A subclass calls `_configure` in `__init__` and `_add_posterior` in `build`.
    """

    _channel_axis = -1

    def __init__(
        self, num_rows: int | None, prior_scale: float, estimator: str, seed: Any, **kwargs: Any
    ) -> None:
        if num_rows is None:
            raise ModelError(
                f"{type(self).__name__} needs `num_rows` to weigh its prior against the data. Pass "
                "the number of rows in the whole training set (not the batch size), as in "
                "`num_rows=len(x_train)`."
            )
        for option in _UNSUPPORTED:
            if kwargs.pop(option, None) is not None:
                raise ModelError(
                    f"`{option}` does not apply to random weights, which their prior regularises. "
                    "Remove it, and lower `prior_scale` to shrink the weights more."
                )
        super().__init__(**kwargs)
        self._num_rows = _checks.positive_int("num_rows", num_rows)
        self._prior_scale = _checks.positive_float("prior_scale", prior_scale)
        self.estimator = options.choice("estimator", estimator, ("flipout", "reparameterization"))
        self.seed = _checks.seed(seed)
        self.seed_generator = keras.random.SeedGenerator(self.seed)

    def _configure(self, activation: Any, use_bias: bool, for_kernel: Any, for_bias: Any) -> None:
        """Take the arguments that a plain Keras layer has too. The last two are initialisers."""
        self.activation = keras.activations.get(activation)
        self.use_bias = bool(use_bias)
        self.kernel_initializer = keras.initializers.get(for_kernel)
        self.bias_initializer = keras.initializers.get(for_bias)

    # Read-only, because a new value would not reach a compiled training step.
    @property
    def num_rows(self) -> int:
        return self._num_rows

    @property
    def prior_scale(self) -> float:
        return self._prior_scale

    def posterior(self) -> dict[str, tfp.distributions.Normal]:
        """The present distributions of `"kernel"` and, where there is one, `"bias"`."""
        if not self.built:
            raise ModelError(f"Layer {self.name!r} has no weights yet. Call or build it first.")
        pairs = {"kernel": (self.kernel_mean, self.kernel_log_scale)}
        if self.use_bias:
            pairs["bias"] = (self.bias_mean, self.bias_log_scale)
        return {
            name: tfp.distributions.Normal(tf.identity(mean), tf.exp(log_scale))
            for name, (mean, log_scale) in pairs.items()
        }

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        # Keras keeps its seeds as int64, and XLA takes only int32.
        seed = tf.cast(self.seed_generator.next(), tf.int32)
        seeds = tf.unstack(tf.random.split(seed, 4, alg="philox"))
        kernel_noise = _noise(self.kernel_log_scale, seeds[0])
        bias_mean = bias_noise = None
        if self.use_bias:
            bias_mean, bias_noise = self.bias_mean, _noise(self.bias_log_scale, seeds[1])

        # Flipout only reduces the gradients' variance. Outside training one draw of the weights
        # serves every row, so that a row's output does not depend on the rest of its batch.
        if training and self.estimator == "flipout":
            flipped = inputs * self._signs(inputs, seeds[2])
            noise = self._affine(flipped, kernel_noise, bias_noise)
            outputs = self._affine(inputs, self.kernel_mean, bias_mean)
            outputs += noise * self._signs(noise, seeds[3])
        else:
            bias = None if bias_mean is None else bias_mean + bias_noise
            outputs = self._affine(inputs, self.kernel_mean + kernel_noise, bias)
        return self.activation(outputs)

    def get_config(self) -> dict[str, Stored]:
        return {
            **super().get_config(),
            "num_rows": self.num_rows,
            "prior_scale": self.prior_scale,
            "estimator": self.estimator,
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "bias_initializer": keras.initializers.serialize(self.bias_initializer),
            "seed": self.seed,
        }

    def _apply_kernel(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def _add_posterior(self, kernel_shape: tuple[int, ...]) -> None:
        # The first draws move the outputs by a tenth of the inputs' size at most, however wide the
        # layer, so that training starts as a plain network's does.
        scale = min(0.01, 0.1 / math.sqrt(math.prod(kernel_shape[:-1])))
        first_log_scale = keras.initializers.Constant(math.log(scale))

        def add(name: str, shape: tuple[int, ...], initializer: object) -> keras.Variable:
            kl = _KLRegularizer(self.prior_scale, self.num_rows, name.endswith("log_scale"))
            return self.add_weight(name=name, shape=shape, initializer=initializer, regularizer=kl)

        # `.keras` files store weights by position: keep this order.
        self.kernel_mean = add("kernel_mean", kernel_shape, self.kernel_initializer)
        self.kernel_log_scale = add("kernel_log_scale", kernel_shape, first_log_scale)
        if self.use_bias:
            self.bias_mean = add("bias_mean", kernel_shape[-1:], self.bias_initializer)
            self.bias_log_scale = add("bias_log_scale", kernel_shape[-1:], first_log_scale)

    def _affine(self, inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
        outputs = self._apply_kernel(inputs, tf.convert_to_tensor(kernel))
        if bias is None:
            return outputs
        shape = [1] * outputs.shape.rank
        shape[self._channel_axis] = -1
        return outputs + tf.reshape(bias, shape)

    def _signs(self, like: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Flipout's random signs: one a row and channel, so all positions see the same weights."""
        shape = [tf.shape(like)[0]] + [1] * (like.shape.rank - 1)
        shape[self._channel_axis] = like.shape[self._channel_axis]
        heads = tf.random.stateless_uniform(shape, seed, alg="philox") < 0.5
        return 2 * tf.cast(heads, like.dtype) - 1


def _noise(log_scale: keras.Variable, seed: tf.Tensor) -> tf.Tensor:
    scale = tf.exp(log_scale)
    # XLA's default generator is several times slower than a named one.
    return scale * tf.random.stateless_normal(scale.shape, seed, dtype=scale.dtype, alg="philox")

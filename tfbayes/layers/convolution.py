"""The variational convolution."""

from typing import Any

import keras
import tensorflow as tf

from tfbayes import options
from tfbayes.annotations import Stored
from tfbayes.errors import ModelError
from tfbayes.layers import _checks
from tfbayes.layers._variational import VariationalLayer

_CONFIG = ("filters", "kernel_size", "strides", "padding", "data_format", "dilation_rate", "groups")
_DATA_FORMATS = ("channels_last", "channels_first")


@keras.saving.register_keras_serializable(package="tfbayes")
class Conv2D(VariationalLayer):
    """`keras.layers.Conv2D` with a mean-field Gaussian posterior over its weights.

    `filters`, `kernel_size`, `strides`, `padding`, `data_format`, `dilation_rate` and `groups` are
    as in Keras. The other arguments are those of `tfbayes.layers.Dense`; `num_rows`, which is
    required, is the number of images in the whole training set.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int | tuple[int, int],
        strides: int | tuple[int, int] = 1,
        padding: str = "valid",
        *,
        num_rows: int | None = None,
        prior_scale: float = 1.0,
        estimator: str = "flipout",
        data_format: str | None = None,
        dilation_rate: int | tuple[int, int] = 1,
        groups: int = 1,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_rows, prior_scale, estimator, seed, **kwargs)
        self._configure(activation, use_bias, kernel_initializer, bias_initializer)
        self.filters = _checks.positive_int("filters", filters)
        self.kernel_size = _checks.positive_pair("kernel_size", kernel_size)
        self.strides = _checks.positive_pair("strides", strides)
        self.padding = options.choice("padding", str(padding).lower(), ("valid", "same"))
        layout = data_format or keras.config.image_data_format()
        self.data_format = options.choice("data_format", layout, _DATA_FORMATS)
        self.dilation_rate = _checks.positive_pair("dilation_rate", dilation_rate)
        self.groups = _checks.positive_int("groups", groups)
        if max(self.strides) > 1 and max(self.dilation_rate) > 1:
            raise ModelError("`strides` and `dilation_rate` cannot both exceed 1. Set one to 1.")
        self._channel_axis = -1 if self.data_format == "channels_last" else 1
        self.input_spec = keras.InputSpec(ndim=4)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        channels = _checks.known_size(self.name, input_shape, self._channel_axis)
        if channels % self.groups or self.filters % self.groups:
            raise ModelError(
                f"Layer {self.name!r} cannot split {channels} channels and {self.filters} filters "
                f"into {self.groups} groups. Choose `groups` to divide both."
            )
        self.compute_output_shape(input_shape)  # Refuses images that are too small.
        self._add_posterior((*self.kernel_size, channels // self.groups, self.filters))
        self.input_spec = keras.InputSpec(ndim=4, axes={self._channel_axis: channels})

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        shape = list(input_shape)
        shape[self._channel_axis] = self.filters
        for i, axis in enumerate((1, 2) if self.data_format == "channels_last" else (2, 3)):
            size = shape[axis]
            if size is None:
                continue
            if self.padding == "valid":
                size -= (self.kernel_size[i] - 1) * self.dilation_rate[i]
            if size < 1:
                raise ModelError(
                    f"The kernel of layer {self.name!r} is larger than its input, of shape "
                    f"{tuple(input_shape)}. Use a smaller kernel or `padding='same'`."
                )
            shape[axis] = (size - 1) // self.strides[i] + 1
        return tuple(shape)

    def get_config(self) -> dict[str, Stored]:
        return {**super().get_config(), **{name: getattr(self, name) for name in _CONFIG}}

    def _apply_kernel(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        geometry = list(self.strides), self.padding, self.data_format, self.dilation_rate
        return keras.ops.conv(inputs, kernel, *geometry)

"""A Keras optimiser as a pure function, so that its state can be checkpointed and replicated."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.errors import private_member
from tfbayes.ops.keras_backend import keras_for


def _stateless_methods() -> dict[str, Callable]:
    """The base methods that Keras overrides on TensorFlow, which breaks `stateless_apply`."""
    base = vars(private_member("keras.src.optimizers.base_optimizer", "BaseOptimizer"))
    overrides = vars(private_member("keras.src.backend.tensorflow.optimizer", "TFOptimizer"))
    return {
        name: base[name]
        for name, member in overrides.items()
        if callable(member) and name in base and not name.startswith(("__", "add_"))
    }


class PureOptimizer:
    """Updates one flat vector with a private copy of `optimizer`, which is left untouched."""

    def __init__(self, optimizer: Any, size: int, dtype: tf.DType) -> None:
        keras = keras_for("A VI step")
        kind = type(type(optimizer).__name__, (type(optimizer),), _stateless_methods())
        self._optimizer = kind.from_config(optimizer.get_config())  # type: ignore[attr-defined]
        self._optimizer.build([keras.Variable(np.zeros(size), dtype=dtype.name, name="flat")])

    def initial_state(self) -> list[np.ndarray]:
        return [np.asarray(variable.numpy()) for variable in self._optimizer.variables]

    def apply(
        self, state: list[tf.Tensor], gradient: tf.Tensor, parameters: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        (parameters,), state = self._optimizer.stateless_apply(state, [gradient], [parameters])
        return parameters, state

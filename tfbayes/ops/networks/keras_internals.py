"""What Keras knows about a network but does not publish. Each raises if Keras has moved it."""

import functools
from typing import TYPE_CHECKING

import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.errors import moved, private_member
from tfbayes.ops.keras_backend import keras_for

if TYPE_CHECKING:
    import keras


def all_layers(network: "keras.Layer") -> "list[keras.Layer]":
    """The network and every layer inside it, however deeply nested."""
    return private_member(network, "_flatten_layers")()


def own_variables(layer: "keras.Layer") -> "list[keras.Variable]":
    """A layer's variables, without those of the layers inside it."""
    kinds = ("_trainable_variables", "_non_trainable_variables")
    return [variable for kind in kinds for variable in private_member(layer, kind)]


def declared_inputs(network: "keras.Layer") -> Nest:
    """The symbolic inputs of a Functional model or a built Sequential one, else None."""
    keras = keras_for("A network")
    if isinstance(network, keras.Sequential) and hasattr(network, "inputs"):
        return network.inputs[0]
    return network.input if isinstance(network, keras.Function) else None


def logits_of(output: tf.Tensor) -> tf.Tensor | None:
    """The input of the Keras sigmoid or softmax that made `output`, else None."""
    _check_tensor_attributes()
    return getattr(output, "_keras_logits", None)


def mask_of(output: tf.Tensor) -> tf.Tensor | None:
    """Which steps of `output` Keras's loss counts, or None if it counts all."""
    _check_tensor_attributes()
    return getattr(output, "_keras_mask", None)


@functools.cache
def _check_tensor_attributes() -> None:
    """Most tensors lack logits and a mask, so look for them on tensors that must have them."""
    keras = keras_for("A network")
    with tf.init_scope():
        ones = tf.ones([1, 1, 2])
        if not hasattr(keras.layers.Masking(name="probe")(ones), "_keras_mask"):
            raise moved("_keras_mask", "keras")
        for activation in (keras.activations.sigmoid, keras.activations.softmax):
            if not hasattr(activation(ones), "_keras_logits"):
                raise moved("_keras_logits", "keras")


def without_optimizer(network: "keras.Layer") -> "keras.Layer":
    """A model with the same layers, whose file would not hold the state of its training."""
    if getattr(network, "optimizer", None) is None:
        return network
    # `copy` would go through a saved file, which a subclassed model may not allow.
    other = object.__new__(type(network))
    vars(other).update(vars(network), optimizer=None, compiled=False)
    return other

"""A Keras network as a pure function of its weights."""

import contextlib
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tfbayes.annotations import Nest
from tfbayes.ops.keras_backend import keras_for
from tfbayes.ops.networks.keras_internals import all_layers

if TYPE_CHECKING:
    import keras

_LOCK = threading.RLock()


def call(network: "keras.Layer", values: Sequence[Nest], x: Nest) -> Nest:
    """Call the network with `values` in place of `network.weights`. No variable is touched."""
    pairs = list(zip(network.weights, values, strict=True))
    with keras_for("A network").StatelessScope(pairs):
        return plain_call(network, x)


def plain_call(network: "keras.Layer", x: Nest) -> Nest:
    """Call the network in inference mode, without cuDNN or mixed precision.

    XLA cannot compile cuDNN's recurrent ops. Sixteen bits would round away the small changes in
    the weights that a posterior consists of.
    """
    with _LOCK, contextlib.ExitStack() as undo:
        changes: list[tuple] = [(each, "dtype_policy", "float32") for each in mixed_layers(network)]
        changes += [(k, "use_cudnn", False) for k in all_layers(network) if hasattr(k, "use_cudnn")]
        for layer, name, value in changes:
            undo.callback(setattr, layer, name, getattr(layer, name))
            setattr(layer, name, value)
        return network(as_inputs(x), training=False)


def mixed_layers(network: "keras.Layer") -> "list[keras.Layer]":
    """The layers that use mixed precision."""
    return [each for each in all_layers(network) if each.dtype_policy.name.startswith("mixed_")]


def as_inputs(x: Nest) -> Nest:
    return list(x) if isinstance(x, tuple) else x


def substitute(values: Sequence[Nest], places: Sequence[int], chosen: Sequence[Nest]) -> list[Nest]:
    """A copy of `values`, with those at the indices `places` replaced by `chosen`."""
    by_place = dict(zip(places, chosen, strict=True))
    return [by_place.get(place, value) for place, value in enumerate(values)]

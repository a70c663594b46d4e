"""What a network's traced graph says of each of its outputs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.ops.networks import keras_call, keras_internals
from tfbayes.runtime.compiled import graphs

_ACTIVATIONS = {"Softmax": "softmax", "Sigmoid": "sigmoid"}
_REARRANGES = frozenset({"Identity", "Reshape", "Squeeze", "ExpandDims", "Cast", "StridedSlice"})
_REARRANGES |= {"Transpose"}
_POSITIVE = frozenset({"Exp", "Softplus", "Relu", "Sigmoid", "Softmax"})
_JOINS = frozenset({"ConcatV2", "Pack"})
_AVERAGES = frozenset({"AddV2", "AddN", "Mul", "RealDiv", "Mean", "Max", "Maximum"})


class Output(NamedTuple):
    """One output of a network.

    Attributes:
        name: Its key in a dict of outputs, or else its layer's name, if Keras knows one.
        shape: The shape of one row.
        activation: "softmax" or "sigmoid" if it is made of the probabilities that one gave.
        is_positive: Whether it ends in an activation that only gives positive values.
        has_logits: Whether the input of that activation is within reach.
        is_masked: Whether Keras's loss leaves out some of its steps.
        sources: For each head that it joins, the places in `network.weights` that the head uses.
    """

    name: str | None
    shape: tuple[int, ...]
    activation: str | None
    is_positive: bool
    has_logits: bool
    is_masked: bool
    sources: list[set[int]]


class Anatomy(NamedTuple):
    """A traced network.

    Attributes:
        outputs: In the order of `tf.nest.flatten`, which sorts a dict by its keys.
        keys: The keys of a dict of outputs, in the network's own order.
        ops: The kinds of op in its graph.
        row_cost: About how many numbers one row takes.
    """

    outputs: list[Output]
    keys: list[str]
    ops: frozenset[str]
    row_cost: int


def dissect(network: Any, values: list[np.ndarray], x: Any, example: Any) -> Anatomy:
    """`example` holds the network's outputs for the rows `x`."""
    parts, outputs = [np.asarray(each) for each in tf.nest.flatten(example)], []
    keys = list(example) if isinstance(example, Mapping) and len(example) == len(parts) else []
    names = sorted(keys) or getattr(network, "output_names", None) or []
    names = names if len(names) == len(parts) else [None] * len(parts)

    def look(values: list[tf.Tensor], x: Any) -> list[tf.Tensor]:
        places = {value.op: place for place, value in enumerate(values)}
        traced = tf.nest.flatten(keras_call.call(network, values, x))
        for name, part, numbers in zip(names, traced, parts, strict=True):
            # An average of probabilities stays between 0 and 1, and a rescaled sigmoid does not.
            is_share = bool(np.all((numbers >= 0) & (numbers <= 1)))
            ends = _heads(part, _REARRANGES | _JOINS | (_AVERAGES if is_share else set()))
            kinds = [_ACTIVATIONS.get(each.op.type) for each in ends]
            mask = keras_internals.mask_of(part)
            heads = _heads(part, _REARRANGES | _JOINS | set(_ACTIVATIONS))
            outputs.append(
                Output(
                    name,
                    tuple(numbers.shape[1:]) or (1,),
                    _activation(part, kinds),
                    any(k.op.type in _POSITIVE for k in _heads(part, _REARRANGES | _JOINS)),
                    keras_internals.logits_of(part) is not None,
                    mask is not None and 1 < mask.shape.rank <= part.shape.rank,
                    [{places[op] for op in graphs.upstream(k) if op in places} for k in heads],
                )
            )
        return traced

    concrete = graphs.trace(look, values, x)
    row_cost = graphs.cost(concrete) // tf.nest.flatten(x)[0].shape[0] + 1
    return Anatomy(outputs, keys, graphs.op_types(concrete), row_cost)


def _activation(output: tf.Tensor, of_averaged: list[str | None]) -> str | None:
    """One of the joined heads is enough. Of what is averaged, all must be probabilities."""
    joined = [_ACTIVATIONS.get(each.op.type) for each in _heads(output, _REARRANGES | _JOINS)]
    return next(filter(None, joined), of_averaged[0] if of_averaged and all(of_averaged) else None)


def _heads(output: tf.Tensor, through: Any) -> list[tf.Tensor]:
    """The tensors that `output` is made of by ops of the kinds in `through`, constants aside."""
    ops = graphs.upstream(output, lambda op, each: op.type in through and each.dtype.is_floating)
    return [op.outputs[0] for op in ops if op.type not in through and op.type != "Const"]

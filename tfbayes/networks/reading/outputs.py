"""What a network's traced graph says of each of its outputs."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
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
        activation: "softmax" or "sigmoid", if the output consists of such probabilities.
        is_positive: Whether it ends in an activation that only gives positive values.
        has_logits: Whether the logits before that activation can be recovered.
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


def dissect(network: Any, values: list[np.ndarray], x: Nest, example: Nest) -> Anatomy:
    """Trace the network at the rows `x`, whose outputs are `example`, and describe it."""
    parts = [np.asarray(each) for each in tf.nest.flatten(example)]
    outputs: list[Output] = []
    keys = list(example) if isinstance(example, Mapping) and len(example) == len(parts) else []
    names = sorted(keys) or getattr(network, "output_names", None) or []
    names = names if len(names) == len(parts) else [None] * len(parts)

    def look(values: list[tf.Tensor], x: Nest) -> list[tf.Tensor]:
        places = {value.op: place for place, value in enumerate(values)}
        traced = tf.nest.flatten(keras_call.call(network, values, x))
        outputs.extend(_describe(*each, places) for each in zip(names, traced, parts, strict=True))
        return traced

    concrete = graphs.trace(look, values, x)
    row_cost = graphs.cost(concrete) // tf.nest.flatten(x)[0].shape[0] + 1
    return Anatomy(outputs, keys, graphs.op_types(concrete), row_cost)


def _describe(name: str | None, output: tf.Tensor, example: np.ndarray, places: dict) -> Output:
    # An average of probabilities stays between 0 and 1, and a rescaled sigmoid does not.
    averages = _AVERAGES if np.all((example >= 0) & (example <= 1)) else frozenset()
    joined = [each.op.type for each in _heads(output)]
    averaged = [_ACTIVATIONS.get(each.op.type) for each in _heads(output, averages)]
    # One joined head of probabilities is enough, but all terms of an average must be such.
    of_average = averaged[0] if averaged and all(averaged) else None
    heads, mask = _heads(output, _ACTIVATIONS), keras_internals.mask_of(output)
    return Output(
        name,
        tuple(example.shape[1:]) or (1,),
        next(filter(None, map(_ACTIVATIONS.get, joined)), of_average),
        not _POSITIVE.isdisjoint(joined),
        keras_internals.logits_of(output) is not None,
        mask is not None and 1 < mask.shape.rank <= output.shape.rank,
        [{places[op] for op in graphs.upstream(head) if op in places} for head in heads],
    )


def _heads(output: tf.Tensor, also: Iterable[str] = ()) -> list[tf.Tensor]:
    """Walk back from `output` past reshapes, joins and the ops in `also`. Constants are dropped."""
    through = _JOINS.union(_REARRANGES, also)
    ops = graphs.upstream(output, lambda op, each: op.type in through and each.dtype.is_floating)
    return [op.outputs[0] for op in ops if op.type not in through and op.type != "Const"]

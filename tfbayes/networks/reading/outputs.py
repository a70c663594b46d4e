"""What a network's traced graph, its values and its loss say of each of its outputs."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.networks.reading.losses import Loss, compiled_losses
from tfbayes.ops.networks import keras_call, keras_internals
from tfbayes.runtime.compiled import graphs, rehearsal

_ACTIVATIONS = {"Softmax": "softmax", "Sigmoid": "sigmoid"}
_REARRANGES = frozenset({"Identity", "Reshape", "Squeeze", "ExpandDims", "Cast", "StridedSlice"})
_REARRANGES |= {"Transpose"}
_POSITIVE = frozenset({"Exp", "Softplus", "Relu", "Sigmoid", "Softmax"})
_JOINS = frozenset({"ConcatV2", "Pack"})
# Outputs that stay in a range when the weights move by these multiples of their size are bound to.
_SHAKES = (1, -1, 10, -10)
# Clipping leaves probabilities that add up to a little more than 1.
_SUM_TOLERANCE = 0.02


class Output(NamedTuple):
    """One output of a network.

    Attributes:
        name: Its key in a dict of outputs, or else its layer's name, if Keras knows one.
        shape: The shape of one row.
        activation: "softmax" or "sigmoid", if any part of it consists of such probabilities.
        is_probability: Whether all of it does, however they are computed.
        is_positive: Whether any part of it can never be negative.
        least: Its least value on some training rows.
        has_logits: Whether Keras keeps the logits before its activation.
        is_masked: Whether Keras's loss leaves out some of its steps.
        sources: For each head that it joins, the places in `network.weights` that the head uses.
        loss: The loss that it was compiled with, if any.
    """

    name: str | None
    shape: tuple[int, ...]
    activation: str | None
    is_probability: bool
    is_positive: bool
    least: float
    has_logits: bool
    is_masked: bool
    sources: list[set[int]]
    loss: Loss | None = None


class Anatomy(NamedTuple):
    """A traced network.

    Attributes:
        outputs: In the order of `tf.nest.flatten`, which sorts a dict by its keys.
        keys: The keys of a dict of outputs, in the network's own order.
        ops: The kinds of op in its graph.
        row_cost: About how many numbers one row takes.
        tables: The places in `network.weights` of the tensors whose entries are looked up by index.
    """

    outputs: list[Output]
    keys: list[str]
    ops: frozenset[str]
    row_cost: int
    tables: set[int]


def dissect(network: Any, values: list[np.ndarray], x: Nest, example: Nest) -> Anatomy:
    """Trace the network at the rows `x`, whose outputs are `example`, and describe it."""
    parts = [np.asarray(each) for each in tf.nest.flatten(example)]
    outputs: list[Output] = []
    ends: list[set[str]] = []
    tables: set[int] = set()
    keys = list(example) if isinstance(example, Mapping) and len(example) == len(parts) else []
    names = sorted(keys) or getattr(network, "output_names", None) or []
    names = names if len(names) == len(parts) else [None] * len(parts)

    def look(values: list[tf.Tensor], x: Nest) -> list[tf.Tensor]:
        places = {value.op: place for place, value in enumerate(values)}
        traced = tf.nest.flatten(keras_call.call(network, values, x))
        outputs.extend(_describe(*each, places) for each in zip(names, traced, parts, strict=True))
        ends.extend({head.op.type for head in _heads(each)} for each in traced)
        lookups = (k for k in traced[0].graph.get_operations() if k.type in rehearsal.INDEXING_OPS)
        read = (each.op for op in lookups for each in _heads(op.inputs[0]))
        tables.update(places[op] for op in read if op in places)
        return traced

    concrete = graphs.trace(look, values, x)
    row_cost = graphs.cost(concrete) // tf.nest.flatten(x)[0].shape[0] + 1
    for size in _SHAKES:
        if not any(k.is_positive and not k.has_logits for k in outputs):
            break
        found = concrete(
            _shaken(network, values, size), tf.nest.map_structure(tf.convert_to_tensor, x)
        )
        outputs = [_bounded_by(k, part.numpy()) for k, part in zip(outputs, found, strict=True)]
    losses = compiled_losses(network, names, [each.shape for each in outputs])
    outputs = list(map(_completed, outputs, ends, parts, losses))
    return Anatomy(outputs, keys, graphs.op_types(concrete), row_cost, tables)


def _describe(name: str | None, output: tf.Tensor, example: np.ndarray, places: dict) -> Output:
    """Describe an output by its graph. Its range is that of the `example`, until it is shaken."""
    activations = (_ACTIVATIONS.get(each.op.type) for each in _heads(output))
    activation = next(filter(None, activations), None)
    heads, mask = _heads(output, _ACTIVATIONS), keras_internals.mask_of(output)
    is_of_last_axis = activation == "sigmoid" or (activation == "softmax" and _adds_up(example))
    unbounded = Output(
        name,
        tuple(example.shape[1:]) or (1,),
        activation,
        True,
        True,
        float(example.min()),
        is_of_last_axis and keras_internals.logits_of(output) is not None,
        mask is not None and 1 < mask.shape.rank <= output.shape.rank,
        [{places[op] for op in graphs.upstream(head) if op in places} for head in heads],
    )
    return _bounded_by(unbounded, example)


def _bounded_by(output: Output, values: np.ndarray) -> Output:
    is_positive = output.is_positive and not np.any(values < 0)
    is_probability = is_positive and output.is_probability and not np.any(values > 1 + 1e-3)
    return output._replace(is_positive=is_positive, is_probability=is_probability)


def _completed(output: Output, ends: set[str], example: np.ndarray, loss: Loss | None) -> Output:
    """Add what the values show, and the loss. `ends` are the kinds of op that its heads end in."""
    if output.is_probability and not output.has_logits:
        is_softmax = output.shape[-1] > 1 and _adds_up(example)
        output = output._replace(activation="softmax" if is_softmax else "sigmoid")
    is_positive = output.is_positive or not _POSITIVE.isdisjoint(ends)
    return output._replace(is_positive=is_positive, loss=loss)


def _adds_up(example: np.ndarray) -> bool:
    """Whether the last axis adds up to 1, except at masked steps, where it may be all 0."""
    sums = example.sum(-1)
    return bool(np.all((np.abs(sums - 1) < _SUM_TOLERANCE) | (sums == 0)))


def _shaken(network: Any, values: list[np.ndarray], size: float) -> list[tf.Tensor]:
    """The weights with noise added, except to a normalisation's variance, which stays positive."""
    rng = np.random.default_rng(0)

    def shake(variable: Any, value: np.ndarray) -> tf.Tensor:
        if value.dtype.kind != "f" or "variance" in variable.name:
            return tf.constant(value)
        scale = np.sqrt(np.mean(np.square(value))) if value.ndim > 1 else 1
        return tf.constant(value + size * scale * rng.standard_normal(value.shape), value.dtype)

    return list(map(shake, network.weights, values))


def _heads(output: tf.Tensor, also: Iterable[str] = ()) -> list[tf.Tensor]:
    """Walk back from `output` past reshapes, joins and the ops in `also`. Constants are dropped."""
    through = _JOINS.union(_REARRANGES, also)
    ops = graphs.upstream(output, lambda op, each: op.type in through and each.dtype.is_floating)
    return [op.outputs[0] for op in ops if op.type not in through and op.type != "Const"]

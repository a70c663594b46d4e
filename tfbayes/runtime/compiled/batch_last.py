"""`tf.vectorized_map`, with faster forms of the ops that hierarchical models are made of.

TensorFlow gives each member of the batch its own copy of a gather's indices. With the batch as the
last axis, one index moves neighbouring numbers, which is about three times as fast on a CPU.
Many numbers that share a divisor, as under a normal's scale, are multiplied by its reciprocal.
"""

import itertools
import threading
from collections.abc import Callable

import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.errors import moved, private_member

_PFOR = "tensorflow.python.ops.parallel_for.pfor"
_MIN_NUMBERS_PER_DIVISOR = 16
_LOCK = threading.RLock()


def vectorized_map(fn: Callable[[Nest], Nest], points: Nest) -> Nest:
    # TensorFlow has no public way to choose how an op is vectorised, so swap its converters.
    registry = private_member(_PFOR, "_pfor_converter_registry")
    if missing := _FASTER.keys() - registry.keys():
        raise moved(f"the converter of {min(missing)}", _PFOR)
    with _LOCK:
        defaults = {name: registry[name] for name in _FASTER}
        registry.update({name: _converter(_FASTER[name], defaults[name]) for name in _FASTER})
        try:
            return tf.vectorized_map(fn, points, warn=False)
        finally:
            registry.update(defaults)


def _converter(faster: Callable[..., tf.Tensor | None], default: Callable) -> Callable:
    """A pfor converter that uses `default` on other threads, and where `faster` gives None."""
    thread = threading.get_ident()

    def convert(call: object) -> object:
        if threading.get_ident() != thread:
            return default(call)
        inputs = private_member(call, "inputs")
        tensors = [private_member(each, "t") for each in inputs]
        has_batch = [private_member(each, "is_stacked") for each in inputs]
        result = faster(private_member(call, "op"), tensors, has_batch)
        return default(call) if result is None else private_member(_PFOR, "wrap")(result)

    return convert


def _index(op: tf.Operation, inputs: list[tf.Tensor], has_batch: list[bool]) -> tf.Tensor | None:
    """A gather or a segment sum of batched values at shared indices, with the batch axis last."""
    values, indices, axis_or_count = inputs
    if has_batch != [True, False, False] or values.shape.rank is None or not indices.shape.rank:
        return None
    order = [*range(1, values.shape.rank), 0]
    if op.type == "UnsortedSegmentSum":
        result = tf.math.unsorted_segment_sum(tf.transpose(values, order), indices, axis_or_count)
    elif tf.get_static_value(axis_or_count) == 0 and not op.get_attr("batch_dims"):
        result = tf.gather(tf.transpose(values, order), indices)
    else:
        return None
    rank = result.shape.rank
    return None if rank is None else tf.transpose(result, [rank - 1, *range(rank - 1)])


def _divide(op: tf.Operation, inputs: list[tf.Tensor], has_batch: list[bool]) -> tf.Tensor | None:
    sizes = [each.shape.num_elements() for each in op.inputs]
    if None in sizes or sizes[0] < _MIN_NUMBERS_PER_DIVISOR * sizes[1]:
        return None
    factors = [inputs[0], tf.math.reciprocal(inputs[1])]
    for at in itertools.compress((0, 1), has_batch):
        # New axes after the batch axis let the factors broadcast as they do for one point.
        for _ in range(op.outputs[0].shape.rank - op.inputs[at].shape.rank):
            factors[at] = tf.expand_dims(factors[at], 1)
    return factors[0] * factors[1]


_FASTER = {"GatherV2": _index, "UnsortedSegmentSum": _index, "RealDiv": _divide}

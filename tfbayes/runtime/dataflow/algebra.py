"""Nodes of arithmetic, which are simplified as they are made.

Factors that all entries share are kept outermost, where they merge and leave sums. Such regrouping
is done only in float64, whose range and precision have room for it.
"""

import math
from collections.abc import Callable, Iterable
from itertools import permutations

import numpy as np
import tensorflow as tf

from tfbayes.runtime.dataflow.node import Node, constant, make
from tfbayes.runtime.dataflow.shapes import aligned, broadcast, reshape, unbroadcast

_IN_NUMPY: dict[str, Callable] = {
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Square": np.square,
    "Sqrt": np.sqrt,
    "Log": np.log,
    "Exp": np.exp,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "Greater": np.greater,
    "Cast": np.asarray,
}


def apply(op: str, *inputs: Node | float, dtype: tf.DType | None = None) -> Node:
    """An elementwise op, by its name in TensorFlow. Its dtype is by default its last input's."""
    own = [each for each in inputs if isinstance(each, Node)][-1].dtype
    nodes = [each if isinstance(each, Node) else constant(each, own) for each in inputs]
    shape = np.broadcast_shapes(*(each.shape for each in nodes))
    nodes, dtype = [unbroadcast(each) for each in nodes], dtype or own
    if op in _IN_NUMPY and all(each.value is not None and each.dtype.is_floating for each in nodes):
        with np.errstate(all="ignore"):
            return broadcast(constant(_IN_NUMPY[op](*(k.value for k in nodes)), dtype), shape)
    simpler = _without_identity(op, nodes, dtype)
    if simpler is None and own == tf.float64 and any(each.varies for each in nodes):
        simpler = _regrouped(op, nodes)
    return broadcast(simpler or _as_written(op, nodes, dtype), shape)


def times(a: Node | float, b: Node | float) -> Node:
    return apply("Mul", a, b)


def plus(a: Node | float, b: Node | float) -> Node:
    return apply("AddV2", a, b)


def _as_written(op: str, inputs: list[Node], dtype: tf.DType) -> Node:
    return make(op, inputs, np.broadcast_shapes(*(each.shape for each in inputs)), dtype)


def _without_identity(op: str, inputs: list[Node], dtype: tf.DType) -> Node | None:
    first, last = inputs[0], inputs[-1]
    match op:
        case "Mul" | "RealDiv" | "Pow" if last.equals(1):
            return first
        case "AddV2" | "Sub" if last.equals(0):
            return first
        case "Mul" | "AddV2" if first.equals(op == "Mul"):
            return last
        case "Cast" if first.dtype == dtype:
            return first
        case "Pow" if last.equals(2):
            return apply("Square", first)
        case "MulNoNan" if last.value is not None and last.value.all():
            return times(first, last)
        case "SelectV2" if first.value is not None and first.value.all() == first.value.any():
            return inputs[1] if first.value.all() else last
        case "Xlogy" | "Xlog1py" | "Xdivy" if first.equals(0):
            return first
        case "MulNoNan" if last.equals(0):
            return last
        case "SquaredDifference":
            return apply("Square", apply("Sub", first, last))
    return None


def _regrouped(op: str, inputs: list[Node]) -> Node | None:
    first, last = inputs[0], inputs[-1]
    match op:
        case "Neg":
            return times(first, -1)
        case "RealDiv":
            return times(first, apply("Reciprocal", last))
        case "Log" if first.op == "Exp":
            return first.inputs[0]
        case "Less" | "GreaterEqual" if first.op == "Exp" and last.equals(0):
            # Not the other comparisons, which may guard against its underflow.
            return constant(op != "Less", tf.bool)
        case "Mul":
            return _product(first, last)
        case "Square" if factor := _factor(first):
            return times(apply("Square", first.inputs[0]), apply("Square", factor))
        case "AddV2" | "Sub" if (factor := _factor(first)) and factor is _factor(last):
            return times(apply(op, first.inputs[0], last.inputs[0]), factor)
        case "AddV2" if (factor := _factor(last)) and factor.equals(-1):
            return apply("Sub", first, last.inputs[0])
        case "AddV2" if (factor := _factor(first)) and factor.equals(-1):
            return apply("Sub", last, first.inputs[0])
    return None


def _weight(x: Node) -> tuple[bool, bool]:
    return x.size > 1, x.varies


def _factor(x: Node) -> Node | None:
    """The one number that a product multiplies the rest by."""
    if x.op != "Mul" or not x.varies:
        return None
    rest, factor = x.inputs
    return factor if factor.size == 1 and _weight(factor) < _weight(rest) else None


def _product(a: Node, b: Node) -> Node:
    a, b = sorted((a, b), key=_weight, reverse=True)
    if b.equals(0):
        return b
    if a is b:
        return apply("Square", a)
    if left := _cancelled(a, b) or _cancelled(b, a):
        return left
    if a.op == "Mul" and a.varies and not (a.inputs[1].varies or b.varies):
        return times(a.inputs[0], times(a.inputs[1], b))
    if factor := _factor(a):
        rest = a.inputs[0]
        if b.size == 1 and _weight(b) < _weight(rest):
            return times(rest, times(factor, b))
        return times(times(rest, b), factor)
    if (factor := _factor(b)) and (b.size > 1 or a.size == 1):
        return times(times(a, b.inputs[0]), factor)
    return _as_written("Mul", [a, b], a.dtype)


def _cancelled(x: Node, factor: Node) -> Node | None:
    """What is left of a product, if `factor` is the reciprocal of `x` or of a factor of it."""

    def is_inverse(part: Node) -> bool:
        both_ways = permutations((part, factor))
        return any(one.op == "Reciprocal" and one.inputs[0] is other for one, other in both_ways)

    if is_inverse(x):
        return constant(1, x.dtype)
    pairs = permutations(x.inputs) if x.op == "Mul" else ()
    return next((rest for part, rest in pairs if is_inverse(part)), None)


def reduce(op: str, x: Node, axes: Iterable[int]) -> Node:
    """A reduction, by its name in TensorFlow. The result keeps the axes, with a size of 1."""
    axes = tuple(sorted({k % len(x.shape) for k in axes if x.shape[k] != 1}))
    shape = tuple(1 if at in axes else size for at, size in enumerate(x.shape))
    if not axes:
        return x
    if op == "Sum" and (simpler := _sum(x, axes, shape)):
        return broadcast(simpler, shape)
    return make(op, [x], shape, x.dtype, axes)


def _sum(x: Node, axes: tuple[int, ...], shape: tuple[int, ...]) -> Node | None:
    def of(part: Node) -> Node:
        return reduce("Sum", broadcast(part, x.shape), axes)

    if x.value is not None:
        return constant(x.value.sum(axes, keepdims=True), x.dtype)
    if x.op == "Broadcast":
        inner = reshape(x.inputs[0], aligned(x.inputs[0], len(shape)))
        count = math.prod(x.shape[at] for at in axes if inner.shape[at] == 1)
        return times(reduce("Sum", inner, axes), count)
    if x.op == "Reshape" and math.prod(shape) == 1:
        return reshape(reduce("Sum", x.inputs[0], range(len(x.inputs[0].shape))), shape)
    if x.dtype != tf.float64 or not x.varies:
        return None
    if x.op == "Mul" and all(aligned(x.inputs[1], len(shape))[at] == 1 for at in axes):
        return times(of(x.inputs[0]), x.inputs[1])
    if x.op in ("AddV2", "Sub") and any(not k.varies or k.size < x.size for k in x.inputs):
        return apply(x.op, *map(of, x.inputs))
    return None


def segment_sum(x: Node, segments: Node, count: int) -> Node:
    shape = (count, *x.shape[len(segments.shape) :])
    return _linear(x, lambda own: make("SegmentSum", [own, segments], shape, x.dtype))


def matmul(matrix: Node, x: Node, is_transposed: bool = False) -> Node:
    """A matrix that does not vary, times `x` along the first axis of `x`."""
    shape = (matrix.shape[is_transposed], *x.shape[1:])
    return _linear(x, lambda own: make("MatMul", [matrix, own], shape, x.dtype, is_transposed))


def _linear(x: Node, fn: Callable[[Node], Node]) -> Node:
    """Apply a linear map, and only afterwards any factor of `x`, if that is then less work."""
    inner = x.inputs[0] if x.op == "Reshape" else x
    if x.dtype == tf.float64 and (factor := _factor(inner)) and inner.inputs[0].varies:
        mapped = fn(reshape(inner.inputs[0], x.shape))
        if mapped.size < x.size:
            return times(mapped, reshape(factor, ()))
    return fn(x)

"""Nodes of one point as TensorFlow's ops on a batch of points.

The batch is the last axis. So broadcasting and reductions keep their axes, and one index of a
gather moves neighbouring numbers, which is about three times as fast on a CPU. A number that
varies is held as a row, of shape [1, batch].
"""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.runtime.dataflow.node import Node, Shape, constant, in_order, make
from tfbayes.runtime.dataflow.shapes import aligned

REDUCTIONS = frozenset({"Sum", "Max", "Min", "All", "Any"})
# TensorFlow's name for each op on matrices, and those of its flags.
MATRIX_OPS = {
    "MatrixProduct": ("BatchMatMulV2", "adj_x", "adj_y"),
    "TriangularSolve": ("MatrixTriangularSolve", "lower", "adjoint"),
    "Cholesky": ("Cholesky",),
}
_WITHOUT_TYPE = frozenset({"LogicalAnd", "LogicalOr", "LogicalNot", "All", "Any"})
# Past this size, reading a whole array takes longer than broadcasting a part of it.
_MOST_SPREAD = 2**14
# To transpose so many numbers, TensorFlow wakes its threads, which takes longer than a gather.
_GATHERED_SIZES = range(1500, 2**14)


def lower(
    outputs: Sequence[Node], count: int, is_light: bool = False
) -> tuple[list[Node], dict[Node, Node]]:
    """The outputs with a first axis of `count` points, and each varying argument with one too.

    `is_light` is for a plain graph, whose nodes that do not vary will be worked out ahead.
    """
    lowered: dict[Node, Node] = {}
    arguments = {}
    for node in in_order(outputs, lambda k: k.inputs[:1] if k.op == "Custom" else k.inputs):
        if node.op == "Argument" and node.varies:
            arguments[node] = Node("Argument", (), (count, *node.shape), node.dtype, varies=True)
            rows = _swapped(_reshape(arguments[node], (count, node.size)), is_light)
            lowered[node] = _reshape(rows, _batched(node.shape, count))
        elif node.op == "Custom":
            lowered[node] = _over_batch(lowered[node.inputs[0]], node.inputs[0], count)
        else:
            inputs = [lowered[each] for each in node.inputs]
            batch = (count,) * node.varies
            lowered[node] = _lowered(node, inputs, batch, is_light) if inputs else node

    def batch_first(node: Node) -> Node:
        columns = _reshape(_over_batch(lowered[node], node, count), (node.size, count))
        return _reshape(_swapped(columns, is_light), (count, *node.shape))

    return [*map(batch_first, outputs)], arguments


def lower_fixed(outputs: Sequence[Node]) -> list[Node]:
    """Nodes that do not vary, as they are."""
    batched, _ = lower(outputs, 1)
    return [_reshape(own, node.shape) for own, node in zip(batched, outputs, strict=True)]


def _batched(shape: Shape, count: int) -> Shape:
    return (*(shape or (1,)), count)


def _op(
    name: str, inputs: Sequence[Node], shape: Shape, dtype: tf.DType, **attributes: Nest
) -> Node:
    if name not in _WITHOUT_TYPE | {"Cast", "GatherV2", "GatherNd"}:
        attributes.setdefault("T", dtype)
    return make(name, inputs, shape, dtype, ("lowered", tuple(attributes.items()), 0))


def _static(value: Nest) -> Node:
    """A shape, an axis or a count, which XLA must know as it compiles."""
    return make("Static", [], np.shape(value), tf.int32, value)


def _reshape(x: Node, shape: Shape) -> Node:
    x = x.inputs[0] if x.op == "Reshape" else x
    if x.shape == shape:
        return x
    if x.value is not None:
        return constant(x.value.reshape(shape), x.dtype)
    return _op("Reshape", [x, _static(shape)], shape, x.dtype)


def _swapped(matrix: Node, is_light: bool) -> Node:
    shape = matrix.shape[::-1]
    if 1 in shape:
        return _reshape(matrix, shape)
    if matrix.op in ("Transpose", "GatherNd") and matrix.varies:
        return _reshape(matrix.inputs[0], shape)
    if not (is_light and matrix.size in _GATHERED_SIZES):
        return _op("Transpose", [matrix, _static((1, 0))], shape, matrix.dtype)
    places = constant(np.arange(matrix.size).reshape(matrix.shape).T[..., None], tf.int32)
    types = {"Tparams": matrix.dtype, "Tindices": tf.int32}
    return _op("GatherNd", [_reshape(matrix, (matrix.size,)), places], shape, matrix.dtype, **types)


def _broadcast(x: Node, shape: Shape) -> Node:
    if x.size == math.prod(shape):
        return _reshape(x, shape)
    return _op("BroadcastTo", [x, _static(shape)], shape, x.dtype)


def _beside_batch(x: Node, node: Node) -> Node:
    """`x`, the lowered `node`, in a shape that broadcasts against a batch."""
    return x if node.varies else _reshape(x, (*node.shape, 1) if node.size > 1 else ())


def _over_batch(x: Node, node: Node, count: int) -> Node:
    return _broadcast(_beside_batch(x, node), _batched(node.shape, count))


def _lowered(node: Node, inputs: list[Node], batch: Shape, is_light: bool) -> Node:
    """`batch` holds the number of points, or is empty if the node does not vary."""
    x, last, dtype = inputs[0], inputs[-1], node.dtype
    shape = _batched(node.shape, *batch) if batch else node.shape
    if isinstance(node.detail, tuple) and node.detail[0] == "given":
        return make(node.op, inputs, shape, dtype, node.detail)
    match node.op:
        case "Reshape" | "StopGradient":
            return _reshape(x, shape)
        case "Broadcast":
            return _broadcast(x, shape)
        case "Slice":
            begin = _static((node.detail, 0)[: len(shape)])
            return _op("Slice", [x, begin, _static(shape)], shape, dtype, Index=tf.int32)
        case "Concat":
            if batch:
                inputs = [_over_batch(*k, *batch) for k in zip(inputs, node.inputs, strict=True)]
            return _op("ConcatV2", [*inputs, _static(0)], shape, dtype, N=len(inputs))
        case "Take" | "Gather":
            types = {"Tparams": dtype, "Tindices": last.dtype, "Taxis": tf.int32}
            own = last.shape + x.shape[1:]
            return _reshape(_op("GatherV2", [x, last, _static(0)], own, dtype, **types), shape)
        case "SegmentSum":
            arguments = [_reshape(x, node.inputs[0].shape + batch), last, _static(shape[0])]
            return _op("UnsortedSegmentSum", arguments, shape, dtype, Tindices=last.dtype)
        case "MatMul":
            return _reshape(_matmul(x, last, node.detail), shape)
        case on_matrices if on_matrices in MATRIX_OPS:
            return _reshape(_on_matrices(node, inputs, batch, is_light), shape)
        case "Cumsum":
            axis, is_exclusive, is_reversed = node.detail
            flags = {"exclusive": is_exclusive, "reverse": is_reversed}
            return _op("Cumsum", [x, _static(axis)], shape, dtype, **flags)
        case "Cast":
            return _op("Cast", inputs, shape, dtype, SrcT=x.dtype, DstT=dtype)
        case reduction if reduction in REDUCTIONS:
            return _op(reduction, [x, _static(node.detail)], shape, dtype, keep_dims=True)
    if batch:
        inputs = [_beside_batch(*each) for each in zip(inputs, node.inputs, strict=True)]
    return _reshape(_elementwise(node, inputs, is_light and node.varies), shape)


def _elementwise(node: Node, inputs: list[Node], spreads: bool) -> Node:
    """With `spreads`, small fixed inputs are broadcast ahead, as that is most of an op's time."""
    name, shape = node.op, np.broadcast_shapes(*(each.shape for each in inputs))
    if name.endswith("Grad"):  # These do not broadcast.
        inputs = [_broadcast(each, shape) for each in inputs]
    elif spreads and math.prod(shape) <= _MOST_SPREAD:
        is_select = name == "SelectV2"
        inputs = [
            k if k.varies or not (k.shape or is_select) else _broadcast(k, shape) for k in inputs
        ]
        name = "Select" if is_select and all(k.shape == shape for k in inputs) else name
    types = {} if name in _WITHOUT_TYPE else {"T": inputs[-1].dtype}
    return _op(name, inputs, shape, node.dtype, **types)


def _on_matrices(node: Node, inputs: list[Node], batch: Shape, is_light: bool) -> Node:
    """These ops need the batch as their first axis, unless it can join the columns of a solve."""
    name, *flags = MATRIX_OPS[node.op]
    attributes = dict(zip(flags, node.detail or (), strict=True))
    if not batch:
        return _op(name, inputs, node.shape, node.dtype, **attributes)
    if node.op == "TriangularSolve" and not node.inputs[0].varies and len(node.shape) == 2:
        columns = _reshape(inputs[1], (node.shape[0], node.shape[1] * batch[0]))
        return _op(name, [inputs[0], columns], columns.shape, node.dtype, **attributes)

    def batch_first(x: Node, own: Node) -> Node:
        rows = _swapped(_reshape(x, (own.size, *batch)), is_light)
        return _reshape(rows, batch + aligned(own, len(node.shape)))

    pairs = zip(inputs, node.inputs, strict=True)
    inputs = [batch_first(x, own) if own.varies else x for x, own in pairs]
    found = _op(name, inputs, batch + node.shape, node.dtype, **attributes)
    return _swapped(_reshape(found, (*batch, node.size)), is_light)


def _matmul(matrix: Node, x: Node, is_transposed: bool) -> Node:
    columns = _reshape(x, (x.shape[0], math.prod(x.shape[1:])))
    shape = matrix.shape[is_transposed], columns.shape[1]
    return _op("MatMul", [matrix, columns], shape, x.dtype, transpose_a=is_transposed)

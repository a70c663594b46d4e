"""Reading a traced TensorFlow graph into nodes."""

import functools
import inspect
import itertools
import math
import threading
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.errors import private_member
from tfbayes.runtime.compiled.graphs import CALL_OPS
from tfbayes.runtime.dataflow import matrices, shapes
from tfbayes.runtime.dataflow.algebra import apply, plus, reduce, segment_sum
from tfbayes.runtime.dataflow.gradients import RULES
from tfbayes.runtime.dataflow.node import Node, Unsupported, constant, make
from tfbayes.runtime.dataflow.shapes import broadcast, rearrange, reshape, transposed

# Elementwise ops that have no rule of ours. TensorFlow gives the gradients of those that have one.
_ELEMENTWISE = frozenset(
    {"Acos", "Acosh", "Asin", "Asinh", "Atan", "Atan2", "Atanh", "BesselI0e", "BesselI1e", "Cosh"}
    | {"Digamma", "DivNoNan", "Elu", "Erf", "Erfc", "Erfinv", "FloorDiv", "FloorMod", "Ndtri"}
    | {"Polygamma", "Pow", "Selu", "Sinh", "Softsign", "SquaredDifference", "Tan", "Xdivy"}
    | {"SigmoidGrad", "SqrtGrad", "RsqrtGrad", "TanhGrad", "ReciprocalGrad"}
    | {"Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual"}
    | {"IsFinite", "IsInf", "IsNan", "LogicalAnd", "LogicalNot", "LogicalOr"}
)
_RESHAPES = frozenset({"Identity", "Reshape", "ExpandDims", "Squeeze", "EnsureShape", "Snapshot"})
_OF_SHAPE: dict[str, Callable] = {"Shape": tuple, "Size": math.prod, "Rank": len}
# Ops that only move the entries of the inputs at these places, and perhaps add zeros.
_MOVES = {
    **dict.fromkeys(("StridedSlice", "Slice", "SplitV", "Unpack", "Transpose", "Tile"), (0,)),
    **dict.fromkeys(("ReverseV2", "GatherV2", "GatherNd", "Pad", "MatrixBandPart", "Roll"), (0,)),
    "Split": (1,),
    "PadV2": (0, 2),
    "MatrixDiagPartV3": (0, 2),
    "MatrixDiagV3": (0, 4),
    "MatrixSetDiagV3": (0, 1),
    "TensorScatterUpdate": (0, 2),
}
# A gather by fewer fixed indices than this is taken for a move. More are likely to be data.
_FEW_INDICES = 64

_ADDING_OPS = threading.RLock()


def read(graph: tf.Graph, arguments: Sequence[Node], outputs: Sequence[tf.Tensor]) -> list[Node]:
    """The nodes of some tensors of a function's graph, given the nodes of its arguments."""
    for op in graph.get_operations():
        if op.op_def.is_stateful and op.type not in CALL_OPS:
            raise Unsupported(f"the state or the side effect of {op.type}")
    known = {each.name: node for each, node in zip(graph.inputs, arguments, strict=False)}
    return _Reader(graph, known).nodes(outputs)


class _Reader:
    def __init__(self, graph: tf.Graph, known: dict[str, Node]) -> None:
        self._graph, self._known = graph, known

    def nodes(self, tensors: Sequence[tf.Tensor]) -> list[Node]:
        known, waiting = self._known, list(tensors)
        while waiting:
            if (tensor := waiting.pop()).name in known:
                continue
            if missing := [each for each in tensor.op.inputs if each.name not in known]:
                waiting += [tensor, *missing]
                continue
            try:
                found = self._outputs(tensor.op, [known[each.name] for each in tensor.op.inputs])
            except tf.errors.OpError as error:  # The run will report it.
                raise Unsupported(error.message) from error
            known.update(zip((each.name for each in tensor.op.outputs), found, strict=True))
        return [known[each.name] for each in tensors]

    def _outputs(self, op: tf.Operation, inputs: list[Node]) -> list[Node]:
        kind, dtype = {"Add": "AddV2"}.get(op.type, op.type), op.outputs[0].dtype
        if kind in ("Const", "Placeholder"):
            return [self._constant(op.outputs[0])]
        if kind in CALL_OPS:
            inner = private_member(self._graph, "_get_function")(op.get_attr("f").name)
            graph = private_member(inner, "_cached_graph")
            if graph is None or len(graph.outputs) < len(op.outputs):
                raise Unsupported("a function that was not traced here")
            # A gradient tape adds outputs of its own after the function's.
            return read(graph, inputs, graph.outputs[: len(op.outputs)])
        if kind == "IdentityN":  # As `tf.custom_gradient` leaves it: results, and then arguments.
            return [self._with_own_gradient(op, at, each) for at, each in enumerate(inputs)]
        if kind in _OF_SHAPE:
            return [constant(_OF_SHAPE[kind](inputs[0].shape), dtype)]
        if kind in ("ZerosLike", "OnesLike") and dtype != tf.string:
            return [broadcast(constant(kind == "OnesLike", dtype), inputs[0].shape)]
        if kind in _RESHAPES:
            return [reshape(inputs[0], _shape_of(op, inputs))]
        if kind in ("BroadcastTo", "Fill"):
            return [broadcast(inputs[kind == "Fill"], _shape_of(op, inputs))]
        if kind == "Select" and inputs[0].shape in ((), inputs[1].shape):
            kind = "SelectV2"
        is_index = all(k.value is not None and not k.dtype.is_floating for k in inputs)
        if (kind in RULES or kind in _ELEMENTWISE) and not is_index:
            found = apply(kind, *inputs, dtype=dtype)
            is_ours = kind in RULES or kind == "SquaredDifference" or not dtype.is_floating
            is_ours |= kind == "Pow" and (inputs[1].equals(1) or inputs[1].equals(2))
            return [found if is_ours else self._with_own_gradient(op, 0, found)]
        if not any(each.varies for each in inputs):
            return _as_given(op, inputs)
        if kind == "SparseSoftmaxCrossEntropyWithLogits":
            return _cross_entropy(*inputs)
        return [computed] if (computed := _computed(op, inputs)) else _moved(op, inputs)

    def _constant(self, tensor: tf.Tensor) -> Node:
        if tensor.op.type == "Const":
            return constant(tf.get_static_value(tensor), tensor.dtype)
        for outer, inner in self._graph.captures:
            if (
                inner is tensor
                and outer.dtype.is_numpy_compatible
                and not tf.is_symbolic_tensor(outer)
            ):
                return constant(np.asarray(outer), tensor.dtype)
        raise Unsupported("a variable, or a tensor of another graph")

    def _with_own_gradient(self, op: tf.Operation, index: int, value: Node) -> Node:
        """An output of `op`, whose gradient TensorFlow is asked for once it is needed."""
        inputs = [*{k.name: k for k in op.inputs if self._known[k.name].varies}.values()]
        if not inputs:
            return value

        @functools.cache
        def traced() -> tuple[tf.Tensor, list]:
            with _ADDING_OPS, self._graph.as_default():
                given = tf.compat.v1.placeholder(value.dtype, value.shape)
                found = tf.gradients(op.outputs[index], inputs, given, stop_gradients=inputs)
                return given, [k if k is None else tf.convert_to_tensor(k) for k in found]

        def pull_back(g: Node) -> list[Node | None]:
            given, found = traced()
            reader = _Reader(self._graph, self._known | {given.name: g})
            return [None if each is None else reader.nodes([each])[0] for each in found]

        arguments = (self._known[each.name] for each in inputs)
        return make("Custom", [value, *arguments], value.shape, value.dtype, pull_back)


def _value(node: Node) -> np.ndarray:
    """The array of a node that depends on no argument, such as a shape or an axis."""
    if node.value is not None:
        return node.value
    if node.op == "Broadcast":
        return np.broadcast_to(_value(node.inputs[0]), node.shape)
    raise Unsupported("an index or a shape that is computed")


def _shape_of(op: tf.Operation, inputs: list[Node]) -> tuple[int, ...]:
    if (shape := op.outputs[0].shape).is_fully_defined():
        return tuple(shape)
    if op.type in ("BroadcastTo", "Fill"):
        return tuple(_value(inputs[op.type == "BroadcastTo"]))
    return _evaluate(op, [*shapes.places_in(inputs[:1]), *map(_value, inputs[1:])])[0].shape


def _as_given(op: tf.Operation, inputs: list[Node]) -> list[Node]:
    """An op that does not depend on the point, whatever it is."""
    is_known = all(each.shape.is_fully_defined() for each in op.outputs)
    if all(shapes.unbroadcast(each).value is not None for each in inputs):
        values = [tf.get_static_value(each) for each in op.outputs]
        if any(each is None for each in values) and not (
            is_known and op.outputs[0].dtype.is_floating
        ):
            values = _evaluate(op, [*map(_value, inputs)])
        if all(each is not None for each in values):
            return [constant(v, each.dtype) for v, each in zip(values, op.outputs, strict=True)]
    if not is_known or any(each.type in ("func", "list(func)") for each in op.op_def.attr):
        raise Unsupported(op.type)
    given = sorted((k, v) for k, v in op.node_def.attr.items() if not k.startswith("_"))
    attributes = tuple((name, value.SerializeToString()) for name, value in given)
    outputs = enumerate(op.outputs)
    return [make(op.type, inputs, k.shape, k.dtype, ("given", attributes, at)) for at, k in outputs]


def _computed(op: tf.Operation, inputs: list[Node]) -> Node | None:
    x, last = inputs[0], inputs[-1]
    match op.type:
        case "AddN":
            return functools.reduce(plus, inputs)
        case "BiasAdd" if op.get_attr("data_format") == b"NHWC":
            return plus(x, last)
        case "Sum" | "Mean" | "Max" | "Min" | "All" | "Any" if x.size:
            axes = [k % len(x.shape) for k in _value(last).ravel().tolist()]
            total = reduce(op.type.replace("Mean", "Sum"), x, axes)
            total = apply("RealDiv", total, x.size // total.size) if op.type == "Mean" else total
            kept = (size for at, size in enumerate(x.shape) if at not in axes)
            return total if op.get_attr("keep_dims") else reshape(total, [*kept])
        case "Softmax" | "LogSoftmax":
            return _softmax(x)[op.type == "LogSoftmax"]
        case "Cumsum":
            flags = (op.get_attr(name) for name in ("exclusive", "reverse"))
            return make("Cumsum", [x], x.shape, x.dtype, (int(_value(last)) % len(x.shape), *flags))
        case "GatherV2" if not (inputs[1].varies or op.get_attr("batch_dims")):
            if inputs[1].value is not None and inputs[1].size < _FEW_INDICES:
                return None
            axis = int(_value(last)) % len(x.shape)
            first = transposed(x, [axis, *range(axis), *range(axis + 1, len(x.shape))])
            found, rank = shapes.gather(first, inputs[1]), len(inputs[1].shape)
            order = *range(rank, rank + axis), *range(rank), *range(rank + axis, len(found.shape))
            return transposed(found, order)
        case "UnsortedSegmentSum" if not inputs[1].varies and inputs[1].value is not None:
            if inputs[1].value.min(initial=0) >= 0:  # A gather cannot undo a negative one.
                return segment_sum(x, inputs[1], int(_value(last)))
        case "MatMul":
            return matrices.product(x, last, *map(op.get_attr, ("transpose_a", "transpose_b")))
        case "BatchMatMulV2":
            return matrices.product(x, last, op.get_attr("adj_x"), op.get_attr("adj_y"))
        case "Cholesky":
            return matrices.cholesky(x)
        case "MatrixTriangularSolve":
            return matrices.solve(x, last, op.get_attr("lower"), op.get_attr("adjoint"))
    return None


def _softmax(logits: Node) -> tuple[Node, Node]:
    """The probabilities along the last axis, and their logs."""
    shifted = apply("Sub", logits, apply("StopGradient", reduce("Max", logits, [-1])))
    total = reduce("Sum", odds := apply("Exp", shifted), [-1])
    return apply("RealDiv", odds, total), apply("Sub", shifted, apply("Log", total))


def _cross_entropy(logits: Node, labels: Node) -> list[Node]:
    """Each row's loss, and its gradient in the logits."""
    (shares, logs), classes = _softmax(logits), constant(range(logits.shape[1]), labels.dtype)
    is_own = apply("Equal", reshape(labels, (*labels.shape, 1)), classes, dtype=tf.bool)
    loss = apply("Neg", reduce("Sum", apply("SelectV2", is_own, logs, 0), [1]))
    return [
        reshape(loss, labels.shape),
        apply("Sub", shares, apply("Cast", is_own, dtype=logs.dtype)),
    ]


def _moved(op: tf.Operation, inputs: list[Node]) -> list[Node]:
    """Run the op on the places of its inputs' entries, to see where they go."""
    joins = {"Pack": range(len(inputs)), "ConcatV2": range(len(inputs) - 1)}
    if not (moved := joins.get(op.type) or _MOVES.get(op.type)):
        raise Unsupported(op.type)
    parts = [constant(0, op.outputs[0].dtype), *(inputs[at] for at in moved)]
    places = dict(zip(moved, shapes.places_in(parts)[1:], strict=True))
    arrays = [places[at] if at in places else _value(each) for at, each in enumerate(inputs)]
    return [rearrange(parts, each) for each in _evaluate(op, arrays)]


def _evaluate(op: tf.Operation, inputs: list[np.ndarray]) -> list[np.ndarray]:
    function, rest = getattr(tf.raw_ops, op.type), iter(inputs)
    names = _parameters(function)
    arguments: Nest = {k.name: op.get_attr(k.name) for k in op.op_def.attr if k.name in names}
    for name, each in zip(names, op.op_def.input_arg, strict=False):
        count = op.get_attr(each.number_attr) if each.number_attr else None
        arguments[name] = [*itertools.islice(rest, count)] if count else next(rest)
    with tf.init_scope(), tf.device("CPU"):
        return [np.asarray(each) for each in tf.nest.flatten(function(**arguments))]


@functools.cache
def _parameters(function: Nest) -> list[str]:
    return list(inspect.signature(function).parameters)

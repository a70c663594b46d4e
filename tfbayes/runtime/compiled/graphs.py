"""Reading traced graphs: which ops they hold, and roughly what they cost."""

import contextlib
import gc
import hashlib
import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.runtime.interrupts import keeping_interrupts

Traced: TypeAlias = tf.types.experimental.ConcreteFunction

PYTHON_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
LOOP_OPS = frozenset({"While", "StatelessWhile"})
BRANCH_OPS = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
CALL_OPS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
XLA_MARK = "_XlaMustCompile"
BINARY_OPS = frozenset(
    {"AddV2", "Add", "Sub", "Mul", "RealDiv", "DivNoNan", "MulNoNan", "Pow", "SquaredDifference"}
    | {"Maximum", "Minimum", "Xlogy", "Xlog1py", "Xdivy", "SelectV2"}
)
ELEMENTWISE_OPS = BINARY_OPS | frozenset(
    {"Abs", "AddN", "Cast", "Cos", "Erf", "Erfc", "Exp", "Expm1", "Floor", "Identity", "Lgamma"}
    | {"Log", "Log1p", "Neg", "Reciprocal", "Relu", "Rsqrt", "Sigmoid", "Sign", "Sin", "Softplus"}
    | {"Sqrt", "Square", "StopGradient", "Tanh", "OnesLike", "ZerosLike", "IsFinite", "IsInf"}
    | {"IsNan", "Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual", "LogicalAnd"}
    | {"LogicalOr", "LogicalNot"}
)

_FREE_OPS = frozenset(
    {"Const", "Identity", "Placeholder", "Reshape", "ExpandDims", "Squeeze", "ReadVariableOp"}
)
_ASSUMED_LOOP_COST = 100_000


def trace(fn: Callable, *args: Nest) -> Traced:
    """Trace `fn` into a concrete function of tensors shaped like `args`."""
    specs = tf.nest.map_structure(lambda arg: tf.TensorSpec(arg.shape, arg.dtype), args)
    # The lambda hides `fn`'s signature, and lets any callable be traced.
    function = tf.function(lambda *inner: fn(*inner), autograph=False)
    with without_collecting(), keeping_interrupts():
        return function.get_concrete_function(*specs)


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """A graph's many new objects would set off a walk of all that TensorFlow holds."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def structure(nest: Nest) -> str:
    """The names, shapes and dtypes of a nest of arrays, which are all that a trace depends on."""
    return repr(
        tf.nest.map_structure(lambda k: f"{tuple(k.shape)}{tf.as_dtype(k.dtype).name}", nest)
    )


def nodes(concrete: Traced, add_shapes: bool = False) -> Iterator[tf.compat.v1.NodeDef]:
    definition = concrete.graph.as_graph_def(add_shapes=add_shapes)
    yield from definition.node
    for function in definition.library.function:
        yield from function.node_def


def op_types(concrete: Traced) -> frozenset[str]:
    return frozenset(node.op for node in nodes(concrete))


def is_for_xla(concrete: Traced) -> bool:
    attributes = concrete.function_def.attr
    return XLA_MARK in attributes and attributes[XLA_MARK].b


def upstream(tensor: tf.Tensor, follows: Callable = lambda op, each: True) -> list[tf.Operation]:
    """The ops that `tensor` comes from, by way of the inputs that `follows(op, input)` allows."""
    seen, waiting = {tensor.op: None}, [tensor.op]
    while waiting:
        op = waiting.pop()
        new = [each.op for each in op.inputs if follows(op, each) and each.op not in seen]
        seen |= dict.fromkeys(new)
        waiting += new
    return list(seen)


def cost(concrete: Traced) -> int:
    """About how many numbers one call computes. Sizes are chosen from this, never from a clock."""
    return max(sum(map(_op_cost, concrete.graph.get_operations())), 1)


def _op_cost(op: tf.Operation) -> int:
    sizes = [tensor.shape.num_elements() or 1 for tensor in op.outputs]
    if op.type in LOOP_OPS:
        return _ASSUMED_LOOP_COST
    if "MatMul" in op.type or "Conv" in op.type or op.type == "Einsum":
        left, right = (tensor.shape.num_elements() or 1 for tensor in op.inputs[-2:])
        return sizes[0] + int((left * right * sizes[0]) ** 0.5) // 4
    if op.type in CALL_OPS:
        return sum(tensor.shape.num_elements() or 1 for tensor in op.inputs) * 8 + sum(sizes)
    return 0 if op.type in _FREE_OPS else sum(sizes)


def largest_tensor(concrete: Traced) -> int:
    """The size of the largest tensor outside any loop."""
    tensors = (tensor for op in concrete.graph.get_operations() for tensor in op.outputs)
    return max(tensor.shape.num_elements() or 1 for tensor in tensors)


def largest_anywhere(concrete: Traced) -> float:
    """The size of the largest tensor, counting those in loops and nested functions."""
    every = nodes(concrete, add_shapes=True)
    shapes = (shape for node in every for shape in node.attr["_output_shapes"].list.shape)
    return max(math.prod(abs(axis.size) for axis in shape.dim) for shape in shapes)


def digest(concrete: Traced) -> str:
    """A hash that is equal for two traces only if they compute the same thing."""
    state = hashlib.sha256()
    for node in nodes(concrete):
        state.update(node.SerializeToString(deterministic=True))
    for captured in concrete.captured_inputs:
        is_variable = captured.dtype == tf.resource
        state.update(str(id(captured)).encode() if is_variable else np.asarray(captured).tobytes())
    return state.hexdigest()

"""Reverse-mode differentiation of nodes."""

from collections import defaultdict
from collections.abc import Callable
from functools import reduce as fold

import numpy as np
import tensorflow as tf

from tfbayes.runtime.dataflow import matrices, shapes
from tfbayes.runtime.dataflow.algebra import apply, matmul, plus, reduce, segment_sum, times
from tfbayes.runtime.dataflow.node import Node, Unsupported, constant, in_order, make
from tfbayes.runtime.dataflow.shapes import aligned, broadcast, rearrange, reshape

# From the gradient g in an op's output y, y itself and the op's inputs, to the gradient in one.
Rule = Callable[..., Node]


def _over(a: Node, b: Node) -> Node:
    return apply("RealDiv", a, b)


def _where(op: str, a: Node, b: Node | float, chosen: Node | float, other: Node | float) -> Node:
    return apply("SelectV2", apply(op, a, b, dtype=tf.bool), chosen, other)


def _is_not_zero(x: Node) -> Node:
    return apply("Cast", apply("NotEqual", x, 0, dtype=tf.bool), dtype=x.dtype)


# For each elementwise op, a rule for each input. They agree with TensorFlow's at kinks and zeros.
RULES: dict[str, tuple[Rule | None, ...]] = {
    "AddV2": (lambda g, *_: g, lambda g, *_: g),
    "Sub": (lambda g, *_: g, lambda g, *_: apply("Neg", g)),
    "Mul": (lambda g, y, a, b: times(g, b), lambda g, y, a, b: times(g, a)),
    "RealDiv": (
        lambda g, y, a, b: _over(g, b),
        lambda g, y, a, b: times(_over(y, b), times(g, -1)),
    ),
    "MulNoNan": (
        lambda g, y, a, b: apply("MulNoNan", g, b),
        lambda g, y, a, b: apply("MulNoNan", a, g),
    ),
    "Xlogy": (
        lambda g, y, a, b: times(g, apply("Xlogy", _is_not_zero(a), b)),
        lambda g, y, a, b: times(g, apply("Xdivy", a, b)),
    ),
    "Xlog1py": (
        lambda g, y, a, b: times(g, apply("Xlog1py", _is_not_zero(a), b)),
        lambda g, y, a, b: times(g, apply("Xdivy", a, plus(b, 1))),
    ),
    "Maximum": (
        lambda g, y, a, b: _where("GreaterEqual", a, b, g, 0),
        lambda g, y, a, b: _where("GreaterEqual", a, b, 0, g),
    ),
    "Minimum": (
        lambda g, y, a, b: _where("LessEqual", a, b, g, 0),
        lambda g, y, a, b: _where("LessEqual", a, b, 0, g),
    ),
    "SelectV2": (
        None,
        lambda g, y, mask, *_: apply("SelectV2", mask, g, 0),
        lambda g, y, mask, *_: apply("SelectV2", mask, 0, g),
    ),
    "Neg": (lambda g, y, x: apply("Neg", g),),
    "Abs": (lambda g, y, x: times(g, apply("Sign", x)),),
    "Reciprocal": (lambda g, y, x: times(times(g, y), apply("Neg", y)),),
    "Square": (lambda g, y, x: times(times(g, 2), x),),
    "Sqrt": (lambda g, y, x: apply("SqrtGrad", y, g),),
    "Rsqrt": (lambda g, y, x: apply("RsqrtGrad", y, g),),
    "Exp": (lambda g, y, x: times(g, y),),
    "Expm1": (lambda g, y, x: times(g, apply("Exp", x)),),
    "Log": (lambda g, y, x: _over(g, x),),
    "Log1p": (lambda g, y, x: _over(g, plus(x, 1)),),
    "Sigmoid": (lambda g, y, x: apply("SigmoidGrad", y, g),),
    "Softplus": (lambda g, y, x: times(g, apply("Sigmoid", x)),),
    "Tanh": (lambda g, y, x: apply("TanhGrad", y, g),),
    "Relu": (lambda g, y, x: _where("Greater", x, 0, g, 0),),
    "Sin": (lambda g, y, x: times(g, apply("Cos", x)),),
    "Cos": (lambda g, y, x: times(apply("Neg", g), apply("Sin", x)),),
    "Lgamma": (lambda g, y, x: times(g, apply("Digamma", x)),),
    "Cast": (lambda g, y, x: apply("Cast", g, dtype=x.dtype),),
    **dict.fromkeys(("StopGradient", "Floor", "Ceil", "Round", "Rint", "Sign"), (None,)),
}


def gradient(total: Node, point: Node) -> Node:
    """The gradient of one number in an argument."""
    sums: dict[Node, list[Node]] = defaultdict(list)
    # Gradients in parts of a vector are put together at once, and not each among zeros.
    pieces: dict[Node, list[tuple[np.ndarray, Node]]] = defaultdict(list)
    sums[total].append(broadcast(constant(1, total.dtype), total.shape))
    for node in reversed(in_order([total], lambda k: filter(_carries_gradient, _arguments(k)))):
        if node is point or not (terms := sums.pop(node, []) + _scattered(node, pieces[node])):
            continue
        g = fold(plus, terms)
        if (places := shapes.fixed_places(node)) is not None:
            pieces[node.inputs[0]].append((places, g))
            continue
        for each, found in zip(_arguments(node), _pull_back(node, g), strict=False):
            if found is not None and _carries_gradient(each):
                sums[each].append(found)
    zero = broadcast(constant(0, point.dtype), point.shape)
    return fold(plus, sums[point] + _scattered(point, pieces[point]), zero)


def _carries_gradient(node: Node) -> bool:
    return node.varies and node.dtype.is_floating


def _arguments(node: Node) -> tuple[Node, ...]:
    """A "Custom" node holds its value, and then the arguments that its gradient goes to."""
    return node.inputs[1:] if node.op == "Custom" else node.inputs


def _pull_back(node: Node, g: Node) -> list[Node | None]:
    if node.op in RULES:
        return [
            _summed_to(rule(g, node, *node.inputs), each) if rule and each.varies else None
            for rule, each in zip(RULES[node.op], node.inputs, strict=True)
        ]
    x, last = node.inputs[0], node.inputs[-1]
    match node.op:
        case "Custom":
            return node.detail(g)
        case "Reshape":
            return [reshape(g, x.shape)]
        case "Broadcast":
            return [_summed_to(g, x)]
        case "Sum":
            return [broadcast(g, x.shape)]
        case "Max" | "Min":
            is_tied = apply("Cast", apply("Equal", x, node, dtype=tf.bool), dtype=x.dtype)
            return [times(is_tied, _over(g, reduce("Sum", is_tied, node.detail)))]
        case "Concat":
            return [rearrange([g], places) for places in shapes.places_in(node.inputs)]
        case "Gather":
            return [segment_sum(g, last, x.shape[0])]
        case "SegmentSum":
            return [shapes.gather(g, last)]
        case "MatMul":
            return [None, matmul(x, g, not node.detail)]
        case "MatrixProduct" | "TriangularSolve" | "Cholesky":
            return [*map(_summed_to, matrices.pull_back(node, g), node.inputs)]
        case "Cumsum":
            axis, is_exclusive, is_reversed = node.detail
            return [make("Cumsum", [g], g.shape, g.dtype, (axis, is_exclusive, not is_reversed))]
    raise Unsupported(f"the gradient of {node.op}")


def _summed_to(g: Node, x: Node) -> Node:
    """The gradient in `x`, from that in a tensor that `x` was broadcast to."""
    axes = [at for at, size in enumerate(aligned(x, len(g.shape))) if size == 1]
    return reshape(reduce("Sum", g, axes), x.shape)


def _scattered(vector: Node, pieces: list[tuple[np.ndarray, Node]]) -> list[Node]:
    """Terms of a vector's gradient, from the gradients in its entries at some places."""
    terms = []
    layers: list[tuple[list[Node], np.ndarray]] = []
    for places, g in pieces:
        if len(np.unique(places)) < len(places):
            terms.append(segment_sum(g, constant(places, tf.int32), vector.size))
            continue
        # In a layer no two pieces overlap. An entry that none covers takes the leading zero.
        if not (free := [each for each in layers if not each[1][places].any()]):
            layers += (free := [([constant(0, g.dtype)], np.zeros(vector.size, np.int32))])
        parts, sources = free[0]
        sources[places] = sum(each.size for each in parts) + np.arange(g.size)
        parts.append(g)
    return terms + [rearrange(*layer) for layer in layers]

"""`Dataflow`: a function of one point as nodes, and its graph code for a batch of points."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.runtime.compiled import graphs
from tfbayes.runtime.dataflow import lowering, reading
from tfbayes.runtime.dataflow.gradients import gradient
from tfbayes.runtime.dataflow.node import Node, argument, varying
from tfbayes.runtime.dataflow.writing import Code

# These take about this many times as long as a sum or a product.
_SLOWER_BY = {"Lgamma": 24, "Digamma": 48, "Softplus": 20, "Xlogy": 12, "Xlog1py": 12}
_SLOWER_BY |= dict.fromkeys(("Exp", "Expm1", "Log", "Log1p", "Sigmoid", "Tanh", "Pow"), 8)
_SLOWER_BY |= {"SegmentSum": 4, "Reshape": 0, "Custom": 0, "StopGradient": 0, "Argument": 0}
# Starting on one matrix takes about as long as this many.
_A_MATRIX = 1200
# A larger size in a shape is likely to count rows, so code that is shared must not fix it.
_SMALL_SIZE = 32


def call(traced: graphs.Traced, *arguments: Nest) -> Nest:
    """The nodes of a traced function's results, for those of its arguments."""
    outputs = traced.structured_outputs
    found = reading.read(traced.graph, tf.nest.flatten(arguments), tf.nest.flatten(outputs))
    return tf.nest.pack_sequence_as(outputs, found)


def arguments_like(nest: Nest, varies: bool) -> Nest:
    return tf.nest.map_structure(lambda each: argument(each, varies), nest)


class Hoisted:
    """A function in two parts. The code `ahead` gives all that does not depend on the point.

    For a light program, what it gives is to be passed on as one `bundle`.
    """

    def __init__(
        self, points: list[Node], shared: list[Node], outputs: list[Node], is_light: bool
    ) -> None:
        used = (each for node in varying(outputs) for each in node.inputs)
        fixed = [k for k in dict.fromkeys([*used, *outputs]) if _is_hoisted(k, is_light)]
        self.ahead, self._outputs = Code(shared, fixed), outputs
        self._arguments = (points, fixed) if is_light else ([*points, *fixed], [])
        self._codes: dict[int, Code] = {}

    def code(self, skipped: int = 0) -> Code:
        """From the points and what `ahead` gives, to the outputs after the first `skipped`.

        It holds none of a model's numbers, so models of one form have equal code.
        """
        if skipped not in self._codes:
            arguments, bundled = self._arguments
            self._codes[skipped] = Code(arguments, self._outputs[skipped:], bundled)
        return self._codes[skipped]


@dataclass(frozen=True, eq=False)
class Dataflow:
    """Nests of nodes: the `point`, what all points have `shared`, and the `outputs`.

    Making one, or its gradient, raises `Unsupported` if the function is beyond this compiler.
    """

    point: Nest
    shared: Nest
    outputs: Nest
    _made: dict = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, traced: graphs.Traced, point: Nest, *shared: Nest) -> Self:
        """Read the trace of `fn(point, *shared)`."""
        arguments = arguments_like(point, True), arguments_like(shared, False)
        return cls(*arguments, call(traced, arguments[0], *arguments[1]))

    def with_gradient(self) -> Self:
        """For a function from one array to one number: that number, and its gradient."""
        return replace(self, outputs=(self.outputs, gradient(self.outputs, self.point)))

    @cached_property
    def work(self) -> int:
        """About how long one point takes, in sums or products."""
        return work_of(tf.nest.flatten(self.outputs))

    @cached_property
    def suits_xla(self) -> bool:
        """On a CPU, XLA's factorisations and solves are several times as slow as TensorFlow's."""
        nodes = varying(tf.nest.flatten(self.outputs))
        return not any(each.op in ("Cholesky", "TriangularSolve") for each in nodes)

    def __call__(self, points: Nest, *shared: Nest) -> Nest:
        """Graph code for points with one more, leading axis, whose size must be known."""
        count = tf.nest.flatten(points)[0].shape[0]

        def write() -> Code:
            outputs, given = self._lowered(count)
            return Code([*given, *tf.nest.flatten(self.shared)], outputs)

        found = self._once(count, write)(*tf.nest.flatten((points, shared)))
        return tf.nest.pack_sequence_as(self.outputs, found)

    def hoisted(self, count: int, is_light: bool) -> Hoisted:
        def write() -> Hoisted:
            outputs, given = self._lowered(count, is_light)
            return Hoisted(given, tf.nest.flatten(self.shared), outputs, is_light)

        return self._once((count, is_light), write)

    def _lowered(self, count: int, is_light: bool = False) -> tuple[list[Node], list[Node]]:
        lowered, given = lowering.lower(tf.nest.flatten(self.outputs), count, is_light)
        return lowered, [given.get(each, each) for each in tf.nest.flatten(self.point)]

    def _once(self, key: Nest, make: Callable[[], Nest]) -> Nest:
        if key not in self._made:
            with graphs.without_collecting():
                self._made[key] = make()
        return self._made[key]


def _is_hoisted(node: Node, is_light: bool) -> bool:
    if node.op == "Static":
        return is_light and np.max(node.detail, initial=0) > _SMALL_SIZE
    return not node.varies


def work_of(outputs: Sequence[Node]) -> int:
    def of(node: Node) -> float:
        if node.op == "MatMul":
            return node.size + node.size * node.inputs[1].shape[0] / 4
        if node.op in lowering.MATRIX_OPS:
            inner = math.prod(node.inputs[0].shape[-2:]) / node.shape[-2]
            return _A_MATRIX * math.prod(node.shape[:-2]) + node.size * (4 + inner / 8)
        is_reduced = node.op in lowering.REDUCTIONS or node.op == "SegmentSum"
        return (node.inputs[0] if is_reduced else node).size * _SLOWER_BY.get(node.op, 1)

    return max(int(sum(map(of, varying(outputs)))), 1)


def fixed_code(arguments: Nest, outputs: Sequence[Node]) -> Code:
    """Code for nodes that do not depend on the point."""
    return Code(tf.nest.flatten(arguments), lowering.lower_fixed(outputs))

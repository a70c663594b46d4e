"""`Node`: one tensor of a dataflow graph, with the op that computes it."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest

Shape = tuple[int, ...]

# Larger constants are not compared with one another.
_MOST_COMPARED = 4096


class Unsupported(Exception):
    """The function has an op that this compiler does not handle, so TensorFlow must."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """Nodes that compute the same thing from the same inputs are one object.

    Attributes:
        detail: What the op needs beside its inputs and the shape, such as the axes of a sum.
        varies: Whether it depends on the point. Other nodes can be computed ahead, and once.
        value: The array of a "Const".
    """

    op: str
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: tf.DType
    detail: Nest = None
    varies: bool = False
    value: Nest = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def equals(self, number: float) -> bool:
        return self.value is not None and self.size == 1 and self.value.item() == number


_KNOWN: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()


def make(
    op: str, inputs: Iterable[Node], shape: Iterable[int], dtype: tf.DType, detail: Hashable = None
) -> Node:
    inputs, shape = tuple(inputs), tuple(map(int, shape))
    # A node keeps its inputs alive, so their ids cannot be reused while it is known.
    key = op, tuple(map(id, inputs)), shape, dtype.as_datatype_enum, detail
    node = Node(op, inputs, shape, dtype, detail, any(each.varies for each in inputs))
    return _KNOWN.setdefault(key, node)


def constant(value: Nest, dtype: tf.DType) -> Node:
    array = np.asarray(value, dtype.as_numpy_dtype)
    node = Node("Const", (), array.shape, dtype, value=array)
    if array.size > _MOST_COMPARED or dtype == tf.string:
        return node
    return _KNOWN.setdefault((array.tobytes(), array.shape, dtype.as_datatype_enum), node)


def argument(like: Nest, varies: bool) -> Node:
    """An argument of the function, with the shape and dtype of `like`."""
    if None in (shape := tuple(like.shape)):
        raise Unsupported("a shape that is not known")
    return Node("Argument", (), shape, tf.as_dtype(like.dtype), varies=varies)


def in_order(
    outputs: Iterable[Node], inputs_of: Callable[[Node], Iterable[Node]] = lambda node: node.inputs
) -> list[Node]:
    """The nodes that `outputs` depend on, each after its inputs."""
    order: dict[Node, None] = {}
    waiting = [(each, False) for each in outputs][::-1]
    while waiting:
        node, is_ready = waiting.pop()
        if is_ready:
            order[node] = None
        elif node not in order:
            waiting += [(node, True), *[(each, False) for each in inputs_of(node)][::-1]]
    return list(order)


def varying(outputs: Iterable[Node]) -> list[Node]:
    """The nodes that must be computed for each point, in order."""
    found = in_order(outputs, lambda node: (each for each in node.inputs if each.varies))
    return [each for each in found if each.varies]

"""`Code`: lowered nodes as a GraphDef, which is put into the graph that is being traced."""

import hashlib
from collections.abc import Sequence
from functools import cached_property

import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.runtime.dataflow.node import Node, constant, in_order

# Larger constants stay outside the graph, which is copied several times on its way to running.
_MOST_EMBEDDED = 1024


class Code:
    """Graph code from the tensors of some `arguments` to those of some `outputs`.

    It holds no node, and so no data but the constants that it uses.

    Args:
        bundled: More arguments, which come last as one tensor from `bundle`. The code does not
            fix their shapes, and a loop carries one tensor for them all.
    """

    def __init__(
        self, arguments: Sequence[Node], outputs: Sequence[Node], bundled: Sequence[Node] = ()
    ) -> None:
        # Without a version, importing it would turn the whole graph's shape inference back.
        self._graph = tf.compat.v1.GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})
        self._constants: dict[str, tf.Tensor] = {}
        self._shapes = [each.shape for each in outputs]
        self._names: dict[Node, str] = {}
        self._arguments = [self._placeholder(each.dtype) for each in arguments]
        self._names.update(zip(arguments, self._arguments, strict=True))
        if bundled:
            self._arguments.append(self._placeholder(tf.variant))
            opened = self._add("OptionalGetValue", self._arguments[-1:])
            opened.attr["output_types"].list.type.extend(k.dtype.as_datatype_enum for k in bundled)
            for at, each in enumerate(bundled):
                opened.attr["output_shapes"].list.shape.add(unknown_rank=True)
                self._names[each] = f"{opened.name}:{at}"
        for node in in_order(outputs, lambda k: () if k in self._names else k.inputs):
            if node not in self._names:
                self._names[node] = self._written(node)
        self._outputs = [self._names[each] for each in outputs]
        self._names.clear()

    @property
    def num_ops(self) -> int:
        return sum(each.op not in ("Const", "Placeholder") for each in self._graph.node)

    @cached_property
    def digest(self) -> str:
        """Equal for two pieces of code without large constants only if they do the same."""
        facts = repr((self._outputs, self._shapes)).encode()
        return hashlib.sha256(self._graph.SerializeToString(deterministic=True) + facts).hexdigest()

    def __call__(self, *tensors: Nest) -> list[tf.Tensor]:
        if tf.executing_eagerly():
            return tf.function(self._imported, autograph=False)(*tensors)
        return self._imported(*tensors)

    def _imported(self, *tensors: Nest) -> list[tf.Tensor]:
        given = dict(zip(self._arguments, tensors, strict=True)) | self._constants
        graph = tf.compat.v1.get_default_graph()
        given = {name: graph.capture(tf.convert_to_tensor(each)) for name, each in given.items()}
        computed = [name for name in self._outputs if name not in given]
        found = tf.graph_util.import_graph_def(self._graph, given, computed) if computed else []
        given.update(zip(computed, found, strict=True))
        for name, shape in zip(self._outputs, self._shapes, strict=True):
            given[name].set_shape(shape)
        return [given[name] for name in self._outputs]

    def _add(self, op: str, inputs: Sequence[str] = ()) -> tf.compat.v1.NodeDef:
        return self._graph.node.add(name=f"n{len(self._graph.node)}", op=op, input=inputs)

    def _placeholder(self, dtype: tf.DType) -> str:
        added = self._add("Placeholder")
        added.attr["dtype"].type = dtype.as_datatype_enum
        return f"{added.name}:0"

    def _written(self, node: Node) -> str:
        node = constant(node.detail, node.dtype) if node.op == "Static" else node
        if node.op == "Const" and node.size > _MOST_EMBEDDED:
            with tf.init_scope():
                self._constants[name := self._placeholder(node.dtype)] = tf.constant(node.value)
            return name
        added = self._add(node.op, [self._names[each] for each in node.inputs])
        if node.op == "Const":
            added.attr["dtype"].type = node.dtype.as_datatype_enum
            added.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(node.value, node.dtype))
            return f"{added.name}:0"
        _, attributes, index = node.detail
        for name, value in attributes:
            if isinstance(value, bytes):
                added.attr[name].ParseFromString(value)
            elif isinstance(value, tf.DType):
                added.attr[name].type = value.as_datatype_enum
            else:
                setattr(added.attr[name], "b" if isinstance(value, bool) else "i", value)
        return f"{added.name}:{index}"


def bundle(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.raw_ops.OptionalFromValue(components=tensors)

"""Finding a column of shape (n, 1) that meets a vector of shape (n,) by accident.

Their n by n result is an accident if nobody asked for the column's extra axis, and if all that
happens to it is that it is summed. An outer product that is meant goes on into a matrix op, meets
another matrix, or is reduced along one axis.
"""

import tensorflow as tf

from tfbayes.runtime.compiled.graphs import BINARY_OPS, ELEMENTWISE_OPS, Traced, upstream

_ELEMENTWISE = ELEMENTWISE_OPS | {"IdentityN", "BroadcastTo"}
_SUMS = frozenset({"Sum", "Mean"})
_SHAPE_ONLY = frozenset({"Shape", "Size", "Rank"})


def find_accident(concrete: Traced) -> int | None:
    """The n of an accidental (n, 1) by (n,) broadcast in a traced function, if there is one."""
    for op in concrete.graph.get_operations():
        if op.type not in BINARY_OPS:
            continue
        by_shape = {tuple(each.shape): each for each in op.inputs if each.shape.is_fully_defined()}
        for shape, vector in by_shape.items():
            column = by_shape.get((*shape, 1))
            if len(shape) != 1 or shape[0] < 2 or column is None:
                continue
            is_pairwise = _sources(column) == _sources(vector)
            if not (is_pairwise or _has_added_axis(column)) and _is_only_summed(op.outputs[0]):
                return shape[0]
    return None


def _sources(tensor: tf.Tensor) -> set[tf.Operation]:
    """The arguments and the constant arrays that `tensor` is made from."""
    ops = upstream(tensor, lambda op, each: each.dtype.is_floating)
    leaves = (op for op in ops if not op.inputs)
    return {op for op in leaves if op.type != "Const" or op.outputs[0].shape.num_elements() > 1}


def _origins(tensor: tf.Tensor) -> list[tf.Operation]:
    """The ops that `tensor` is an elementwise function of, leaving out what was broadcast."""
    ops = upstream(tensor, lambda op, each: op.type in _ELEMENTWISE and each.shape == tensor.shape)
    return [op for op in ops if op.type not in _ELEMENTWISE]


def _has_added_axis(column: tf.Tensor) -> bool:
    """Whether `column` is an elementwise function of vectors that were given an axis on purpose."""
    adds_axis = ("ExpandDims", "StridedSlice", "Reshape")
    return all(op.type in adds_axis and op.inputs[0].shape.rank == 1 for op in _origins(column))


def _is_only_summed(matrix: tf.Tensor) -> bool:
    seen, waiting = {matrix.op}, [matrix]
    while waiting:
        tensor = waiting.pop()
        for op in tensor.consumers():
            if op in seen or op.type in _SHAPE_ONLY:
                continue
            seen.add(op)
            is_partly_summed = tensor.shape != matrix.shape
            if op.type not in _SUMS and (is_partly_summed or op.type not in _ELEMENTWISE):
                return False
            if any(_is_another_matrix(each, matrix.shape) for each in op.inputs):
                return False
            waiting += [each for each in op.outputs if each.shape.rank]
    return True


def _is_another_matrix(tensor: tf.Tensor, shape: tf.TensorShape) -> bool:
    """Whether `tensor` has `shape` in its own right, and not by broadcasting."""

    def is_filler(op: tf.Operation) -> bool:
        value = tf.get_static_value(op.outputs[0]) if op.type in ("Const", "Fill") else None
        return value is not None and value.min() == value.max()

    return tensor.shape == shape and not all(map(is_filler, _origins(tensor)))

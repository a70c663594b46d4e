"""Naming a parameter's entries after the categories that index it, or the columns it multiplies."""

from collections.abc import Callable, Iterator

import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.errors import PrivateAPIError
from tfbayes.models.parameters.schema import AxisLabels
from tfbayes.runtime.compiled import graphs

_ENTRY_BY_ENTRY = frozenset({"AddV2", "Sub", "Mul", "RealDiv", "Neg", "Exp", "Identity", "Cast"})


def find_labels(likelihood: Callable, values: Values, x: Nest, levels: dict) -> AxisLabels:
    """Find parameters' axis labels in the likelihood's graph. `levels` are the categories of x."""
    found: AxisLabels = {}

    def label_axes(values: Values, x: Nest) -> None:
        likelihood(values, x)
        columns = x if isinstance(x, dict) else dict.fromkeys(levels, x)
        categories = [(columns[name], labels) for name, labels in levels.items() if labels]
        for op in tf.compat.v1.get_default_graph().get_operations():
            for tensor, axis, labels in _labelled(op, categories):
                for source, own in _sources(tensor, axis):
                    for name in (name for name, value in values.items() if value is source):
                        axes = found.setdefault(name, [None] * source.shape.rank)
                        axes[own] = axes[own] or [str(each) for each in labels]

    return found if try_trace(label_axes, values, x) else {}


def try_trace(function: Callable, *arguments: Nest) -> frozenset[str]:
    """Trace `function`, and return the types of its ops. Empty if it cannot be traced."""
    try:
        return graphs.op_types(graphs.trace(function, *arguments))
    except PrivateAPIError:
        raise
    except Exception:  # A likelihood in NumPy, or with Python branches.
        return frozenset()


def _labelled(op: tf.Operation, categories: list[tuple]) -> Iterator[tuple[tf.Tensor, int, list]]:
    """Any input of `op` that has an axis of known labels, with that axis and the labels."""
    if op.type == "GatherV2" and (axis := tf.get_static_value(op.inputs[2])) is not None:
        source, axis = op.inputs[0], int(axis) % op.inputs[0].shape.rank
        for codes, labels in categories:
            if op.inputs[1] is codes and source.shape[axis] <= len(labels):
                yield source, axis, labels[: source.shape[axis]]
    elif op.type in ("MatMul", "Mul"):
        axes = [each.shape.rank - 1 for each in op.inputs]
        if op.type == "MatMul":
            axes = [1 - op.get_attr("transpose_a"), int(op.get_attr("transpose_b"))]
        for mine, other in ((0, 1), (1, 0)) if min(axes) >= 0 else ():
            for matrix, axis in _sources(op.inputs[mine], axes[mine]):
                labels = getattr(matrix, "column_labels", None)
                if labels and axis == 1 and op.inputs[other].shape[axes[other]] == len(labels):
                    yield op.inputs[other], axes[other], labels


def _sources(tensor: tf.Tensor, axis: int) -> list[tuple[tf.Tensor, int]]:
    """`tensor` and the tensors upstream of it, each with its axis that becomes `axis`."""
    found, seen = [(tensor, axis)], set()
    for each, own in found:
        if (each.name, own) not in seen:
            seen.add((each.name, own))
            inputs = _inputs(each, own)
            found += [(k, at) for k, at in inputs if at >= 0 and k.shape[at] == each.shape[own]]
    return found


def _inputs(tensor: tf.Tensor, axis: int) -> list[tuple[tf.Tensor, int]]:
    op, rank = tensor.op, tensor.shape.rank
    if op.type in _ENTRY_BY_ENTRY:
        return [(each, axis - rank + each.shape.rank) for each in op.inputs]
    if op.type == "Transpose" and (order := tf.get_static_value(op.inputs[1])) is not None:
        return [(op.inputs[0], int(order[axis]))]
    if op.type == "MatMul":
        return [(op.inputs[axis], axis ^ op.get_attr(("transpose_a", "transpose_b")[axis]))]
    if op.type == "GatherV2" and axis > 0 and op.inputs[0].shape.rank == rank:
        return [(op.inputs[0], axis)]
    if op.type in ("Reshape", "ExpandDims", "Squeeze", "StridedSlice") and tensor.shape[axis] > 1:
        source = op.inputs[0]
        before, after = ([at for at, n in enumerate(k.shape) if n != 1] for k in (source, tensor))
        is_alike = [source.shape[at] for at in before] == [tensor.shape[at] for at in after]
        is_slice = op.type == "StridedSlice"
        if is_alike and not (is_slice and (tf.get_static_value(op.inputs[3]) < 0).any()):
            return [(source, before[after.index(axis)])]
    return []

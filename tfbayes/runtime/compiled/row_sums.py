"""Finding the sums over rows of data in a traced density, and building them again on other rows.

A sum qualifies if each of its terms is made, by ops that are known to treat rows separately, from
one row of some *columns*, which no parameter changes, and from tensors that all rows share.
"""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfbayes.runtime.compiled import graphs

_RESHAPES = frozenset({"Reshape", "Squeeze", "ExpandDims", "EnsureShape"})
_REDUCTIONS = frozenset({"Sum", "Max", "Min", "Any", "All"})
_AFTER_A_SUM = graphs.ELEMENTWISE_OPS | _RESHAPES | {"Sum", "Pack"}
# The degree of these ops' output as a polynomial is their inputs' largest.
_LINEAR = _RESHAPES | {"AddV2", "Add", "Sub", "AddN", "Neg", "Identity", "Sum", "BroadcastTo"}


@dataclass(frozen=True)
class RowSum:
    """A sum over rows of data in a traced density.

    Attributes:
        steps: The ops that make its terms, in order, each with the indices of its per-row inputs.
        columns: The per-row tensors that those ops start from.
    """

    op: tf.Operation
    steps: dict[tf.Operation, list[int]]
    columns: list[tf.Tensor]

    def degree(self, chosen: Sequence[int]) -> float:
        """The degree of a term as a polynomial in the `chosen` columns. Infinite if it is none."""
        degrees: dict[str, float] = {self.columns[at].name: 1 for at in chosen}
        for op, places in self.steps.items():
            names = [each.name if at in places else "" for at, each in enumerate(op.inputs)]
            degrees[op.outputs[0].name] = _degree(op, [degrees.get(name, 0) for name in names])
        return degrees[self.op.inputs[0].name]

    def over(self, columns: Sequence[tf.Tensor], weights: tf.Tensor) -> tf.Tensor:
        """Rebuild the sum on other rows, with a weight for each."""
        count = weights.shape[0]
        new = {old.name: each for old, each in zip(self.columns, columns, strict=True)}
        for op, places in self.steps.items():
            inputs = [new[k.name] if at in places else k for at, k in enumerate(op.inputs)]
            shape = [count, *op.outputs[0].shape[1:]]
            if op.type in _RESHAPES or op.type == "BroadcastTo":
                resize = tf.broadcast_to if op.type == "BroadcastTo" else tf.reshape
                new[op.outputs[0].name] = resize(inputs[0], shape)
            else:
                new[op.outputs[0].name] = _rebuild(op, inputs)
        terms = new[self.op.inputs[0].name]
        weights = tf.reshape(tf.cast(weights, terms.dtype), [count, *[1] * (terms.shape.rank - 1)])
        return _rebuild(self.op, [terms * weights, self.op.inputs[1]])


def find(total: tf.Tensor, parameters: tf.Tensor, least_rows: int) -> list[RowSum]:
    """Find the row sums that `total` is made from, in the same order for every trace."""
    ops = graphs.in_order(total)
    # A variable is read afresh at every call, so it cannot be part of a column.
    variables = [op for op in ops if any(each.dtype == tf.resource for each in op.outputs)]
    varying = graphs.downstream(ops, [parameters.op, *variables])
    found = []
    for op in ops:
        is_sum = op in varying and op.type == "Sum" and 0 in _axes(op, default=[])
        if is_sum and (op.inputs[0].shape[0] or 0) >= least_rows:
            later = graphs.downstream(ops, [op]) - {op}
            if all(k.type in _AFTER_A_SUM and k.outputs[0].shape.is_fully_defined() for k in later):
                found.append(_as_row_sum(op, ops, varying))
    sums = [each for each in found if each]
    # A sum that feeds the terms of another, as a normalising constant does, stays as it is.
    in_terms = {op for each in sums for op in each.steps}
    return [each for each in sums if not graphs.downstream(ops, [each.op]) & in_terms]


def substituted(total: tf.Tensor, replacements: dict[tf.Operation, tf.Tensor]) -> tf.Tensor:
    """Rebuild `total` with the outputs of some of its ops replaced."""
    new = dict(replacements)
    for op in graphs.in_order(total):
        if op not in new and any(each.op in new for each in op.inputs):
            new[op] = _rebuild(op, [new.get(each.op, each) for each in op.inputs])
    return new.get(total.op, total)


def _axes(op: tf.Operation, default: list[int]) -> list[int]:
    axes, rank = tf.get_static_value(op.inputs[1]), op.inputs[0].shape.rank
    return default if axes is None or not rank else [axis % rank for axis in np.ravel(axes)]


def _as_row_sum(
    total: tf.Operation, ops: list[tf.Operation], varying: set[tf.Operation]
) -> RowSum | None:
    wanted, steps, columns = {total.inputs[0].op}, {}, {}
    for op in reversed(ops):
        if op not in wanted:
            continue
        if (places := _inputs_with_rows(op)) is None:
            return None
        steps[op] = places
        for each in (op.inputs[at] for at in places):
            if each.op in varying:
                wanted.add(each.op)
            else:
                columns[each.name] = each
    if not columns or total.inputs[0].op not in varying:
        return None
    return RowSum(total, dict(reversed(steps.items())), list(columns.values()))


def _inputs_with_rows(op: tf.Operation) -> list[int] | None:
    """The indices of an op's per-row inputs, or None unless it is known to keep rows separate."""
    shapes = [each.shape for each in (*op.outputs, *op.inputs)]
    if len(op.outputs) != 1 or not all(shape.is_fully_defined() for shape in shapes):
        return None
    output, *inputs = shapes
    has_rows = [shape[:1] == output[:1] for shape in inputs]
    if op.type in graphs.ELEMENTWISE_OPS or op.type == "BroadcastTo":
        return [at for at, k in enumerate(inputs) if has_rows[at] and k.rank == output.rank]
    if op.type in _RESHAPES or (op.type in _REDUCTIONS and 0 not in _axes(op, default=[0])):
        return [0] if has_rows[0] else None
    if op.type == "GatherV2" and not op.get_attr("batch_dims") and inputs[1].rank:
        return [1] if tf.get_static_value(op.inputs[2]) in (0, -inputs[0].rank) else None
    if op.type == "MatMul" and not op.get_attr("transpose_a"):
        return [0]
    return None


def _degree(op: tf.Operation, of_inputs: Sequence[float]) -> float:
    largest = max(of_inputs)
    if not largest or op.type in _LINEAR or (op.type == "Cast" and op.outputs[0].dtype.is_floating):
        return largest
    if op.type in ("Mul", "MulNoNan", "MatMul"):
        return sum(of_inputs)
    if op.type in ("Square", "SquaredDifference"):
        return 2 * largest
    if op.type == "Pow" and not of_inputs[1] and np.all(tf.get_static_value(op.inputs[1]) == 2):
        return 2 * largest
    is_linear = {"RealDiv": 1, "SelectV2": 0}  # Unless the input at this place varies too.
    return largest if op.type in is_linear and not of_inputs[is_linear[op.type]] else math.inf


def _rebuild(op: tf.Operation, inputs: list[tf.Tensor]) -> tf.Tensor:
    """Apply the same op, with the same attributes, to other inputs."""
    if op.type in _RESHAPES:
        return tf.reshape(inputs[0], op.outputs[0].shape)
    function = getattr(tf.raw_ops, op.type)
    given = [inputs] if op.op_def.input_arg[0].number_attr else inputs
    accepted = inspect.signature(function).parameters
    options = {k.name: op.get_attr(k.name) for k in op.op_def.attr if k.name in accepted}
    return function(**dict(zip(accepted, given, strict=False)), **options)

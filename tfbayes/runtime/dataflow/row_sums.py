"""Finding the sums over rows of data in a density, and building them again on other rows.

A sum qualifies if each of its terms is made, by ops that are known to treat rows separately, from
one row of some *columns*, which no parameter changes, and from tensors that all rows share.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tfbayes.runtime.dataflow import algebra, shapes
from tfbayes.runtime.dataflow.gradients import RULES
from tfbayes.runtime.dataflow.lowering import REDUCTIONS
from tfbayes.runtime.dataflow.node import Node, make, varying

_TESTS = frozenset({"Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual"})
_ELEMENTWISE = _TESTS | RULES.keys() | {"IsFinite", "IsInf", "IsNan", "LogicalAnd", "LogicalOr"}
# The degree of these ops' output as a polynomial is their inputs' largest.
_LINEAR = frozenset({"Reshape", "AddV2", "Sub", "Neg", "Sum", "Broadcast"})


@dataclass(frozen=True, eq=False)
class RowSum:
    """A sum over rows of data.

    Attributes:
        steps: The nodes that make its terms, in order, each with the indices of its per-row inputs.
        columns: The per-row nodes that those start from.
    """

    total: Node
    steps: dict[Node, list[int]]
    columns: list[Node]

    def degree(self, chosen: Sequence[int]) -> float:
        """The degree of a term as a polynomial in the `chosen` columns. Infinite if it is none."""
        degrees: dict[Node, float] = {self.columns[at]: 1 for at in chosen}
        for node, places in self.steps.items():
            inputs = enumerate(node.inputs)
            own = [degrees.get(each, 0) if at in places else 0 for at, each in inputs]
            degrees[node] = _degree(node, own)
        return degrees[self.total.inputs[0]]

    def over(self, columns: Sequence[Node], weights: Node) -> Node:
        """Rebuild the sum on other rows, with a weight for each."""
        new = dict(zip(self.columns, columns, strict=True))
        for node, places in self.steps.items():
            inputs = [new[each] if at in places else each for at, each in enumerate(node.inputs)]
            new[node] = make(
                node.op, inputs, weights.shape + node.shape[1:], node.dtype, node.detail
            )
        terms = new[self.total.inputs[0]]
        weights = shapes.reshape(weights, weights.shape + (1,) * (len(terms.shape) - 1))
        weighted = algebra.times(terms, algebra.apply("Cast", weights, dtype=terms.dtype))
        return algebra.reduce("Sum", weighted, self.total.detail)


def find(total: Node, least_rows: int) -> list[RowSum]:
    """The row sums that `total` is made from."""
    nodes = varying([total])
    sums: list[RowSum] = []
    for node in nodes:
        if node.op == "Sum" and 0 in node.detail and node.inputs[0].shape[0] >= least_rows:
            sums += filter(None, [_as_row_sum(node, nodes)])
    # A sum that feeds the terms of another, as a normalising constant does, stays as it is.
    # So does one that an op with a gradient of its own has already taken in.
    fixed = [step for each in sums for step in each.steps] + [k for k in nodes if k.op == "Custom"]
    taken = set(varying(fixed))
    return [each for each in sums if each.total not in taken]


def substituted(total: Node, replacements: dict[Node, Node]) -> Node:
    """Rebuild `total` with some of its nodes replaced."""
    new = dict(replacements)
    for node in varying([total]):
        if node not in new and any(each in new for each in node.inputs):
            inputs = (new.get(each, each) for each in node.inputs)
            new[node] = make(node.op, inputs, node.shape, node.dtype, node.detail)
    return new.get(total, total)


def _as_row_sum(total: Node, nodes: list[Node]) -> RowSum | None:
    wanted, steps = {total.inputs[0]}, {}
    columns: dict[Node, None] = {}
    for node in reversed(nodes):
        if node not in wanted:
            continue
        if (places := _inputs_with_rows(node)) is None:
            return None
        steps[node] = places
        for each in (node.inputs[at] for at in places):
            if each.varies:
                wanted.add(each)
            else:
                columns[each] = None
    return RowSum(total, dict(reversed(steps.items())), list(columns)) if columns else None


def _inputs_with_rows(node: Node) -> list[int] | None:
    """The indices of a node's per-row inputs, or None unless it is known to keep rows separate."""
    has_rows = [each.shape[:1] == node.shape[:1] for each in node.inputs]
    if node.op in _ELEMENTWISE or node.op == "Broadcast":
        inputs = enumerate(node.inputs)
        return [at for at, each in inputs if has_rows[at] and len(each.shape) == len(node.shape)]
    if node.op == "Reshape" or (node.op in REDUCTIONS and 0 not in node.detail):
        return [0] if has_rows[0] else None
    if node.op == "Gather" and node.inputs[1].shape:
        return [1]
    return [0] if node.op == "MatMul" and not node.detail else None


def _degree(node: Node, of_inputs: Sequence[float]) -> float:
    largest = max(of_inputs)
    if not largest or node.op in _LINEAR or (node.op == "Cast" and node.dtype.is_floating):
        return largest
    if node.op in ("Mul", "MulNoNan", "MatMul"):
        return sum(of_inputs)
    if node.op == "Square":
        return 2 * largest
    is_linear = {"RealDiv": 1, "SelectV2": 0}  # Unless the input at this place varies too.
    return largest if node.op in is_linear and not of_inputs[is_linear[node.op]] else math.inf

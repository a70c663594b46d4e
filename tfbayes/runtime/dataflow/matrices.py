"""Nodes of linear algebra, on the last two axes.

Small matrices are written out in elementwise ops, which work on all points at once. TensorFlow's
own ops take the larger ones, one matrix at a time.
"""

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.runtime.dataflow.algebra import apply, matmul, plus, reduce, times
from tfbayes.runtime.dataflow.node import Node, constant, make
from tfbayes.runtime.dataflow.shapes import broadcast, places_in, rearrange, reshape, transposed

# Matrices of up to this many rows are written out, as is any product with a vector.
_MOST_ROWS = 5


def swapped(x: Node, is_wanted: bool = True) -> Node:
    rank = len(x.shape)
    return transposed(x, [*range(rank - 2), rank - 1, rank - 2]) if is_wanted else x


def product(a: Node, b: Node, a_is_transposed: bool = False, b_is_transposed: bool = False) -> Node:
    if len(a.shape) == len(b.shape) == 2 and not a.varies:
        return matmul(a, swapped(b, b_is_transposed), a_is_transposed)
    if len(a.shape) == len(b.shape) == 2 and not b.varies:
        return swapped(matmul(b, swapped(a, not a_is_transposed), not b_is_transposed))
    rows, inner = a.shape[-2:][:: -1 if a_is_transposed else 1]
    shape = *_batch_of(a, b), rows, b.shape[-2 if b_is_transposed else -1]
    if inner > _MOST_ROWS and inner * np.prod(shape) > max(a.size, b.size):
        return make("MatrixProduct", [a, b], shape, a.dtype, (a_is_transposed, b_is_transposed))
    a, b = swapped(a, a_is_transposed), swapped(b, b_is_transposed)
    terms = times(reshape(a, (*a.shape, 1)), reshape(b, (*b.shape[:-2], 1, *b.shape[-2:])))
    return reshape(reduce("Sum", terms, [-2]), shape)


def cholesky(x: Node) -> Node:
    """The lower factor, from the lower triangle. It holds NaN unless `x` is positive definite."""
    if (size := x.shape[-1]) > _MOST_ROWS:
        return make("Cholesky", [_nudged(x)], x.shape, x.dtype)
    rest, columns = swapped(x), []
    for _ in range(size):
        column = _part(rest, np.s_[:1, :])
        columns.append(column := times(column, apply("Rsqrt", _part(column, np.s_[:, :1]))))
        below = _part(column, np.s_[:, 1:])
        rest = apply("Sub", _part(rest, np.s_[1:, 1:]), times(swapped(below), below))
    parts, places = [constant(0, x.dtype), *columns], np.zeros(x.shape, np.int32)
    for at, own in enumerate(places_in(parts)[1:]):
        places[..., at:, at] = own[..., 0, :]
    return rearrange(parts, places)


def _nudged(x: Node) -> Node:
    """Raise the diagonal by what a factorisation may itself lose to rounding.

    A kernel matrix at an absurd point then has a factor. TensorFlow logs a line for each that has
    none. In float32 the change would be large enough to matter.
    """
    size = x.shape[-1]
    factors = 1 + size * np.finfo(float).eps * np.eye(size)
    return times(x, constant(factors, x.dtype)) if x.dtype == tf.float64 else x


def solve(matrix: Node, x: Node, is_lower: bool = True, is_transposed: bool = False) -> Node:
    """The inverse of a triangular matrix, or of its transpose, times `x`."""
    shape = *_batch_of(matrix, x), *x.shape[-2:]
    if matrix.shape[-1] <= _MOST_ROWS and matrix.varies:
        own = swapped(matrix, is_transposed)
        return _substituted(own, broadcast(x, shape), is_lower != is_transposed)
    if len(shape) == 2 or matrix.size > matrix.shape[-1] ** 2:
        return make("TriangularSolve", [matrix, x], shape, x.dtype, (is_lower, is_transposed))
    # One matrix solves for the columns of all of `x` at once.
    axes = np.arange(len(shape))
    order = np.array([axes[-2], *axes[:-2], axes[-1]])
    moved = transposed(reshape(x, shape), order.tolist())
    columns = reshape(moved, (shape[-2], x.size // shape[-2]))
    found = solve(reshape(matrix, matrix.shape[-2:]), columns, is_lower, is_transposed)
    return transposed(reshape(found, moved.shape), order.argsort().tolist())


def _substituted(matrix: Node, x: Node, is_lower: bool) -> Node:
    """Solve by forward or back substitution."""
    size, rows = matrix.shape[-1], dict[int, Node]()
    for at in range(size) if is_lower else reversed(range(size)):
        row = _part(x, np.s_[at : at + 1, :])
        for before, known in rows.items():
            entry = _part(matrix, np.s_[at : at + 1, before : before + 1])
            row = apply("Sub", row, times(known, entry))
        rows[at] = apply("RealDiv", row, _part(matrix, np.s_[at : at + 1, at : at + 1]))
    parts = [rows[at] for at in range(size)]
    return rearrange(parts, np.concatenate(places_in(parts), -2))


def pull_back(node: Node, g: Node) -> list[Node]:
    """The gradients in the inputs of one of TensorFlow's ops, before any sum over a broadcast."""
    first, last = node.inputs[0], node.inputs[-1]
    if node.op == "MatrixProduct":
        a_is_transposed, b_is_transposed = node.detail
        return [
            swapped(product(g, last, False, not b_is_transposed), a_is_transposed),
            swapped(product(first, g, not a_is_transposed), b_is_transposed),
        ]
    lower = np.tri(first.shape[-1])
    if node.op == "TriangularSolve":
        is_lower, is_transposed = node.detail
        solved = solve(first, g, is_lower, not is_transposed)
        outer = product(*((node, solved) if is_transposed else (solved, node)), False, True)
        return [times(outer, constant(-lower if is_lower else -lower.T, g.dtype)), solved]
    # Murray (2016), "Differentiation of the Cholesky decomposition".
    halved = constant(lower - np.eye(len(lower)) / 2, g.dtype)
    half_solved = solve(node, times(product(node, g, True), halved), is_transposed=True)
    solved = solve(node, swapped(half_solved), is_transposed=True)
    return [times(plus(solved, swapped(solved)), halved)]


def _batch_of(a: Node, b: Node) -> tuple[int, ...]:
    return np.broadcast_shapes(a.shape[:-2], b.shape[:-2])


def _part(x: Node, index: Nest) -> Node:
    return rearrange([x], places_in([x])[0][..., index[0], index[1]])

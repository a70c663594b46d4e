"""Algebra on very small matrices, held as nested lists whose entries are tensors.

Written out entry by entry, it is fused into one pass over all the levels of a group. A library
factorisation of each level's matrix would be tens of times slower.
"""

import tensorflow as tf

from tfbayes.annotations import Nest

Vector = list[Nest]
# Square, or lower triangular with rows that end at the diagonal.
Matrix = list[Vector]


def cholesky(matrix: Matrix) -> Matrix:
    lower: Matrix = []
    for i, row in enumerate(matrix):
        lower.append(solve(lower, row[:i]))
        lower[i].append(tf.sqrt(row[i] - sum(each * each for each in lower[i])))
    return lower


def cholesky_of(matrix: tf.Tensor) -> Matrix:
    return cholesky([tf.unstack(row, axis=-1) for row in tf.unstack(matrix, axis=-2)])


def solve(lower: Matrix, vector: Vector) -> Vector:
    found: Vector = []
    for row, value in zip(lower, vector, strict=True):
        found.append((value - sum(a * b for a, b in zip(row, found, strict=False))) / row[-1])
    return found


def solve_transposed(lower: Matrix, vector: Vector) -> Vector:
    found: Vector = []
    for i in reversed(range(len(lower))):
        known = sum(row[i] * value for row, value in zip(lower[i + 1 :], found, strict=True))
        found.insert(0, (vector[i] - known) / lower[i][i])
    return found


def times(matrix: Matrix, vector: Vector) -> Vector:
    return [sum(a * b for a, b in zip(row, vector, strict=False)) for row in matrix]


def transposed_times(lower: Matrix, vector: Vector) -> Vector:
    size = len(lower)
    return [sum(lower[j][i] * vector[j] for j in range(i, size)) for i in range(size)]


def log_det(lower: Matrix) -> tf.Tensor:
    return sum(tf.math.log(row[-1]) for row in lower)

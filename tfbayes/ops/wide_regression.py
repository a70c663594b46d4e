"""A batch of normal linear models, worked on in the space of their rows.

With the coefficients integrated out, the response is normal, with the covariance of the noise plus
X V X'. So the work grows only as the number of columns does.
"""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.ops.random import Noise

_SERIES_TERMS = 12


class Rows(NamedTuple):
    """Matrices are [row, column] if all chains share them, and otherwise [chain, row, column].

    Attributes:
        shrunk: The columns whose coefficients' variances change. Those of the `others` are 1.
        response: [chain, row], as is the `noise`'s variance.
    """

    shrunk: tf.Tensor
    others: tf.Tensor
    response: tf.Tensor
    noise: tf.Tensor


def left_times(vectors: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    return vectors @ matrix if matrix.shape.rank == 2 else (vectors[:, None] @ matrix)[:, 0]


def times(matrix: tf.Tensor, vectors: tf.Tensor) -> tf.Tensor:
    if matrix.shape.rank == 2:
        return tf.matmul(vectors, matrix, transpose_b=True)
    return tf.linalg.matvec(matrix, vectors)


def column(matrix: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """One column for each chain, as [chain, row]."""
    if matrix.shape.rank == 2:
        return tf.transpose(tf.gather(matrix, places, axis=1))
    return tf.gather(matrix, places, axis=2, batch_dims=1)


def outer(vectors: tf.Tensor) -> tf.Tensor:
    return tf.matmul(vectors[..., None], vectors[:, None])


def signal(matrix: tf.Tensor, variances: tf.Tensor) -> tf.Tensor:
    """What some columns add to the covariance of the response."""
    if matrix.shape.rank == 3:
        return tf.matmul(matrix * variances[:, None], matrix, transpose_b=True)
    stacked = tf.reshape(
        matrix * variances[:, None], [-1, matrix.shape[1]]
    )  # One product is quicker.
    return tf.reshape(tf.matmul(stacked, matrix, transpose_b=True), [-1, *[matrix.shape[0]] * 2])


def log_kernel(lower: tf.Tensor, response: tf.Tensor) -> tf.Tensor:
    white = tf.linalg.triangular_solve(lower, response[..., None])[..., 0]
    return -0.5 * tf.reduce_sum(tf.square(white), 1)


def log_density(lower: tf.Tensor, response: tf.Tensor) -> tf.Tensor:
    """Up to a constant, from the `factor` of the covariance."""
    return log_kernel(lower, response) - tf.reduce_sum(tf.math.log(tf.linalg.diag_part(lower)), 1)


def typical_sd(lower: tf.Tensor) -> tf.Tensor:
    return tf.exp(tf.reduce_mean(tf.math.log(tf.linalg.diag_part(lower)), 1, keepdims=True))


def inverse_of(covariance: tf.Tensor) -> tf.Tensor:
    identity = tf.linalg.diag(tf.ones(covariance.shape[:2], covariance.dtype))
    root = tf.linalg.triangular_solve(factor(covariance), identity)
    return tf.matmul(root, root, transpose_a=True)


def factor(matrix: tf.Tensor) -> tf.Tensor:
    """The diagonal is raised by more than its rounding error, so that there always is one."""
    diagonal = tf.linalg.diag_part(matrix) * (1 + 1e-13) + 1e-300
    return tf.linalg.cholesky(tf.linalg.set_diag(matrix, diagonal))


def column_sums(rows: Rows, inverse: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """x'Ax and x'Ay for each shrunk column x, where A is the `inverse` covariance of y."""
    if rows.shrunk.shape.rank == 3:
        solved = inverse @ rows.shrunk
    else:
        stacked = tf.reshape(inverse, [-1, inverse.shape[1]]) @ rows.shrunk
        solved = tf.reshape(stacked, [-1, *rows.shrunk.shape])
    lengths = (tf.ones_like(inverse[:, :1]) @ (rows.shrunk * solved))[:, 0]
    return lengths, left_times(times(inverse, rows.response), rows.shrunk)


def with_variance(
    rows: Rows, before: tuple[tf.Tensor, ...], x: tf.Tensor, by: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The inverse and the `column_sums`, once the variance of column `x` has grown `by` so much."""
    inverse, lengths, pulls = before
    solved = times(inverse, x)
    gain = (by / (1 + by * tf.reduce_sum(solved * x, 1)))[:, None]
    across, pull = left_times(solved, rows.shrunk), tf.reduce_sum(solved * rows.response, 1)
    inverse -= tf.matmul((gain * solved)[..., None], solved[:, None])
    return inverse, lengths - gain * tf.square(across), pulls - gain * pull[:, None] * across


def coefficients(
    rows: Rows, variances: tf.Tensor, inverse: tf.Tensor, noise: Noise
) -> tuple[tf.Tensor, tf.Tensor]:
    """A posterior draw of the shrunk ones and the others (Bhattacharya and others, 2016)."""
    shrunk = tf.sqrt(variances) * noise.normal(*variances.shape)
    others = noise.normal(variances.shape[0], rows.others.shape[-1])
    drawn = times(rows.shrunk, shrunk) + times(rows.others, others)
    errors = rows.response - drawn - tf.sqrt(rows.noise) * noise.normal(*rows.noise.shape)
    solved = times(inverse, errors)
    shrunk += variances * left_times(solved, rows.shrunk)
    return shrunk, others + left_times(solved, rows.others)


def polya_gamma(counts: tf.Tensor | int, logits: tf.Tensor, noise: Noise) -> tf.Tensor:
    """Precisions given which binomial rows are normal (Polson, Scott and Windle, 2013).

    Each is an endless weighted sum of gammas. One gamma of the same mean and variance stands for
    all but the first terms.
    """
    size = tf.maximum(tf.abs(logits), 0.01)
    halves = np.arange(_SERIES_TERMS) + 0.5
    weights = 2 / (4 * math.pi**2 * halves**2 + tf.square(size)[..., None])
    tanh = tf.tanh(size / 2)
    mean = tanh / (2 * size) - tf.reduce_sum(weights, -1)
    variance = (2 * tanh - size * (1 - tf.square(tanh))) / (4 * size**3)
    variance -= tf.reduce_sum(tf.square(weights), -1)
    if isinstance(counts, int):  # Exponentials are far quicker to draw than gammas.
        first = -sum(tf.math.log(noise.uniform(*weights.shape)) for _ in range(counts))
    else:
        first = noise.gamma(counts[:, None] * tf.ones_like(weights))
    rest = variance / mean * noise.gamma(counts * tf.square(mean) / variance)
    return tf.reduce_sum(weights * first, -1) + rest


def utilities(signs: tf.Tensor, logits: tf.Tensor, noise: Noise) -> tuple[tf.Tensor, tf.Tensor]:
    """The logits plus logistic errors that give them these `signs`, and the errors' variances.

    Given those variances, the errors are normal (Holmes and Held, 2006).
    """
    log_share = tf.math.log(noise.uniform(*logits.shape)) - tf.nn.softplus(-signs * logits)
    errors = signs * (tf.math.log(1e-300 - tf.math.expm1(log_share)) - log_share)
    return logits + errors, 1 / polya_gamma(2, errors, noise)


def as_few_rows(matrix: tf.Tensor, response: tf.Tensor, weights: tf.Tensor) -> list[tf.Tensor]:
    """For each chain's `weights`: a square matrix and a response of unit noise, to the same end."""
    lower = factor(tf.matmul(weights[..., None] * matrix, matrix, transpose_a=True))
    white = tf.linalg.triangular_solve(lower, left_times(weights * response, matrix)[..., None])
    return [tf.linalg.matrix_transpose(lower), white[..., 0]]

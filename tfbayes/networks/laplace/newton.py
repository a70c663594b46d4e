"""Newton's method on a linearised network: some rows' log likelihood, beside a Gaussian prior."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse.linalg
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.data.rows.nests import Batch
from tfbayes.likelihoods.likelihood import observed_log_prob
from tfbayes.networks.heads import NOISE
from tfbayes.networks.laplace.curvature import Curvature, real_weights, root_inputs, weighted_roots
from tfbayes.networks.linearised.blocks import in_blocks, scaled_in_basis
from tfbayes.networks.linearised.jacobian import Chunk, Chunks, Linearisation
from tfbayes.ops.networks import gauss_newton
from tfbayes.ops.networks.gauss_newton import Block

_MOST_STEPS, _MOST_HALVINGS, _MOST_PRODUCTS = 50, 20, 100
# A search ends once it is this near the mode, in posterior sds.
_NEAR = 0.03
_DIFFERENCE = 0.05


class Terms(NamedTuple):
    """Some rows' log likelihood and its gradient in the weights.

    Attributes:
        counts: For each output, the values of `y`, by weight. Only under Gaussian noise.
        squares: Their squared errors, in units of that noise.
    """

    log_likelihood: float
    gradient: np.ndarray
    counts: np.ndarray
    squares: np.ndarray


class RowsLikelihood:
    """The likelihood of the weighted rows in `parts()`, by a flat step of the weights."""

    def __init__(self, around: Linearisation, parts: Callable[[], Iterable[Batch]]) -> None:
        self.around, self._chunks = around, around.chunks(parts)

    def chunks(self, step: np.ndarray) -> Iterator[Chunk]:
        steps = self.around.as_steps(step)
        return (self.around.moved(k, steps) if step.any() else k for k in self._chunks)

    def terms(self, step: np.ndarray, own: Values) -> Terms:
        """At the family's parameters `own`."""
        totals: Nest = 0.0, 0.0, 0.0, 0.0
        for chunk in self.chunks(step):
            value, _, gradients, *sums = self._of_chunk(chunk, own)
            found = float(value), np.concatenate(gradients, None), *map(np.asarray, sums)
            totals = [total + each for total, each in zip(totals, found, strict=True)]
        return Terms(*totals)

    def secant_curvatures(self, step: np.ndarray, own: Values) -> np.ndarray:
        """For each row, how much the slope of its log likelihood along `step` falls over it."""
        found = []
        for start, end in zip(self._chunks, self.chunks(step), strict=True):
            first, last = (self._of_chunk(each, own)[1].numpy() for each in (start, end))
            moves = (end.outputs - start.outputs).numpy()
            found.append(np.sum((first - last) * moves, 1)[: start.size])
        return np.concatenate(found)

    def curvature_times(self, chunks: Iterable[Chunk], own: Values, flat: np.ndarray) -> np.ndarray:
        roots_of = weighted_roots(self.around)

        def of_chunk(outputs: Nest, pieces: list, y: Nest, weights: Nest, *rest: Nest) -> list:
            roots = roots_of(outputs, y, weights, rest[0])
            shifts = gauss_newton.output_shifts(pieces, rest[1])
            slopes = tf.matmul(tf.matmul(shifts, roots), roots, transpose_b=True)
            return [gauss_newton.pulled_back(piece, slopes) for piece in pieces]

        program, steps = self.around.program("product", of_chunk), self.around.as_steps(flat)
        products = (program(*k[:2], *root_inputs(self.around, k), own, steps) for k in chunks)
        return sum((np.concatenate(each, None) for each in products), np.zeros(len(flat)))

    def _of_chunk(self, chunk: Chunk, own: Values) -> Nest:
        head, row_shape = self.around.network.head, self.around.network.row_shape

        def widened(part: tf.Tensor) -> tf.Tensor:
            """Under small noise, rounding would move the weights that only the prior holds."""
            return tf.cast(part, tf.float64) if head.family and part.dtype.is_floating else part

        def of_chunk(*parts: Nest) -> tuple:
            outputs, pieces, rows, weights, own = tf.nest.map_structure(widened, parts)
            distribution = head.distribution(outputs, own, row_shape)
            total = tf.reduce_sum(weights * observed_log_prob(distribution, rows, head.is_masked))
            slopes = tf.gradients(total, outputs)[0]
            counts = squares = tf.zeros(0)
            if head.is_gaussian:
                y, noise = tf.reshape(rows["y"], outputs.shape), own[NOISE] * np.ones(head.shape)
                seen = weights[:, None] * tf.cast(~tf.math.is_nan(y), y.dtype)
                errors = tf.square((y - outputs) / tf.reshape(noise, [-1]))
                errors = tf.math.multiply_no_nan(errors, seen)
                counts, squares = tf.reduce_sum(seen, 0), tf.reduce_sum(errors, 0)
            gradients = [gauss_newton.pulled_back(piece, slopes) for piece in pieces]
            return total, slopes, gradients, counts, squares

        program = self.around.program(f"terms {sorted(chunk.rows)}", of_chunk)
        return program(*chunk[:3], real_weights(chunk), own)


def covariance_times(blocks: list[Block], flat: np.ndarray) -> np.ndarray:
    parts = in_blocks(flat, [block["sd"].shape for block in blocks])
    pairs = zip(blocks, parts, strict=True)
    return np.concatenate([scaled_in_basis(k, k["sd"] ** 2, part) for k, part in pairs], None)


def find_step(
    rows: RowsLikelihood, old: Curvature, scales: np.ndarray, own: Values, step: np.ndarray
) -> tuple[np.ndarray, bool]:
    """The step from a fit's mean to the mode given more rows, and whether the search reached it.

    The fit's precision is the `old` curvature plus that of a prior with these `scales`.
    """
    precisions, size = np.repeat(scales, old.sizes) ** -2.0, len(step)

    def pull(step: np.ndarray) -> np.ndarray:
        return old.times(step) + precisions * step

    def evaluate(step: np.ndarray) -> tuple[float, np.ndarray]:
        terms, back = rows.terms(step, own), pull(step)
        return terms.log_likelihood - step @ back / 2, terms.gradient - back

    def newton_direction(step: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        chunks = Chunks(partial(rows.chunks, step))
        blocks = old.plus(rows.around, own, chunks.__iter__).solve(scales, 1.0).blocks
        if rows.around.joined:
            return covariance_times(blocks, gradient)
        # The blocks only precondition: the new rows' own curvature ties them together.
        hessian, guess = (
            scipy.sparse.linalg.LinearOperator((size, size), product, dtype=float)
            for product in (
                lambda flat: pull(flat) + rows.curvature_times(chunks, own, flat),
                partial(covariance_times, blocks),
            )
        )
        return scipy.sparse.linalg.cg(
            hessian, gradient, rtol=1e-4, maxiter=_MOST_PRODUCTS, M=guess
        )[0]

    value, gradient = evaluate(step)
    for _ in range(_MOST_STEPS):
        direction = newton_direction(step, gradient)
        # Below the last term, float32 outputs cannot show a gain.
        if direction @ gradient < _NEAR**2 + 1e-6 * abs(value):
            return step + direction, True
        for halvings in range(_MOST_HALVINGS):
            found = evaluate(trial := step + direction / 2**halvings)
            if found[0] > value:
                step, (value, gradient) = trial, found
                break
        else:
            return step, bool(direction @ gradient < 1)
    return step, False


def find_auxiliaries(
    log_likelihood: Callable[[np.ndarray], float], loc: np.ndarray, sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mode and sds of a family's unconstrained parameters, under independent normal priors."""
    point, precision = loc.copy(), sd**-2.0
    for _ in range(_MOST_STEPS):
        before = point.copy()
        for at in range(len(point)):
            nudge = _DIFFERENCE * (np.arange(len(point)) == at)
            low, middle, high = (log_likelihood(point + sign * nudge) for sign in (-1, 0, 1))
            precision[at] = sd[at] ** -2 + max(2 * middle - low - high, 0) / _DIFFERENCE**2
            slope = (high - low) / (2 * _DIFFERENCE) - (point[at] - loc[at]) / sd[at] ** 2
            point[at] += np.clip(slope / precision[at], -0.5, 0.5)
        if np.all(np.abs(point - before) * precision**0.5 < _NEAR):
            break
    return point, precision**-0.5

"""Summaries over the draws of a sweep: sums in the graph, and their joining on the host."""

from collections.abc import Iterator

import numpy as np
import scipy.special
import tensorflow as tf
from scipy.optimize.elementwise import find_root

from tfbayes.annotations import Nest

_QUICK_STEPS, _SCORE_TOLERANCE = 3, 3e-5


def moment_sums(values: tuple, weights: tf.Tensor) -> tuple:
    """Sums over draws, about the first, so that a spread that is small beside the mean survives."""
    offsets = values[0] - values[0][0]
    sums = [weighted_sum(weights, v) for v in (offsets, tf.square(offsets), *values[1:])]
    return values[0][0], *sums


def joined_sums(chunks: Iterator[tuple]) -> list[np.ndarray]:
    """From `moment_sums`: the first value's mean and variance, and the others' means."""
    origin: Nest = None
    totals: list[np.ndarray] = []
    for (first, *sums), mass in chunks:
        origin = first.astype(np.float64) if origin is None else origin
        shift = first - origin
        sums[:2] = sums[0] + mass * shift, sums[1] + shift * (2 * sums[0] + mass * shift)
        totals = [a + b for a, b in zip(totals, sums, strict=True)] if totals else sums
    offset, square, *rest = totals
    return [origin + offset, np.maximum(square - offset**2, 0), *rest]


def weighted_sum(weights: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """A matrix product, since XLA reduces a leading axis slowly on a CPU."""
    # Padding has no weight, and must not turn an infinite variance into NaN.
    weights = tf.maximum(tf.cast(weights, values.dtype), 1e-30)
    return tf.cast(tf.tensordot(weights, values, 1), tf.float64)


def stacked(chunks: Iterator[Nest]) -> list[np.ndarray]:
    """Each output over all draws, with the draws as the last axis."""
    return [np.moveaxis(np.concatenate(each), 0, -1) for each in zip(*chunks, strict=True)]


def normal_mixture_quantiles(
    mean: np.ndarray, sd: np.ndarray, weights: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """Quantiles of a normal mixture. The last axis has the components in, and `levels` out."""
    means, sds = (each.reshape(-1, len(weights)).astype(np.float64) for each in (mean, sd))

    def excess(x: np.ndarray, rows: np.ndarray, score: np.ndarray) -> np.ndarray:
        """The mixture's CDF less the level, in normal scores, where it is nearly linear."""
        shares = scipy.special.ndtr((x[:, None] - means[rows]) / sds[rows]) @ weights
        return scipy.special.ndtri(shares.clip(1e-300, 1 - 1e-16)) - score

    found, rows = [], np.arange(len(means))
    centre = means @ weights
    spread = np.sqrt((np.square(means - centre[:, None]) + np.square(sds)) @ weights)
    for score in scipy.special.ndtri(levels):
        # Most mixtures are so nearly normal that a few steps along its slope suffice.
        x, left = centre + spread * score, rows
        for _ in range(_QUICK_STEPS):
            errors = excess(x[left], left, score)
            is_off = ~(np.abs(errors) < _SCORE_TOLERANCE)
            left = left[is_off]
            x[left] -= spread[left] * errors[is_off]
        if left.size:  # A mixture's quantile lies between those of its components.
            low = np.min(means[left] + sds[left] * (score - 0.01), 1)
            high = np.max(means[left] + sds[left] * (score + 0.01), 1)
            limit = {"fatol": _SCORE_TOLERANCE}
            x[left] = find_root(excess, (low, high), args=(left, score), tolerances=limit).x
        found.append(x)
    return np.stack(found, -1).reshape(*mean.shape[:-1], -1)

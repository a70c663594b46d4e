"""The scale under which a quantile regression's posterior is as wide as its estimate's error.

The asymmetric Laplace is not the data's distribution, so a scale that fits it best gives the wrong
width. With a scale of q (1 - q) / f, where f is the density of `y` at its quantile q, the loss's
curvature equals its slope's variance, and the posterior has the sandwich covariance.

Where f varies by row, a scale that followed it fully would let the rows of least spread decide a
line that is only roughly right. So it follows the root of f, and is then as large as it must be for
the posterior to be no narrower than the sandwich in any direction.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.special
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.errors import ModelError
from tfbayes.likelihoods.families.family import Response

# Its name among the default priors, which files store.
KEY = "working scale"
_LEAST_BEYOND, _STEPS = 3, 12


class WorkingScale(NamedTuple):
    """Its log is linear in the fixed columns, between the `limits` that most rows lie within."""

    level: float
    slopes: np.ndarray
    limits: np.ndarray
    smoothing: float

    @classmethod
    def rough(cls, response: Response, num_columns: int, quantile: float) -> "WorkingScale":
        count = response.weights.sum()
        if count * min(quantile, 1 - quantile) < _LEAST_BEYOND:
            raise ModelError(
                f"Fewer than {_LEAST_BEYOND} of the {count:,.0f} rows lie beyond quantile="
                f"{quantile:g}, so they cannot place it. Choose one nearer 0.5, or another family."
            )
        level = np.log(0.5 * response.moments()[1])
        return cls(level, np.zeros(num_columns), np.zeros(2), 0.5 * count ** (-1 / 3))

    def at(self, columns: Nest) -> tf.Tensor:
        tilt = tf.reduce_sum(columns * self.slopes, -1)
        return tf.exp(self.level + tf.minimum(tf.maximum(tilt, self.limits[0]), self.limits[1]))

    def of_residuals(
        self, residuals: Response, columns: np.ndarray, quantile: float, num_fitted: float
    ) -> "WorkingScale":
        """The scale that a fit with so many effective parameters calls for."""
        errors, weights = residuals
        # A fit passes through as many rows as it has parameters, which say nothing of the density.
        order, kept = np.argsort(np.abs(errors) / self.at(columns).numpy()), np.empty(len(errors))
        spent = min(num_fitted, weights.sum() / 2)
        kept[order] = np.clip(np.cumsum(weights[order]) - spent, 0, weights[order])
        slopes, limits = _tilt(np.abs(errors), columns, kept)
        spreads = np.exp(np.clip(columns @ slopes, *limits))
        scores = errors / spreads
        least = 0.1 * np.average(np.abs(scores), weights=kept) / np.sqrt(kept.sum())  # For ties.
        sparsity = max(_sparsity(scores, kept, quantile), least, 1e-9 * np.exp(self.level))
        level = np.log(quantile * (1 - quantile) * sparsity * _widest(columns, weights, spreads))
        return WorkingScale(level, slopes / 2, limits / 2, self.smoothing)


def _widest(columns: np.ndarray, weights: np.ndarray, spreads: np.ndarray) -> float:
    """The top eigenvalue of the slope's variance over the curvature, at the `spreads`' roots."""
    design = np.c_[np.ones(len(columns)), columns] * np.sqrt(weights / spreads**1.5)[:, None]
    basis = scipy.linalg.orth(design / (np.linalg.norm(design, axis=0) + 1e-300), 1e-11)
    return np.linalg.eigvalsh(basis.T * np.sqrt(spreads) @ basis)[-1]


def _quantiles(values: np.ndarray, weights: np.ndarray, levels: Nest) -> np.ndarray:
    order = np.argsort(values)
    order = order[weights[order] > 0]
    middles = np.cumsum(weights[order]) - weights[order] / 2
    return np.interp(levels, middles / weights.sum(), values[order])


def _tilt(sizes: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """The slopes of a log-logistic regression of the residuals' sizes, shrunk, and the limits."""
    shares, slopes, limits = weights / weights.sum(), np.zeros(columns.shape[1]), np.zeros(2)
    centred = np.sqrt(shares)[:, None] * (columns - shares @ columns)
    norms = np.linalg.norm(centred, axis=0) + 1e-300
    inverse = np.linalg.pinv(centred / norms, 1e-11) / norms[:, None]
    for _ in range(_STEPS):
        scaled = sizes * np.exp(-np.clip(columns @ slopes, *limits))
        middle = _quantiles(scaled, weights, 0.5) + 1e-300
        scores = (scaled - middle) / (scaled + middle)
        slopes = slopes + 2 * inverse @ (np.sqrt(shares) * scores)
        limits = _quantiles(columns @ slopes, weights, [0.02, 0.98])
    # As James and Stein's. The variance of each orthonormal slope is about 1.6 over the count.
    chance = 1.6 * np.sum(inverse.T * centred) / weights.sum()
    kept = max(1 - chance / (np.sum(np.square(centred @ slopes)) + 1e-300), 0)
    return kept * slopes, kept * limits


def _sparsity(scores: np.ndarray, weights: np.ndarray, quantile: float) -> float:
    """One over the density at a quantile, with the bandwidth of Hall and Sheather (1988)."""
    z = scipy.special.ndtri(quantile)
    count = min(weights.sum(), 3 * np.count_nonzero(weights))  # Copies of a row fill no gaps.
    width = (0.917 * np.exp(-z * z) / (2 * z * z + 1) / count) ** (1 / 3)
    width = min(width, 0.9 * quantile, 0.9 * (1 - quantile))
    low, high = _quantiles(scores, weights, [quantile - width, quantile + width])
    return (high - low) / (2 * width)

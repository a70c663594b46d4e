"""Statistics of draws. arviz-stats is slow to import, so it is imported where it is used."""

from typing import Any

import numpy as np


def normalise(log_weights: np.ndarray) -> np.ndarray:
    weights = np.exp(log_weights.astype(np.float64) - log_weights.max())
    return weights / weights.sum()


def weights_ess(log_weights: np.ndarray) -> float:
    return float(1 / np.square(normalise(log_weights)).sum())


def pareto_k(log_weights: np.ndarray, num_draws: int | None = None) -> float:
    """The Pareto shape k of the weights' upper tail. With `num_draws`, only that tail is given."""
    count = num_draws or log_weights.size
    size = min(int(min(0.2 * count, 3 * count**0.5)), log_weights.size - 1)
    if size < 5:
        return np.inf
    tail = np.sort(np.partition(log_weights.ravel(), -size - 1)[-size - 1 :]).astype(np.float64)
    if not np.isfinite(tail[0]):
        return np.inf
    # Weights that are nearly equal, or tied at a bound, have no tail to fit.
    if tail[-1] - tail[0] < 0.05:
        return 0.0
    if tail[1 + size // 4] == tail[0]:
        return 0.0 if tail[-1] - tail[0] < np.log(10) else np.inf
    from arviz_stats.base import array_stats

    if num_draws:  # ArviZ fits the top fifth, or 3 sqrt(n), so restore the draws below the tail.
        log_weights = np.pad(tail, (max(5 * size, size * size // 9 + 1) - size - 1, 0), "edge")
    with np.errstate(all="ignore"):
        # Given `log_weights=True`, arviz-stats 0.8 fits the logs themselves.
        weights = np.exp(log_weights.reshape(1, -1) - tail[-1], dtype=np.float64)
        k = float(array_stats.pareto_khat(weights, r_eff=1.0, tail="right"))
    return k if np.isfinite(k) else np.inf


def moments(values: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance over the two leading axes, [chain, draw], in float64."""
    if weights is None:
        return values.mean((0, 1), np.float64), values.var((0, 1), np.float64)
    values, weights = values[weights > 0], weights[weights > 0]
    mean = np.tensordot(weights, values, 1)
    return mean, np.tensordot(weights, np.square(values - mean), 1)


def quantile(values: np.ndarray, weights: np.ndarray | None, q: Any) -> np.ndarray:
    if weights is None:
        return np.quantile(values, q, axis=(0, 1))
    kept = weights > 0
    return np.quantile(values[kept], q, axis=0, weights=weights[kept], method="inverted_cdf")


def resample(weights: np.ndarray, count: int, offset: float = 0.5) -> np.ndarray:
    """Systematic resampling: `count` indices, in order. `offset` is uniform on [0, 1)."""
    edges = np.cumsum(weights)
    return np.searchsorted(edges, (np.arange(count) + offset) / count * edges[-1], side="right")

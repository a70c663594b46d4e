"""The mass matrices of chains over a network's weights."""

from dataclasses import dataclass

import numpy as np

from tfbayes.inference.mcmc.geometry.metric_fit import MetricFit
from tfbayes.ops.mcmc.metric import LowRankMetric, Metric


@dataclass(frozen=True)
class TensorScales:
    """A diagonal mass matrix with one scale, the conditional sd, for each tensor of `sizes`.

    Units swap roles as a chain moves, so a scale fitted to each weight soon goes stale.
    """

    sizes: tuple[int, ...]

    def needs_many_draws(self, dim: int) -> bool:
        return False

    def diagonal(self, scale: np.ndarray) -> Metric:
        return LowRankMetric(scale, np.zeros((len(scale), 0)), np.ones(0))

    def fit(
        self, draws: np.ndarray, gradients: np.ndarray, previous: np.ndarray, correlated: bool
    ) -> MetricFit:
        def by_tensor(rows: np.ndarray) -> np.ndarray:
            starts = np.cumsum([0, *self.sizes[:-1]])
            return np.add.reduceat(np.square(rows).mean(0), starts) / self.sizes

        with np.errstate(all="ignore"):
            scales = by_tensor(gradients) ** -0.5
            spread = np.nan_to_num(np.max(np.sqrt(by_tensor(draws)) / scales), nan=1.0)
        scale = np.repeat(scales, self.sizes) if np.isfinite(scales).all() else previous
        return MetricFit(self.diagonal(scale), scale, float(spread))


@dataclass(frozen=True)
class StiffDirections(TensorScales):
    """Also slows the chains in the `rank` directions in which their gradients vary most.

    Those few limit the step. They shift all predictions together, so they last as the units change.
    """

    rank: int = 24

    def diagonal(self, scale: np.ndarray) -> Metric:
        rank = min(self.rank, len(scale))  # Zero columns, so that one program serves every fit.
        return LowRankMetric(scale, np.zeros((len(scale), rank)), np.ones(rank))

    def fit(
        self, draws: np.ndarray, gradients: np.ndarray, previous: np.ndarray, correlated: bool
    ) -> MetricFit:
        fit = super().fit(draws, gradients, previous, correlated)
        if fit.scale is previous:
            return fit
        rows = gradients * fit.scale / len(gradients) ** 0.5
        _, roots, directions = np.linalg.svd(rows, full_matrices=False)
        rank = min(self.rank, len(previous))
        count = min(rank, len(rows) // 2)
        # They are left as stiff as the next direction, or as the average one, whose root is 1.
        floor = roots[count:].max(initial=1.0)
        basis, stretch = np.zeros((len(previous), rank)), np.ones(rank)
        basis[:, :count] = directions[:count].T
        stretch[:count] = floor / np.maximum(roots[:count], floor)
        return MetricFit(LowRankMetric(fit.scale, basis, stretch), fit.scale, fit.spread)

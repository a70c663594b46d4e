"""Learning the mass matrix (metric) from draws and their gradients, on the host in float64.

Its inverse S solves S Cov(g) S = Cov(x): Seyboldt, Carlson and Carpenter, arXiv:2603.18845.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from tfbayes.ops.mcmc.metric import DenseMetric, LowRankMetric, Metric, PairedMetric

_RIDGE = 1e-6
_POWER_STEPS = 3
_MAX_PAIRING_POINTS = 512


class MetricFit(NamedTuple):
    """A mass matrix, its diagonal sds, and the largest whitened sd, which is 1 if it is perfect."""

    metric: Metric
    scale: np.ndarray
    spread: float


class MetricFitter(Protocol):
    """Fits mass matrices. It is a frozen dataclass, whose `repr` is part of a policy's version."""

    def diagonal(self, scale: np.ndarray) -> Metric:
        """A diagonal mass matrix in the same form as a fitted one, to avoid recompiling."""

    def fit(
        self, draws: np.ndarray, gradients: np.ndarray, previous: np.ndarray, correlated: bool
    ) -> MetricFit:
        """Fit to centred rows. `previous` is the last diagonal scale, kept where nothing moved."""

    def needs_many_draws(self, dim: int) -> bool:
        """Whether it learns correlations only from several times `dim` draws."""


@dataclass(frozen=True)
class DenseOrLowRank:
    # Up to this size, a dense product costs less than a low-rank one.
    max_dense: int = 200
    # The directions that a larger metric corrects. Each adds two products to every gradient.
    rank: int = 24
    # From this size those products cost as much as a gradient, and few directions stand out.
    large_dim: int = 1000
    large_rank: int = 6
    # The search for pairs compares every two coordinates.
    max_paired: int = 6000

    def needs_many_draws(self, dim: int) -> bool:
        return dim <= self.max_dense

    def _rank(self, dim: int) -> int:
        return self.rank if dim < self.large_dim else self.large_rank

    def diagonal(self, scale: np.ndarray) -> Metric:
        if len(scale) <= self.max_dense:
            return DenseMetric(np.diag(scale), np.diag(1 / scale))
        dim = len(scale)
        plain = scale, np.zeros((dim, self._rank(dim))), np.ones(self._rank(dim))
        if dim > self.max_paired:
            return LowRankMetric(*plain)
        return PairedMetric(*plain, np.arange(dim), np.ones(dim), np.zeros(dim))

    def fit(
        self, draws: np.ndarray, gradients: np.ndarray, previous: np.ndarray, correlated: bool
    ) -> MetricFit:
        scale = diagonal_scale(draws, gradients, previous)
        dim = len(scale)
        draws, gradients = draws / scale, gradients * scale
        usable = max(np.abs(draws).max(), np.abs(gradients).max()) < 1e6
        if not (correlated and usable):
            spread = np.sqrt(np.square(np.clip(draws, -1e6, 1e6)).mean(axis=0).max())
            return MetricFit(self.diagonal(scale), scale, float(spread))
        if dim <= self.max_dense:
            variances, basis = _inverse_mass(draws, gradients)
            stretch = np.sqrt(variances)
            factor = scale[:, None] * basis * stretch
            metric: Metric = DenseMetric(factor, (basis / stretch).T / scale)
            white = draws @ (basis / stretch)
        else:
            pairs = _pairs(draws, gradients) if dim <= self.max_paired else ()
            if pairs:
                partner, own, cross = pairs
                gradients = own * gradients + cross * gradients[:, partner]
                draws = own[partner] * draws - cross * draws[:, partner]
                draws /= own * own[partner] - np.square(cross)
            basis, stretch = _low_rank(draws, gradients, self._rank(dim))
            metric = (PairedMetric if pairs else LowRankMetric)(scale, basis, stretch, *pairs)
            white = draws + (draws @ basis * (1 / stretch - 1)) @ basis.T
        return MetricFit(metric, scale, float(np.sqrt(np.square(white).mean(axis=0).max())))


def diagonal_scale(draws: np.ndarray, gradients: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Estimate sds as (Var x / Var g) ** (1/4), which is exact for independent Gaussians."""
    with np.errstate(all="ignore"):
        draw_sd, gradient_sd = (np.sqrt(np.square(k).mean(axis=0)) for k in (draws, gradients))
        # Where the density is flat or linear, only the draws can tell the scale.
        scale = np.where(gradient_sd > 0, np.sqrt(draw_sd / gradient_sd), 2 * draw_sd)
    scale = np.where(np.isfinite(scale) & (scale > 0), scale, previous)
    return np.clip(np.clip(scale, previous / 1e4, previous * 100), 1e-15, 1e15)


def _pairs(draws: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each coordinate's partner, or itself, and the root of S for each pair.

    Two coordinates pair up if each one's gradient is most correlated with the other's.
    """
    count, dim = gradients.shape
    units = (gradients / (np.linalg.norm(gradients, axis=0) + 1e-300)).astype(np.float32)
    units = units[:: -(-count // _MAX_PAIRING_POINTS)]
    strength = np.abs(units.T @ units) * (count / len(units))
    np.fill_diagonal(strength, 0)
    everyone, best = np.arange(dim), strength.argmax(1)
    is_paired = (best[best] == everyone) & (strength[everyone, best] > 4 / np.sqrt(len(units)))
    partner = np.where(is_paired, best, everyone)

    def covariances(rows: np.ndarray) -> np.ndarray:
        square, shared = np.square(rows).mean(0), np.mean(rows * rows[:, partner], 0) * is_paired
        entries = np.stack([square, shared, shared, square[partner]], 1).reshape(-1, 2, 2)
        return entries + _RIDGE * np.eye(2)

    root, inverse = _power(covariances(gradients), 0.5), _power(covariances(gradients), -0.5)
    factor = _power(inverse @ _power(root @ covariances(draws) @ root, 0.5) @ inverse, 0.5)
    cross = factor[:, 0, 1] * is_paired
    return partner, factor[:, 0, 0], (cross + cross[partner]) / 2


def _power(matrices: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrices)
    return vectors * np.maximum(values, 1e-30)[:, None] ** exponent @ vectors.swapaxes(1, 2)


def _inverse_mass(draws: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and eigenvectors of the inverse mass matrix S."""
    draw_cov, gradient_cov = (each.T @ each / len(each) for each in (draws, gradients))
    # Without enough points the same ridge on both leaves unseen directions as they were.
    size = max(draw_cov.diagonal().max(), gradient_cov.diagonal().max())
    ridge = max(_RIDGE, 1e-12 * size) * np.eye(len(draw_cov))
    root = np.linalg.cholesky(gradient_cov + ridge)
    squares, turn = np.linalg.eigh(root.T @ (draw_cov + ridge) @ root)
    factor = np.linalg.solve(root.T, turn) * np.maximum(squares, _RIDGE**2) ** 0.25
    variances, basis = np.linalg.eigh(factor @ factor.T)
    return np.clip(variances, 1e-7, 1e7), basis


def _low_rank(draws: np.ndarray, gradients: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The directions in which S is above 2 or below 1/2, the strongest first, padded to `rank`."""
    dim, misfit = draws.shape[1], draws + gradients
    # Draws and gradients cancel where the metric is right, so their sum shows where it is not.
    span = np.random.default_rng(0).standard_normal((dim, min(2 * rank, len(draws))))
    for _ in range(_POWER_STEPS):
        span = np.linalg.qr(misfit.T @ (misfit @ span))[0]
    variances, inner = _inverse_mass(draws @ span, gradients @ span)
    strength = np.abs(np.log(variances))
    kept = np.argsort(-strength)[: min(rank, int(np.sum(strength > np.log(2))))]
    basis, stretch = np.zeros((dim, rank)), np.ones(rank)
    basis[:, : len(kept)], stretch[: len(kept)] = span @ inner[:, kept], np.sqrt(variances[kept])
    return basis, stretch

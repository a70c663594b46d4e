"""The least-squares fit behind a `Curve`, for all child coordinates at once.

Each has the residual s g + (x - m) / s, less a smooth function of the parents, which does no harm
unless it is divided by s. Its log s is linear in the features, and its m in the location parents u.
"""

import numpy as np

_FIRST_STEPS, _LATER_STEPS = 3, 2
# The prior sds of a log scale's slope and of its hinges, for one sd of the parent.
_SLOPE_SD, _HINGE_SD = 2.0, 1.0
# A parent is dropped from a coordinate unless its Wald statistic exceeds this.
_LEAST_EVIDENCE = 20.0


class CurveLeastSquares:
    """Damped Gauss-Newton steps, which go on from the last solution when points are added."""

    def __init__(
        self, features: np.ndarray, u: np.ndarray, log_scale: np.ndarray, count: int
    ) -> None:
        """The features come from `count` scale parents, and `log_scale` is a first guess."""
        scale_size, mean_size = 1 + features.shape[1], 1 + u.shape[1]
        self._by_parent = np.arange(1, scale_size).reshape(-1, count).T
        self._ends = [scale_size, scale_size + mean_size]
        sds = np.where(np.arange(scale_size - 1) < count, _SLOPE_SD, _HINGE_SD)
        vague = np.full(scale_size + mean_size - 1, 1e-6)
        self._prior = np.concatenate([[1e-6], sds**-2, np.ones(mean_size), vague])
        self._theta = np.zeros((log_scale.shape[1], len(self._prior)))
        self._theta[:, :scale_size] = np.linalg.lstsq(_with_ones(features), log_scale)[0].T
        self._is_new = True

    def solve(
        self, features: np.ndarray, u: np.ndarray, x: np.ndarray, g: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fit each child. Returns its log scale's slopes, and its mean's intercept and slopes."""
        features, both = _with_ones(features), _with_ones(np.concatenate([features, u], 1))
        data, theta = (features, _with_ones(u), both, x, g), self._theta
        everything = np.ones(theta.shape, bool)
        # The first step places only the means, which may be far off.
        theta, _ = self._step(theta, data, everything & (np.arange(len(theta[0])) >= self._ends[0]))
        for _ in range(_FIRST_STEPS if self._is_new else _LATER_STEPS):
            theta, precision = self._step(theta, data, everything)
        self._theta, self._is_new = theta, False
        is_free = self._significant(theta, precision)
        # The kept coefficients make up for the dropped ones, with which they are correlated.
        lost = np.einsum("dpq,dq->dp", precision, theta * ~is_free)
        theta = theta * is_free + _solved(_restricted(precision, is_free), lost * is_free)
        of_scale, of_mean, _ = np.split(self._step(theta, data, is_free)[0], self._ends, 1)
        return of_scale[:, 1:], of_mean

    def _residuals(self, theta: np.ndarray, data: tuple) -> tuple[np.ndarray, ...]:
        """The residuals, and their derivatives by the log scale and by the mean."""
        features, u, both, x, g = data
        of_scale, of_mean, of_metric = np.split(theta, self._ends, 1)
        scale = np.exp(features @ of_scale.T)
        pull, gap = scale * g, (x - u @ of_mean.T) / scale
        return pull + gap - both @ of_metric.T, pull - gap, -1 / scale

    def _step(
        self, theta: np.ndarray, data: tuple, moves: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take a Gauss-Newton step in the coefficients that `moves`. Also gives their precision."""
        features, u, both, *_ = data
        error, by_scale, by_mean = self._residuals(theta, data)
        noise = np.minimum(np.mean(np.square(error), 0), 2)[:, None] + 1e-12
        blocks = (features, by_scale), (u, by_mean), (both, -np.ones_like(error[:, :1]))
        curvature, slope = _normal_equations(blocks, error)
        precision = curvature / noise[..., None] + np.diag(self._prior)
        step = _solved(_restricted(precision, moves), (slope / noise + self._prior * theta) * moves)
        step /= np.maximum(np.abs(features @ step[:, : self._ends[0]].T).max(0), 1)[:, None]

        def loss(theta: np.ndarray, error: np.ndarray) -> np.ndarray:
            return np.square(error).sum(0) / noise[:, 0] + np.square(theta) @ self._prior

        is_better = loss(theta - step, self._residuals(theta - step, data)[0]) <= loss(theta, error)
        return theta - step * np.where(is_better, 1, 0.3)[:, None], precision

    def _significant(self, theta: np.ndarray, precision: np.ndarray) -> np.ndarray:
        """Which coefficients pass a Wald test. The others are noise, which the tails amplify."""
        balanced, sizes = _balanced(precision)
        covariance = np.linalg.inv(balanced) / sizes[:, None] / sizes[..., None]
        scale_size, end = self._ends

        def has_evidence(at: np.ndarray) -> np.ndarray:
            part, values = covariance[:, at][:, :, at], theta[:, at]
            return (np.sum(values * _solved(part, values), 1) > _LEAST_EVIDENCE)[:, None]

        is_free = np.ones(theta.shape, bool)
        for at in self._by_parent:
            is_free[:, at] = has_evidence(at)
            is_free[:, at[1:]] &= has_evidence(at[1:])
        is_scaled = is_free[:, 1:scale_size].any(1, keepdims=True)
        for at in np.arange(scale_size, end)[:, None]:
            is_free[:, at] = is_scaled & (has_evidence(at) | (at == scale_size))
        return is_free


def rough_log_scale(features: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Guess each log scale from its gradient's size: log |g| averages 0.635 below -log s."""
    sizes = np.abs(gradients)
    features, logs = _with_ones(features), np.log(sizes + 1e-3 * np.median(sizes, 0) + 1e-300)
    ridge = np.diag([1e-9, *[10.0] * (features.shape[1] - 1)])
    return -0.635 - features @ np.linalg.solve(features.T @ features + ridge, features.T @ logs)


def _with_ones(columns: np.ndarray) -> np.ndarray:
    return np.concatenate([np.ones((len(columns), 1)), columns], 1)


def _restricted(matrices: np.ndarray, kept: np.ndarray) -> np.ndarray:
    return np.where(kept[:, None] & kept[..., None], matrices, np.eye(kept.shape[1]))


def _normal_equations(blocks: tuple, error: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """J'J and J'r by coordinate. A block of J is some shared columns times a factor of its own."""

    def product(one: tuple, other: tuple) -> np.ndarray:
        pairs = one[0][:, :, None] * other[0][:, None]
        sums = (one[1] * other[1]).T @ pairs.reshape(len(pairs), -1)
        shape = pairs.shape[1:]
        return np.broadcast_to(sums.reshape(-1, *shape), (error.shape[1], *shape))

    places = range(len(blocks))
    upper = {(i, j): product(blocks[i], blocks[j]) for i in places for j in places[i:]}
    rows = [[upper[i, j] if i <= j else upper[j, i].swapaxes(1, 2) for j in places] for i in places]
    return np.block(rows), np.concatenate([(factor * error).T @ part for part, factor in blocks], 1)


def _solved(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    balanced, sizes = _balanced(matrices)
    return np.linalg.solve(balanced, (vectors / sizes)[..., None])[..., 0] / sizes


def _balanced(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scale matrices to a unit diagonal and add a tiny ridge. Also returns the scales."""
    sizes = np.sqrt(np.abs(np.einsum("dpp->dp", matrices))) + 1e-150
    balanced = np.nan_to_num(matrices / sizes[:, None] / sizes[..., None])
    return balanced + 1e-13 * np.eye(sizes.shape[1]), sizes

"""The default priors of a regression. Files store their numbers, so they are free to change.

They are weak, and in units of a large change in the predictor for one sd of a column of the
orthogonalised design. So they do not depend on the columns' origins, units or correlation.
"""

import numpy as np
import scipy.linalg
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution

tfd = tfp.distributions

# The sd of a coefficient, for a predictor in the units of y and for one behind a link.
WEAK, WEAK_BEHIND_A_LINK = 10.0, 5.0
# The scales of the priors of a group's sd, and of a smooth's, whose columns are mostly slow waves.
_GROUP_SD, _SMOOTH_SD = 2.5, 10.0
# Columns are dependent if a sum of them is this small beside their size before centring.
_ROUNDING = 1e-12


def coefficients(
    level: float,
    width: float,
    columns: np.ndarray,
    weights: np.ndarray,
    has_intercept: bool,
    centred: bool,
) -> Distribution:
    """Normals on any intercept at the columns' means, and then on the coefficients."""
    sizes = np.r_[[1.0] * has_intercept, _sizes(columns, weights, centred)]
    return tfd.Normal(np.r_[[level] * has_intercept, np.zeros(columns.shape[1])], width / sizes)


def mixing(
    columns: np.ndarray, weights: np.ndarray, has_intercept: bool, centred: bool
) -> np.ndarray | None:
    """The matrix that makes Zellner's g-prior of the independent normals of `coefficients`.

    It takes their standard scores to those of the orthogonalised design. With more columns than
    rows, least squares has no answer to keep, so they stay independent and this is None.
    """
    if not 1 < columns.shape[1] <= max(len(weights), weights.sum()):
        return None
    root = _correlation_root(columns, weights, centred)
    return scipy.linalg.block_diag(1.0, root) if has_intercept else root


def group_scale(
    unit: float, columns: np.ndarray, weights: np.ndarray, is_orthogonalised: np.ndarray
) -> Distribution:
    sizes = _sizes(columns, weights, True)
    # An intercept far from the data varies with the slopes.
    reach = np.linalg.norm(_sizes(columns, weights, False) / sizes)
    own = np.where(np.ptp(columns, 0) == 0, reach, 1) / sizes
    return tfd.HalfNormal(_GROUP_SD * unit * np.where(is_orthogonalised, 1, own))


def group_mixing(columns: np.ndarray, weights: np.ndarray, runs: list[int]) -> np.ndarray:
    """The matrix from a level's effects to those of orthonormal terms, in each correlated run."""

    def root(run: np.ndarray) -> np.ndarray:
        return _correlation_root(run, weights, False) * _sizes(run, weights, False)

    parts = np.split(columns, np.cumsum(runs)[:-1], 1)
    return scipy.linalg.block_diag(*(root(k) if k.shape[1] > 1 else 1.0 for k in parts))


def basis_scale(unit: float) -> Distribution:
    return tfd.HalfStudentT(np.float64(3), 0, _SMOOTH_SD * unit)


def step_scale(unit: float) -> Distribution:
    """For how far a trend or a season moves in a step."""
    return tfd.HalfNormal(np.float64(_GROUP_SD * unit))


def slope_scale(unit: float, num_steps: int) -> Distribution:
    """At its median, the slope's steps bend the level by one `unit` over the whole series."""
    return tfd.LogNormal(np.log(unit * np.sqrt(3 / num_steps**3)), 3.0)


def process_scale(unit: float) -> Distribution:
    return tfd.Exponential(1 / np.float64(_GROUP_SD * unit))


def length_scale(width: np.ndarray) -> Distribution:
    """90% of it lies between 0.03 and 2 times the `width` of the data."""
    return tfd.LogNormal(np.log(0.25 * width), 1.25)


def share() -> Distribution:
    return tfd.Beta(np.float64(1), 1)


def correlation(size: int) -> Distribution:
    """Less than uniform at 0, since orthogonalised terms are often strongly correlated."""
    return tfd.LKJ(size, np.float64(0.5))


def cutpoints() -> Distribution:
    return tfd.Normal(np.float64(0), 5)


def _sizes(columns: np.ndarray, weights: np.ndarray, centred: bool) -> np.ndarray:
    """Each column's sd or, if it is constant or not `centred`, its root mean square."""
    mean, square = (weights @ each / weights.sum() for each in (columns, columns**2))
    variance = weights @ (columns - mean * centred) ** 2 / weights.sum()
    return np.sqrt(np.where(variance > 1e-20 * square, variance, np.where(square > 0, square, 1)))


def _correlation_root(columns: np.ndarray, weights: np.ndarray, centred: bool) -> np.ndarray:
    """The upper Cholesky factor of the columns' correlation, with eigenvalues of 0 raised to 1."""
    shares, sizes = weights / weights.sum(), _sizes(columns, weights, centred)
    standard = np.sqrt(shares)[:, None] * (columns - centred * shares @ columns) / sizes
    root = np.linalg.qr(standard, "r")
    least = _ROUNDING * np.linalg.norm(np.r_[1, np.sqrt(shares @ columns**2) / sizes])
    # A diagonal entry can be far above the least singular value, so this only screens.
    if len(root) < len(sizes) or np.abs(np.diag(root)).min() < np.sqrt(least):
        _, values, axes = np.linalg.svd(root)
        root = np.linalg.qr(np.r_[root, axes[np.sum(values > least) :]], "r")
    return root * np.sign(np.diag(root))[:, None]

"""The default priors of a regression. Files store their numbers, so they are free to change.

They are weak, and in units of a large change in the predictor for one sd of a column.
"""

import numpy as np
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution

tfd = tfp.distributions

# The sd of a coefficient, for a predictor in the units of y and for one behind a link.
WEAK, WEAK_BEHIND_A_LINK = 10.0, 5.0
# The scales of the priors of a group's sd, and of a smooth's, whose columns are mostly slow waves.
_GROUP_SD, _SMOOTH_SD = 2.5, 10.0


def coefficients(
    level: float, width: float, columns: np.ndarray, weights: np.ndarray, has_intercept: bool
) -> Distribution:
    """Normals on any intercept at the columns' means, and then on the coefficients."""
    sizes = np.r_[[1.0] * has_intercept, _sizes(columns, weights, has_intercept)]
    return tfd.Normal(np.r_[[level] * has_intercept, np.zeros(columns.shape[1])], width / sizes)


def group_scale(unit: float, columns: np.ndarray, weights: np.ndarray) -> Distribution:
    sizes = _sizes(columns, weights, True)
    # An intercept far from the data varies with the slopes.
    reach = np.linalg.norm(_sizes(columns, weights, False) / sizes)
    return tfd.HalfNormal(_GROUP_SD * unit * np.where(np.ptp(columns, 0) == 0, reach, 1) / sizes)


def basis_scale(unit: float) -> Distribution:
    return tfd.HalfStudentT(np.float64(3), 0, _SMOOTH_SD * unit)


def correlation(size: int) -> Distribution:
    return tfd.LKJ(size, np.float64(2))


def cutpoints() -> Distribution:
    return tfd.Normal(np.float64(0), 5)


def _sizes(columns: np.ndarray, weights: np.ndarray, centred: bool) -> np.ndarray:
    """Each column's sd or, if it is constant or not `centred`, its root mean square."""
    mean, square = (weights @ each / weights.sum() for each in (columns, columns**2))
    variance = weights @ (columns - mean * centred) ** 2 / weights.sum()
    return np.sqrt(np.where(variance > 1e-20 * square, variance, np.where(square > 0, square, 1)))

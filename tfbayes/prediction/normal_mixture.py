"""Quantiles of a mixture of normal distributions."""

import numpy as np
import scipy.special
from scipy.optimize.elementwise import find_root


def quantiles(
    mean: np.ndarray, sd: np.ndarray, weights: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """The components lie along the last axis, which in the result has the `levels`."""
    means, sds = (each.reshape(-1, len(weights)).astype(np.float64) for each in (mean, sd))

    def excess(x: np.ndarray, rows: np.ndarray, score: np.ndarray) -> np.ndarray:
        """In normal scores, where it is nearly linear."""
        shares = scipy.special.ndtr((x[:, None] - means[rows]) / sds[rows]) @ weights
        return scipy.special.ndtri(shares.clip(1e-300, 1 - 1e-16)) - score

    found, rows = [], np.arange(len(means))
    for score in scipy.special.ndtri(levels):
        # A mixture's quantile lies between those of its components.
        low, high = (
            end(means + sds * (score + by), 1) for end, by in ((np.min, -0.01), (np.max, 0.01))
        )
        found.append(
            find_root(excess, (low, high), args=(rows, score), tolerances={"fatol": 3e-5}).x
        )
    return np.stack(found, -1).reshape(*mean.shape[:-1], -1)

"""The scale of a network's Gaussian noise: given, or with a prior and a start from the data."""

import math
from typing import Any

import numpy as np
import tensorflow_probability as tfp

from tfbayes.errors import ModelError
from tfbayes.networks.heads import Head
from tfbayes.options import positive_number


def given_scale(noise: Any, shape: tuple[int, ...], head: Head) -> np.ndarray | None:
    if noise is None:
        return None
    if not head.has_noise_scale:
        raise ModelError('noise_scale belongs to likelihood="gaussian". Leave it out.')
    values = np.array([positive_number("noise_scale", value) for value in np.ravel(noise).tolist()])
    if values.size not in (1, math.prod(shape)):
        raise ModelError(
            f"noise_scale has {values.size} values for {math.prod(shape)} outputs. Give one "
            "number, or one for each output."
        )
    return np.resize(values, shape)


def scale_and_start(y: np.ndarray, outputs: np.ndarray, shape: tuple) -> tuple[Any, Any]:
    """The prior's mean, and the log of the residuals' root mean square."""
    columns = y.reshape(-1, *shape)
    columns = np.where(np.isnan(columns).all(0), 0, columns)  # Masked in every row.
    level, varies = np.nanmax(abs(columns), 0), np.nanmax(columns, 0) > np.nanmin(columns, 0)
    scale = np.where(varies, np.nanstd(columns, 0), level + (level == 0))
    spread = np.sqrt(np.nanmean(np.square(columns - outputs.reshape(columns.shape)), 0))
    return scale, np.log(np.maximum(spread, 1e-5 * scale))


def prior(constants: Any) -> Any:
    return tfp.distributions.Exponential(1 / constants["y_scale"])

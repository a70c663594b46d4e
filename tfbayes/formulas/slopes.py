"""A regression's log likelihood on the host, as a function of its channels' values at the rows."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from tfbayes.annotations import Nest
from tfbayes.data.rows.nests import Batch
from tfbayes.formulas.model import FormulaModel

# From the values of all channels, [channel, row], to the log likelihood and its gradient in them.
Slopes = Callable[[np.ndarray], tuple[float, np.ndarray]]

# The step of a finite difference, in units of the predictor.
_DIFFERENCE = 1e-4


def is_normal(model: FormulaModel) -> bool:
    """Whether the log likelihood is that of a normal about the predictor, in y or its log."""
    is_censored = {"above", "below"} & model.rows.sample.keys()
    is_plain = type(model) is FormulaModel and not is_censored
    return is_plain and (model.family.of_log_y or model.family).is_normal


def slopes_at(model: FormulaModel, rows: Batch, shared: Nest) -> Slopes:
    if not is_normal(model):
        return partial(model.slopes, shared=shared, rows=rows)
    y = np.log(rows["y"]) if model.family.of_log_y else np.asarray(rows["y"])
    weights = np.asarray(rows["row_weights"]) if "row_weights" in rows else np.ones(len(y))
    constant = 0.5 * math.log(2 * math.pi) * weights.sum()
    constant += weights @ y if model.family.of_log_y else 0
    known = [np.log(rows["x"]["known_sd"])] if "known_sd" in rows["x"] else []

    @np.errstate(all="ignore")
    def slopes(channels: np.ndarray) -> tuple[float, np.ndarray]:
        mean, log_sd = *channels, *known
        inverse = np.exp(-log_sd)
        weighted = weights * (scores := (y - mean) * inverse)
        total = -0.5 * weighted @ scores - weights @ log_sd - constant
        gradient = [weighted * inverse, weighted * scores - weights]
        return float(total), np.array(gradient[: len(channels)])

    return slopes


@np.errstate(invalid="ignore")
def curvature(slopes: Slopes, channels: np.ndarray, place: int, unit: float) -> np.ndarray:
    """Minus the derivative of the slopes in one channel, as [channel, row]."""
    step = _DIFFERENCE * unit * (np.arange(len(channels)) == place)[:, None]
    behind, ahead = slopes(channels - step)[1], slopes(channels + step)[1]
    found = (behind - ahead) / (2 * _DIFFERENCE * unit)
    if 2 * np.count_nonzero(found[place]) < found.shape[1] and not _has_idle_rows(ahead):
        found[place] = np.square(ahead[place])  # A kinked density has only Fisher information.
    return found


def _has_idle_rows(slopes: np.ndarray) -> bool:
    """Whether most rows have no slope at all, as those of weight 0 do."""
    return 2 * np.count_nonzero(slopes.any(0)) < slopes.shape[1]

"""A regression's log likelihood to second order in one of its predictors."""

from typing import NamedTuple

import numpy as np

from tfbayes.annotations import Values
from tfbayes.data.rows.nests import as_arrays
from tfbayes.formulas.linear_predictor import LinearPredictor
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.parameters.component import Positive
from tfbayes.formulas.slopes import curvature, slopes_at

_NUDGE = 0.1


class Expansion(NamedTuple):
    """A row's log likelihood is about pull * e - weight * e**2 / 2, where e leaves out any offset.

    Attributes:
        powers: How fast the log of the weights grows with each constant auxiliary parameter, on its
            link's scale. For a normal's noise it is -2.
    """

    pulls: np.ndarray
    weights: np.ndarray
    powers: dict[str, float]


def expansion(model: FormulaModel, predictor: LinearPredictor, values: Values) -> Expansion:
    rows, sources = model.rows.weighted_sample(), model.sources
    x, place = as_arrays(rows["x"]), sources.index(predictor)
    slopes = slopes_at(model, rows, model.shared(values))
    channels = model.channels(values, x)

    def weights_at(channels: np.ndarray) -> np.ndarray:
        found = curvature(slopes, channels, place, predictor.role.unit)[place]
        return np.maximum(np.nan_to_num(found, posinf=0), 0)

    weights, powers = weights_at(channels), {}
    for at, each in enumerate(sources):
        if isinstance(each, Positive):
            moved = weights_at(channels + _NUDGE * (np.arange(len(sources)) == at)[:, None])
            powers[each.name] = np.log((moved.sum() + 1e-300) / (weights.sum() + 1e-300)) / _NUDGE
    pulls = slopes(channels)[1][place] + weights * (channels[place] - predictor.offset(x))
    return Expansion(np.nan_to_num(pulls), weights, powers)

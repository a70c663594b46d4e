"""Judging a forecast by the `y` that was observed: its scores, and its calibration."""

from typing import Any, NamedTuple

import numpy as np

from tfbayes.assessment import censoring, scores
from tfbayes.prediction.forecast import Forecast
from tfbayes.prediction.plots import calibration

_PLOTTED = np.array([0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95])
# Means are summed in the model's precision, so smaller probabilities are lost in rounding.
_TRUSTED_PROBABILITY = 1e-5


class Observed(NamedTuple):
    """A forecast with its mean, and `y` as `given`, as `values` and by its censored `sides`."""

    forecast: Forecast
    mean: np.ndarray
    given: Any
    values: np.ndarray
    sides: np.ndarray


def score(observed: Observed) -> dict[str, float]:
    forecast, mean, given, values, sides = observed
    if forecast.outcome != "numeric" and not sides.any():
        return {"log_prob": _of_own_class(observed), **scores.of_classes(mean, values)}
    log_beyond = _log_beyond(observed)
    found = {"log_prob": np.where(sides, log_beyond, forecast.log_prob(given)).mean()}
    if forecast.outcome != "numeric":
        return found | scores.of_classes(mean, np.where(sides, np.nan, values))
    draws = forecast.marginal_draws(int(np.clip(2**24 // values.size, 8, 4000)))
    if sides.any():
        mean, draws = (censoring.capped(each, values, sides) for each in (mean, draws))
    return found | {
        "rmse": float(np.sqrt(np.nanmean(np.square(mean - values)))),
        "crps": scores.crps(draws, values),
        "coverage": _hits(observed, log_beyond, np.array([0.9])).mean(),
    }


def plot_calibration(observed: Observed, prob: float, ax: Any) -> Any:
    forecast, mean, _, values, sides = observed
    if forecast.outcome != "numeric":
        values = np.where(sides, np.nan, values) if sides.any() else values
        cases = scores.confidence_and_hits(*scores.by_class(mean, values))
        return calibration.reliability(*scores.binned(*cases), prob, ax)
    hits = _hits(observed, _log_beyond(observed), _PLOTTED)
    tenths = scores.tenths(mean[~np.isnan(values)])
    extremes = {"lowest tenth": tenths[0], "highest tenth": tenths[-1]}
    groups = {"all rows": np.concatenate(tenths), **extremes}
    shares = {name: hits[:, rows].mean(1) for name, rows in groups.items()}
    return calibration.coverage(_PLOTTED, shares, hits.shape[1], prob, ax)


def _of_own_class(observed: Observed) -> float:
    if observed.values.ndim == 1:  # Spare a second sweep.
        shares, classes = scores.by_class(observed.mean, observed.values)
        if (own := shares[np.arange(len(classes)), classes]).min() > _TRUSTED_PROBABILITY:
            return float(np.log(own).mean())
    return float(observed.forecast.log_prob(observed.given).mean())


def _log_beyond(observed: Observed) -> np.ndarray:
    """The log probability on the censored side of each row, and 0 for the others."""
    found = np.zeros(len(observed.sides))
    for side, sign in (("above", 1), ("below", -1)):
        if (rows := observed.sides == sign).any():
            found[rows] = observed.forecast.log_tail(observed.values.astype(float), side)[rows]
    return found


def _hits(observed: Observed, log_beyond: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Whether each value is in the central interval of each level, or the chance that it is."""
    ends = observed.forecast.quantiles(np.concatenate([1 - levels, 1 + levels]) / 2)
    intervals = zip(*np.split(ends, 2), strict=True)
    hits = np.array([scores.is_covered(each, observed.values) for each in intervals])
    if not observed.sides.any():
        return hits
    return np.where(observed.sides, [censoring.chance_inside(log_beyond, k) for k in levels], hits)

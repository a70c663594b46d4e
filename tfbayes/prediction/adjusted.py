"""Forecasts that adjust another: conformal intervals, and a `y` that is modelled by its log."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfbayes.errors import ModelError
from tfbayes.likelihoods.families.family import Outcome
from tfbayes.prediction.forecast import Forecast, Moments


@dataclass(frozen=True, eq=False)
class Calibration:
    """What was tuned on validation rows. Saved results hold these fields.

    Attributes:
        spread: The temperature of a classifier, or the factor on a regression's noise. Several
            outputs have a factor each.
        scores: The rows' sorted errors: in predictive sds, or 1 minus the true class's probability.
    """

    spread: float | np.ndarray
    scores: np.ndarray

    def threshold(self, prob: float) -> float:
        """The score that a new row stays within with a probability of at least `prob`."""
        rank = math.ceil((len(self.scores) + 1) * prob - 1e-9)
        if rank > len(self.scores):
            raise ModelError(
                f"A coverage of {prob:g} needs at least {math.ceil(prob / (1 - prob)):,} "
                f"validation rows, and there are {len(self.scores):,}. Lower prob, or pass more "
                "rows."
            )
        return float(self.scores[max(rank, 1) - 1])


class _Adjusted:
    outcome: Outcome = "numeric"

    def __init__(self, inner: Forecast) -> None:
        self._inner, self.num_rows = inner, inner.num_rows
        self._moments: Moments | None = None

    def moments(self) -> Moments:
        self._moments = self._moments or self._inner.moments()
        return self._moments


class Conformal(_Adjusted):
    """Conformal intervals: the mean, plus or minus as many sds as the validation rows needed."""

    def __init__(self, inner: Forecast, calibration: Calibration) -> None:
        super().__init__(inner)
        self._calibration = calibration
        self.mean_quantiles, self.read_y = inner.mean_quantiles, inner.read_y
        self.log_prob, self.sample = inner.log_prob, inner.sample
        self.marginal_draws, self.mean_draws = inner.marginal_draws, inner.mean_draws
        self.log_tail = inner.log_tail

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        mean, epistemic, aleatoric, _ = self.moments()
        widths = [np.sign(k - 0.5) * self._calibration.threshold(abs(2 * k - 1)) for k in levels]
        return mean + np.multiply.outer(widths, np.sqrt(epistemic + aleatoric))


class Exponentiated(_Adjusted):
    """The forecast of `y`, given that of log y. The moments take the mean of log y as normal."""

    def moments(self) -> Moments:
        centre, epistemic, noise, _ = super().moments()
        mean = np.exp(centre + (epistemic + noise) / 2)
        aleatoric = np.square(mean) * np.exp(epistemic) * np.expm1(noise)
        return Moments(mean, np.square(mean) * np.expm1(epistemic), aleatoric, None)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        return np.exp(self._inner.quantiles(levels))

    def mean_quantiles(self, levels: np.ndarray) -> np.ndarray:
        return np.exp(self._inner.mean_quantiles(levels) + super().moments().aleatoric / 2)

    def read_y(self, y: Any) -> np.ndarray:
        return np.exp(self._inner.read_y(y))

    def log_prob(self, y: Any) -> np.ndarray:
        logs = self._inner.read_y(y).reshape(self.num_rows, -1)
        return self._inner.log_prob(y) - np.nansum(logs, 1)

    def sample(self, count: int, rng: np.random.Generator, part: int = 0) -> np.ndarray:
        return np.exp(self._inner.sample(count, rng, part))

    def marginal_draws(self, count: int) -> np.ndarray:
        return np.exp(self._inner.marginal_draws(count))

    def mean_draws(
        self, count: int | None, rng: np.random.Generator, of_exp: bool = False
    ) -> np.ndarray:
        return self._inner.mean_draws(count, rng, True)

    def log_tail(self, y: np.ndarray, side: str) -> np.ndarray:
        return self._inner.log_tail(np.log(np.maximum(y, np.finfo(float).tiny)), side)

"""`season(t, period=12)`: a pattern whose sum over any one period is noise (Harvey, 1989)."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.signal
import scipy.sparse
import tensorflow as tf

from tfbayes import options
from tfbayes.annotations import Values
from tfbayes.errors import ModelError
from tfbayes.formulas.parameters import defaults
from tfbayes.formulas.parameters.component import Positive
from tfbayes.formulas.parameters.priors import Priors
from tfbayes.formulas.parameters.process import Innovations, white_noise
from tfbayes.formulas.terms.dependent.in_time import Markov, TimeTerm
from tfbayes.formulas.terms.term import Arrays, Role

_LONGEST_PERIOD = 60
# In units of the predictor: the sd of the first period's effects.
_FIRST_SD = 5.0


class Season(TimeTerm):
    usage = "season(t, period=12)"

    def learn(self, frame: pd.DataFrame, /, t: Any, period: Any) -> None:  # type: ignore[override]
        smooth = "use a cyclic smooth, as in s(day, period=365.25)"
        if isinstance(period, int | float) and (period % 1 or period > _LONGEST_PERIOD):
            raise ModelError(f"period must be whole and at most {_LONGEST_PERIOD}. Or {smooth}.")
        whole = int(period) if isinstance(period, float) else period
        self._period = period = options.count("period", whole, 2)
        self.learn_times(frame, t)
        clock, gaps = self.clock, np.diff(np.unique(self.training_steps))
        first = f"period counts the steps {', '.join(clock.labels(np.arange(3)))}, ..."
        is_cycle = np.isclose(clock.step * period, 1, 0.01)
        if np.median(gaps) > 1 or (clock.kind == "numbers" and clock.step != 1 and not is_cycle):
            raise ModelError(f"{first}, which may not be those that you mean. {clock.remedy}")
        if clock.has_only_weekdays and period % 7 and period < 7:
            raise ModelError(f"{first}, with the days that have no rows. For a week, use period=7.")
        if self.size <= period:
            raise ModelError(
                f"{first}, and the times span only {self.size}. It needs over a period."
            )

    def effects(self, role: Role, priors: Priors, arrays: Arrays, weights: np.ndarray) -> Markov:
        scale = self.parameter(role, priors, "scale", defaults.step_scale(role.unit))
        first = self.first_sd(role, priors, "", _FIRST_SD * role.unit)
        found = Seasonal(role.prefix + self.name, self.step_labels, scale, self._period, first)
        found.guesses = {scale.name: 0.1 * role.unit}
        return found


class Seasonal(Markov):
    def __init__(
        self, name: str, labels: list[str], scale: Positive, period: int, first_sd: float
    ) -> None:
        self.name, self.scale, self.parents, self._period = name, scale, [scale], period
        self.shapes, self.axes = {name: (count := len(labels),)}, {name: [labels]}
        self.steps, self._first_sd = np.arange(count), first_sd
        sums = scipy.sparse.diags_array(
            [1.0] * period, offsets=range(period), shape=(count - period + 1, count)
        )
        self._innovations = Innovations(scipy.sparse.eye_array(period - 1, count), sums)
        self.pattern = self._innovations.pattern

    def entries(self, values: Values) -> np.ndarray:
        return self._innovations.entries(self._first_sd, values[self.scale.name])

    def log_prior(self, values: Values) -> tf.Tensor:
        effects, period = values[self.name], self._period
        totals = tf.concat([np.zeros(1), tf.cumsum(effects)], 0)
        first = white_noise(effects[: period - 1], self._first_sd)
        return first + white_noise(totals[period:] - totals[:-period], values[self.scale.name])

    def _after(self, last: np.ndarray, sums: np.ndarray) -> np.ndarray:
        """The effects that follow the `last` ones, and give their periods these `sums`."""
        state = -last[:, ::-1].cumsum(1)[:, ::-1]
        return scipy.signal.lfilter([1.0], np.ones(self._period), sums, 1, state)[0]

    def from_noise(self, values: Values, noise: np.ndarray) -> np.ndarray:
        first, sums = np.split(noise, [self._period - 1], 1)
        first = first * self._first_sd
        return np.c_[first, self._after(first, values[self.scale.name][:, None] * sums)]

    def continued(self, values: Values, past: slice, noise: np.ndarray) -> np.ndarray:
        sums = (values[self.scale.name] * noise[:, 0]).T
        return self._after(values[self.name][:, 1 - self._period :], sums)

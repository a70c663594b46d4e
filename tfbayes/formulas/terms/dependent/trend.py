"""`trend(t)`: a level that is a random walk, and perhaps a slope that is one too (Harvey, 1989)."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import tensorflow as tf

from tfbayes import options
from tfbayes.annotations import Values
from tfbayes.formulas.parameters import defaults
from tfbayes.formulas.parameters.component import Positive
from tfbayes.formulas.parameters.priors import Priors
from tfbayes.formulas.parameters.process import Innovations, white_noise
from tfbayes.formulas.terms.dependent.in_time import Markov, TimeTerm
from tfbayes.formulas.terms.term import Arrays, Role


class Trend(TimeTerm):
    usage = "trend(t) or trend(t, slope=True)"
    holds_level = True

    def learn(self, frame: pd.DataFrame, /, t: Any, *, slope: Any = False) -> None:  # type: ignore[override]
        self._has_slope = bool(options.flag("slope", slope))
        self.learn_times(frame, t)

    def effects(self, role: Role, priors: Priors, arrays: Arrays, weights: np.ndarray) -> Markov:
        scales = [self.parameter(role, priors, "scale", defaults.step_scale(role.unit))]
        if self._has_slope:
            usual = defaults.slope_scale(role.unit, self.size)
            scales.append(self.parameter(role, priors, "slope_scale", usual))
        # An intercept is the level before the first step. Without one, it may start anywhere.
        wide = defaults.WEAK * np.hypot(role.unit, role.level)
        start = None if role.has_intercept else self.first_sd(role, priors, "", wide)
        slope = self.first_sd(role, priors, "_slope", role.unit)
        return RandomWalk(role.prefix + self.name, self.step_labels, scales, start, slope)

    def matrix(self, arrays: Arrays) -> scipy.sparse.sparray:
        (found := super().matrix(arrays)).resize(
            len(arrays["codes"]), self.size * (1 + self._has_slope)
        )
        return found


class RandomWalk(Markov):
    """The first level has the sd `start`, or else that of a step. The first slope has `unit`."""

    def __init__(
        self, name: str, labels: list[str], scales: list[Positive], start: float | None, unit: float
    ) -> None:
        self.name, self.parents, self._start, self._unit = name, [*scales], start, unit
        names, count = [name, f"{name}_slope"][: len(scales)], len(labels)
        self.shapes, self.axes = dict.fromkeys(names, (count,)), {k: [labels] for k in names}
        self.steps, self._slope = np.tile(np.arange(count), len(names)), names[1:]
        self.guesses = {k.name: 0.3 * unit / count**at for at, k in enumerate(scales)}
        same, earlier = scipy.sparse.eye_array(count), scipy.sparse.eye_array(count, k=-1)
        rows = [[same - earlier, -earlier], [None, same - earlier]]
        whole = scipy.sparse.block_array(rows if self._slope else [rows[0][:1]], format="csr")
        parts = ((whole[[at]], whole[at + 1 : at + count]) for at in range(0, self.size, count))
        self._innovations = Innovations(*(each for pair in parts for each in pair))
        self.pattern = self._innovations.pattern

    def _sds(self, values: Values) -> list:
        """Of the first level and its steps, and then of any first slope and its steps."""
        level, *slope = (values[each.name] for each in self.parents)
        return [self._start or level, level, *[self._unit] * len(slope), *slope]

    def entries(self, values: Values) -> np.ndarray:
        return self._innovations.entries(*self._sds(values))

    def log_prior(self, values: Values) -> tf.Tensor:
        level = values[self.name]
        parts = [level[:1], level[1:] - level[:-1]]
        for slope in map(values.__getitem__, self._slope):
            parts = [parts[0], parts[1] - slope[:-1], slope[:1], slope[1:] - slope[:-1]]
        return sum(map(white_noise, parts, self._sds(values)))

    def from_noise(self, values: Values, noise: np.ndarray) -> np.ndarray:
        sds = np.stack(np.broadcast_arrays(*self._sds(values)), 1)
        counts = [1, *np.subtract(self.shapes[self.name], 1)] * len(self.shapes)
        level, *slopes = np.split(noise * np.repeat(sds, counts, 1), len(self.shapes), 1)
        slopes = [each.cumsum(1) for each in slopes]
        level[:, 1:] += sum(each[:, :-1] for each in slopes)
        return np.concatenate([level.cumsum(1), *slopes], 1)

    def continued(self, values: Values, past: slice, noise: np.ndarray) -> np.ndarray:
        sds = self._sds(values)
        moves = sds[1] * noise[:, 0]
        for name in self._slope:
            moves += values[name][:, -1] + sds[3] * (noise[:, 1].cumsum(0) - noise[:, 1])
        return (values[self.name][:, -1] + moves.cumsum(0)).T

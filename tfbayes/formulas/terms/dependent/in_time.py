"""`TimeTerm`: one effect for each step of a series, from its first time to its last."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from tfbayes.annotations import Nest, Values
from tfbayes.data import columns
from tfbayes.formulas.parameters.effects import Effects
from tfbayes.formulas.parameters.process import Process
from tfbayes.formulas.terms.dependent.clock import MOST_STEPS, Clock, require_few_steps
from tfbayes.formulas.terms.dependent.term import DependentTerm, generator
from tfbayes.formulas.terms.levels import Levels
from tfbayes.formulas.terms.term import Arrays
from tfbayes.prediction.predictor import Groups
from tfbayes.runtime.memory import require_memory

_NEW_SERIES, _NO_SERIES = -1, -2


class Markov(Process):
    @abstractmethod
    def continued(self, values: Values, past: slice, noise: np.ndarray) -> np.ndarray:
        """The next effects after those at `past`, as [draw, step], from noise [step, 2, draw]."""


class TimeTerm(DependentTerm):
    """Steps without a row have their effects too, so a gap needs nothing more.

    For rows past the end, the arrays also have the "series", a hash of any new one's label in
    "labels", and the "steps".

    Attributes:
        starts: Where each series begins among the effects, and then their number.
    """

    def learn_times(self, frame: pd.DataFrame, t: Any, by: Any = None) -> None:
        self._t = self.column(t, "The time")
        self.clock = Clock(self._t.read(frame))
        self._by = None if by is None else self.column(by, "by")
        self._levels = self._by and Levels(self._by.read(frame).to_frame())
        self.factors = tuple(self._by.names) if self._by else ()
        steps, series = self.clock.steps(self._t.read(frame)), self._series(frame, "seen")[0]
        by_series = pd.Series(steps).groupby(series)
        self._first, self._last = by_series.min().to_numpy(), by_series.max().to_numpy()
        self.starts = np.r_[0, np.cumsum(self._last - self._first + 1)]
        self.size, self.training_steps = int(self.starts[-1]), steps
        require_few_steps(self.size, len(frame), self.clock.remedy)

    @property
    def steps(self) -> np.ndarray:
        return np.arange(self.size) + np.repeat(
            self._first - self.starts[:-1], np.diff(self.starts)
        )

    @property
    def step_labels(self) -> list[str]:
        labels = self.clock.labels(self.steps)
        if not self._levels:
            return labels
        owners = np.repeat(self._levels.labels, np.diff(self.starts))
        return [f"{owner}:{label}" for owner, label in zip(owners, labels, strict=True)]

    def _series(self, frame: pd.DataFrame, groups: Groups) -> tuple[np.ndarray, np.ndarray]:
        zeros = np.zeros(len(frame), np.int64)
        if not (self._by and self._levels):
            return zeros, zeros
        codes, hashes = self._levels.find(self._by.read(frame).to_frame(), groups == "new")
        is_new = codes >= len(self._levels.labels)
        return np.where(is_new, _NEW_SERIES, codes), hashes * is_new

    def locate(self, frame: pd.DataFrame, groups: Groups) -> Arrays:
        if groups == "none" and self._by:
            codes = np.full(len(frame), self.size, np.int32)
            return {"codes": codes, "series": np.full(len(frame), _NO_SERIES)}
        times = self._t.read(frame)
        steps, (series, labels) = self.clock.steps(times), self._series(frame, groups)
        is_known = series >= 0
        remedy = "A series goes only forwards. Predict at its first training time or later."
        columns.reject_rows(
            times, is_known & (steps < self._first[series]), "an early time", remedy
        )
        ahead = steps - np.where(is_known, self._last[series], steps.min())
        remedy = f"The limit is {MOST_STEPS:,} steps ahead."
        columns.reject_rows(times, ahead > MOST_STEPS, "a time too far ahead", remedy)
        codes = self.starts[:-1][series] + steps - self._first[series]
        is_new = ~is_known | (ahead > 0)
        if is_new.any():
            keys = np.column_stack([series, labels, steps])[is_new]
            codes[is_new] = self.size + np.unique(keys, axis=0, return_inverse=True)[1]
        return {"codes": codes.astype(np.int32), "series": series, "labels": labels, "steps": steps}

    def _beyond(self, arrays: Arrays, num_draws: int) -> Iterator[tuple[Nest, ...]]:
        """For each series with later rows: those, their steps ahead, its past and a noise key."""
        is_new = (arrays["codes"] >= self.size) & (arrays["series"] > _NO_SERIES)
        new = pd.DataFrame(arrays)[is_new]
        for (series, label), rows in new.groupby(["series", "labels"]) if len(new) else ():
            is_known, steps = series >= 0, rows["steps"].to_numpy()
            past = slice(*self.starts[series : series + 2]) if is_known else slice(0)
            ahead = steps - (self._last[series] + 1 if is_known else steps.min())
            what = f"{num_draws:,} draws of {ahead.max() + 1:,} steps ahead"
            remedy = "Lower num_draws, or predict less far."
            require_memory(64.0 * (ahead.max() + 1) * num_draws, what, remedy)
            yield rows.index.to_numpy(), ahead, past, (series + 1, label)

    def draws_at(self, effects: Effects, draws: Arrays, arrays: Arrays, stream: int | None) -> Nest:
        assert isinstance(effects, Markov)
        known, codes = draws[effects.name], arrays["codes"] - self.size
        if codes.max() < 0:
            return known
        found = np.zeros((len(known), codes.max() + 1))
        for rows, ahead, past, key in self._beyond(arrays, len(known)):
            noise = generator(effects.name, *key).standard_normal((ahead.max() + 1, 2, len(known)))
            found[:, codes[rows]] = effects.continued(draws, past, noise)[:, ahead]
        return np.concatenate([known, found], 1)

    def moments_beyond(self, effects: Process, draws: Values, arrays: Arrays) -> np.ndarray:
        """Each step's noise adds the square of one response to the variance."""
        assert isinstance(effects, Markov)
        found = super().moments_beyond(effects, draws, arrays)
        for rows, ahead, past, _ in self._beyond(arrays, count := found.shape[1]):
            impulses = np.zeros((3, ahead.max() + 1, 2, count))
            impulses[[1, 2], 0, [0, 1]] = 1
            mean, *others = (effects.continued(draws, past, each) for each in impulses)
            variances = sum(np.square(each - mean).cumsum(1) for each in others)
            is_known = past.stop > 0  # A new series is stationary from its first step.
            found[..., rows] = mean[:, ahead], variances[:, ahead * is_known]  # type: ignore[index]
        return found

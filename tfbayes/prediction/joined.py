"""Predicting a part of the rows at a time: those of a stream, or those of each device."""

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from tfbayes.annotations import Nest
from tfbayes.data.frames import is_container
from tfbayes.data.rows.first_pass import digest
from tfbayes.data.rows.nests import hashes, length, take
from tfbayes.data.rows.opening import open_in_order, require_same_rows
from tfbayes.data.rows.streams import Stream
from tfbayes.errors import ModelError
from tfbayes.likelihoods.families.family import Outcome
from tfbayes.prediction.forecast import Forecast, Moments, joined_moments
from tfbayes.prediction.means import require_room
from tfbayes.runtime.replicas import Replicas

# Gives the forecast at some rows.
Make = Callable[[Nest], Forecast]
# Gives this worker's parts, afresh for each question.
Parts = Callable[[], Iterable["_Part"]]
Answer = TypeVar("Answer")


class _Part(NamedTuple):
    forecast: Callable[[], Forecast]
    rows: slice


def over_replicas(x: Nest, make: Make, replicas: Replicas) -> Forecast:
    """The forecast at rows that every worker holds."""
    if replicas.num_workers > 1:
        require_same_rows([digest(hashes(x))], replicas)
    return make(x) if replicas.count == 1 else shared_among(x, make, replicas)


def shared_among(x: Nest, make: Make, replicas: Replicas) -> "JoinedForecast":
    own = replicas.own_slice(length(x))
    parts = _by_device(take(x, own), own.start, make, replicas)
    return JoinedForecast(parts.copy, length(x), replicas)


def _by_device(x: Nest, first: int, make: Make, replicas: Replicas) -> list[_Part]:
    edges = np.unique(np.linspace(0, length(x), len(replicas.devices) + 1).astype(int)).tolist()
    return [
        _Part(cache(partial(make, take(x, slice(a, b)))), slice(first + a, first + b))
        for a, b in itertools.pairwise(edges)
    ]


def over_stream(stream: Stream, make: Make, replicas: Replicas) -> Forecast:
    """The forecast at a dataset's rows. A large dataset is read again for each question."""
    rows = open_in_order(stream, replicas)

    def streamed() -> Iterable[_Part]:
        return (_Part(partial(make, x), slice(at, at + length(x))) for x, at in rows.parts())

    if rows.example is not None:
        return JoinedForecast(streamed, rows.num_rows, replicas, partial(make, rows.example))
    if replicas.count == 1:
        return make(next(rows.parts())[0])
    held = [part for x, first in rows.parts() for part in _by_device(x, first, make, replicas)]
    return JoinedForecast(held.copy, rows.num_rows, replicas)


class JoinedForecast:
    """The forecasts of some parts, end to end. Every worker must ask it the same questions.

    `example` gives a forecast that shows the kind of outcome, without reading the first part.
    """

    def __init__(
        self, parts: Parts, num_rows: int, replicas: Replicas, example: Callable | None = None
    ) -> None:
        self._parts, self.num_rows, self._replicas = parts, num_rows, replicas
        examples = [example] if example else (part.forecast for part in parts())
        outcomes = replicas.all_gather(lambda: next((each().outcome for each in examples), None))
        self.outcome: Outcome = next(filter(None, outcomes))
        self._moments: Moments | ModelError | None = None

    def ask(self, question: Callable[[Nest, slice], Answer]) -> list[Answer]:
        """The answer of each part of all workers, given its forecast and the places of its rows."""
        replicas = self._replicas

        def answer(part: _Part) -> Answer:
            try:
                forecast = part.forecast()
            except ModelError as error:
                place = f"Counting from row {part.rows.start:,} of x" if part.rows.start else "In x"
                raise ModelError(f"{place}: {error}") from error
            return question(forecast, part.rows)

        gathered = replicas.all_gather(lambda: list(replicas.on_devices(answer, self._parts())))
        return [each for answers in gathered for each in answers]

    def moments(self) -> Moments:
        """Find the moments once. They, or the error, are cached, so one worker can ask again."""
        try:
            self._moments = self._moments or joined_moments(self.ask(lambda k, _: k.moments()))
        except ModelError as error:
            self._moments = error
        if isinstance(self._moments, ModelError):
            raise self._moments
        return self._moments

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        return np.concatenate(self.ask(lambda each, _: each.quantiles(levels)), 1)

    def mean_quantiles(self, levels: np.ndarray) -> np.ndarray:
        return np.concatenate(self.ask(lambda each, _: each.mean_quantiles(levels)), 1)

    def read_y(self, y: Any) -> np.ndarray:
        return np.concatenate(self.ask(lambda each, rows: each.read_y(self._cut(y, rows))))

    def log_prob(self, y: Any) -> np.ndarray:
        return np.concatenate(self.ask(lambda each, rows: each.log_prob(self._cut(y, rows))))

    def sample(self, count: int, rng: np.random.Generator, part: int = 0) -> np.ndarray:
        # Without a seed each worker has its own generator, but a draw's parameters must be common.
        rng.bit_generator.state = self._replicas.all_gather(lambda: rng.bit_generator.state)[0]
        draws = self.ask(lambda each, at: each.sample(count, copy.deepcopy(rng), part + at.start))
        return np.concatenate(draws, 1)

    def marginal_draws(self, count: int) -> np.ndarray:
        return np.concatenate(self.ask(lambda each, _: each.marginal_draws(count)), 1)

    def mean_draws(
        self, count: int | None, rng: np.random.Generator, of_exp: bool = False
    ) -> np.ndarray:
        def of_part(each: Forecast, rows: slice) -> np.ndarray:
            found = each.mean_draws(count, copy.deepcopy(rng), of_exp)
            require_room(len(found), self.num_rows, found[0, 0].nbytes)
            return found

        rng.bit_generator.state = self._replicas.all_gather(lambda: rng.bit_generator.state)[0]
        return np.concatenate(self.ask(of_part), 1)

    def log_tail(self, y: np.ndarray, side: str) -> np.ndarray:
        tails = self.ask(
            lambda each, rows: each.log_tail(self._cut(y, rows) if y.ndim else y, side)
        )
        return np.concatenate(tails)

    def _cut(self, y: Any, rows: slice) -> Any:
        if isinstance(y, Mapping):
            return {name: self._cut(part, rows) for name, part in y.items()}
        if is_container(y):
            return [self._cut(part, rows) for part in y]
        if len(y) != self.num_rows:
            raise ModelError(
                f"y has {len(y):,} rows, but the prediction has {self.num_rows:,}. Give one "
                "observation for each row."
            )
        return y.iloc[rows] if isinstance(y, pd.Series | pd.DataFrame) else y[rows]

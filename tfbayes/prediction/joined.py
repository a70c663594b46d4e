"""Predicting a part of the rows at a time: those of a stream, or those of each device."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tfbayes.data.reader import is_container
from tfbayes.data.rows import survey
from tfbayes.data.rows.shards import own_files
from tfbayes.data.rows.streams import EMPTY, Stream, joined, length, num_bytes, take
from tfbayes.errors import ModelError
from tfbayes.likelihoods.families import Outcome
from tfbayes.prediction.forecast import Forecast, Moments, joined_moments
from tfbayes.runtime.replicas import Replicas

Make = Callable[[Any], Forecast]


class Part(NamedTuple):
    forecast: Callable[[], Forecast]
    rows: slice


def over_replicas(x: Any, make: Make, replicas: Replicas) -> Forecast:
    """For rows that every worker holds."""
    return make(x) if replicas.count == 1 else shared_among(x, make, replicas)


def shared_among(x: Any, make: Make, replicas: Replicas) -> "JoinedForecast":
    own = replicas.own_slice(length(x))
    parts = _by_device(take(x, own), own.start, make, replicas)
    return JoinedForecast(lambda: parts, length(x), replicas)


def _by_device(x: Any, first: int, make: Make, replicas: Replicas) -> list[Part]:
    edges = np.unique(np.linspace(0, length(x), len(replicas.devices) + 1).astype(int)).tolist()
    return [
        Part(cache(partial(make, take(x, slice(a, b)))), slice(first + a, first + b))
        for a, b in zip(edges, edges[1:], strict=False)
    ]


def over_stream(stream: Stream, make: Make, replicas: Replicas | None = None) -> Forecast:
    """A small dataset is read once. A large one is read for each question."""
    replicas = replicas or Replicas()
    # Files that are interleaved would come in another order if each worker took its own.
    own = "" if replicas.num_workers == 1 or stream.mixes_rows else own_files(stream, replicas)
    stream = stream if isinstance(own, str) else own
    held, count, digests = replicas.everywhere(partial(_read, stream))
    if isinstance(own, str):
        _require_same(digests, replicas)
        wanted, first, total = replicas.own_slice(count), 0, count
    else:
        counts = replicas.from_each(lambda: count)
        wanted, first, total = slice(0, count), sum(counts[: replicas.worker]), sum(counts)
    if not total:
        raise ModelError(EMPTY)
    if held is None:
        # One worker may take the order of its first answer, but several have agreed on this one.
        known = dict(enumerate(digests)) if replicas.num_workers > 1 else {}
        parts = partial(_streamed_parts, stream, known, wanted, first, make)
        return JoinedForecast(parts, total, replicas, lambda: make(next(stream.chunks())[0]))
    if replicas.count == 1:
        return make(joined(held)[0])
    x = take(joined(held)[0], wanted) if held else np.zeros(0)
    return JoinedForecast(_by_device(x, first + wanted.start, make, replicas).copy, total, replicas)


def require_same_rows(x: Any, replicas: Replicas) -> None:
    _require_same([_digest(x)], replicas)


def _require_same(digests: list[bytes], replicas: Replicas) -> None:
    if len(set(replicas.from_each(hashlib.sha256(b"".join(digests)).hexdigest))) > 1:
        raise ModelError(
            "The workers were given different rows, or the same in another order, so their answers "
            "would not line up. Give all the same x, without shuffling, or leave out strategy."
        )


def _read(stream: Stream) -> tuple[list[tuple] | None, int, list[bytes]]:
    """The chunks if they are few enough to hold, the number of rows, and each chunk's digest."""
    held: list[tuple] | None = []
    size, count, digests = 0, 0, []
    for chunk in stream.chunks():
        size, count = size + num_bytes(chunk), count + length(chunk)
        held = None if held is None or size > survey.RESIDENT_BYTES else [*held, chunk]
        digests.append(_digest(chunk))
    return held, count, digests


def _digest(chunk: Any) -> bytes:
    return hashlib.sha256(survey.hashes(chunk).tobytes()).digest()


def _streamed_parts(
    stream: Stream, digests: dict[int, bytes], wanted: slice, first: int, make: Make
) -> Iterator[Part]:
    """The `wanted` rows of a stream, whose first row is number `first` of all."""
    start = 0
    for index, chunk in enumerate(stream.chunks()):
        if digests.setdefault(index, digest := _digest(chunk)) != digest:
            raise ModelError(
                "The dataset is too large to hold, and its rows have changed or come in another "
                "order, so this answer would not line up with the earlier ones. Predict on a "
                "dataset without shuffling or augmentation."
            )
        low, high = max(wanted.start, start), min(wanted.stop, start + length(chunk))
        if low < high:
            x = take(chunk[0], slice(low - start, high - start))
            yield Part(partial(make, x), slice(first + low, first + high))
        start += length(chunk)


class JoinedForecast:
    """The forecasts of some parts, end to end. Every worker must ask it the same questions.

    Args:
        parts: Gives this worker's, afresh for each question.
        example: Gives a forecast of the same kind, if going to the first part would not do.
    """

    def __init__(
        self,
        parts: Callable[[], Iterable[Part]],
        num_rows: int,
        replicas: Replicas,
        example: Callable[[], Forecast] | None = None,
    ) -> None:
        self._parts, self.num_rows, self._replicas = parts, num_rows, replicas
        examples = [example] if example else (part.forecast for part in parts())
        outcomes = replicas.from_each(lambda: next((each().outcome for each in examples), None))
        self.outcome: Outcome = next(filter(None, outcomes))
        self._moments: Moments | ModelError | None = None

    def ask(self, question: Callable[[Any, slice], Any]) -> list:
        """The answer of each part of all workers, given its forecast and the places of its rows."""
        replicas = self._replicas

        def answer(part: Part) -> Any:
            try:
                forecast = part.forecast()
            except ModelError as error:
                place = f"Counting from row {part.rows.start:,} of x" if part.rows.start else "In x"
                raise ModelError(f"{place}: {error}") from error
            return question(forecast, part.rows)

        def own() -> list:
            return list(replicas.on_devices(answer, self._parts()))

        return [each for answers in replicas.from_each(own) for each in answers]

    def moments(self) -> Moments:
        """The answer or the refusal is kept, so that one worker can ask again by itself."""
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
        rng.bit_generator.state = self._replicas.from_each(lambda: rng.bit_generator.state)[0]

        def draw(each: Forecast, rows: slice) -> np.ndarray:
            return each.sample(count, copy.deepcopy(rng), part + rows.start)

        return np.concatenate(self.ask(draw), 1)

    def marginal_draws(self, count: int) -> np.ndarray:
        return np.concatenate(self.ask(lambda each, _: each.marginal_draws(count)), 1)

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

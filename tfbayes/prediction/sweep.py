"""Running a model's likelihood over many draws and many rows, in bounded memory."""

from collections.abc import Callable, Hashable, Iterator
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.data.reader import count_rows
from tfbayes.likelihoods.likelihood import Likelihood
from tfbayes.likelihoods.support import unwrapped
from tfbayes.runtime.compiled import graphs
from tfbayes.runtime.compiled.batching import MappedFunction, PointFunction
from tfbayes.runtime.compiled.program import Mode, to_numpy

_FEW_ROWS, _MAX_ROWS = 16, 2048
# A chunk that stays in the processor's cache runs about four times as fast as a large one.
_CHUNK_COST = 2**21
# Below this, compiling would take longer than the work.
_WORTH_COMPILING = 2**28
# Draws that take less room than this are copied into tensors once, for all spans of rows.
_MOST_KEPT_BYTES = 2**26


class Chunk(NamedTuple):
    """What a program gave for some of the chosen draws, padding and all, and their total weight."""

    draws: slice
    values: list[np.ndarray]
    mass: float


class Sweep:
    """Weighted draws of a model's parameters, and the encoded rows to evaluate them at."""

    def __init__(
        self, likelihood: Likelihood, draws: Values, weights: np.ndarray | None, inputs: Nest
    ) -> None:
        count = len(next(iter(draws.values())))
        self._likelihood, self._draws, self._x = likelihood, draws, to_numpy(inputs)
        self._weights = np.full(count, 1 / count) if weights is None else weights
        self.num_rows = count_rows(inputs, "x")
        self._rows = self._chunk_rows()

    def _chunk_rows(self, most_chunks: int = 64) -> int:
        """Rows go in chunks of two sizes, so that a new number of them traces nothing."""
        likelihood, count = self._likelihood, self.num_rows
        if count == likelihood.own_rows:
            return min(count, _MAX_ROWS)
        if likelihood.is_of_network:  # Its rows cost too much to pad far.
            return min(_power_of_two(count), _MAX_ROWS, likelihood.most_rows)
        # Each chunk of rows reads all the parameters again.
        width = sum(np.size(each[0]) for each in self._draws.values())
        few = int(np.clip(_power_of_two(width) // _FEW_ROWS, _FEW_ROWS, _MAX_ROWS))
        return few if count <= min(most_chunks * few, _MAX_ROWS) else _MAX_ROWS

    def _chunk(self, nest: Nest, start: int, size: int) -> Nest:
        """Some rows from `start`. Past the end, the last one is repeated."""
        places = np.minimum(np.arange(start, start + size), self.num_rows - 1)
        return tf.nest.map_structure(lambda part: part[places], nest)

    @cached_property
    def _example(self) -> tuple[Distribution, int]:
        """The likelihood as traced, good for its type and shapes, and its cost for one chunk."""
        likelihood, first = self._likelihood, {k: value[0] for k, value in self._draws.items()}
        arguments, seen = (first, self._chunk(self._x, 0, self._rows), likelihood.constants), []

        def look(draw: Nest, x: Nest, constants: Nest) -> tuple:
            seen.append(likelihood.distribution(draw, x, constants))
            return ()

        def trace() -> tuple[Distribution, int]:
            cost = graphs.cost(graphs.trace(look, *arguments))
            return unwrapped(seen[0]), cost + 4 * self._rows * int(np.prod(likelihood.row_shape))

        return likelihood.cache.get(
            ("example", likelihood.row_shape, graphs.structure(arguments)), trace
        )

    def _sweep(
        self,
        name: str,
        describe: Callable[..., tuple],
        reduce: Callable[[tuple, tf.Tensor], tuple] | None,
        combine: Callable[[Iterator[tuple]], list[np.ndarray]],
        chosen: np.ndarray | None = None,
        y: Nest = (),
        rng: np.random.Generator | None = None,
    ) -> list[np.ndarray]:
        """Apply `describe` to the likelihood of each `chosen` draw (by default all), by chunk.

        `reduce` shrinks a chunk of draws in the graph, and `combine` joins those on the host.
        """
        # Many samplers run for one draw at a time, so they need many rows in a call.
        rows = self._chunk_rows(most_chunks=1) if rng else self._rows
        if reduce is None:  # All draws of a row are then held at once.
            count = len(self._weights if chosen is None else chosen)
            rows = min(rows, _power_of_two(max(2**22 // count, 1) + 1) // 2)

        def real(chunk: Chunk, span: slice) -> Nest:
            if reduce:
                return chunk.values, chunk.mass
            return [each[: length_of(chunk.draws), : length_of(span)] for each in chunk.values]

        outputs: list[np.ndarray] = []
        for span, chunks in self._chunks(name, describe, reduce, rows, chosen, y, rng):
            parts = combine(real(each, span) for each in chunks)
            outputs = outputs or [np.empty((self.num_rows, *p.shape[1:]), p.dtype) for p in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[span] = part[: length_of(span)]
        return outputs

    def _chunks(
        self,
        name: Hashable,
        describe: Callable[..., tuple],
        reduce: Callable[[tuple, tf.Tensor], tuple] | None,
        rows: int,
        chosen: np.ndarray | None,
        y: Nest = (),
        rng: np.random.Generator | None = None,
    ) -> Iterator[tuple[slice, Iterator[Chunk]]]:
        """Each span of so many `rows`, with what `describe` and `reduce` give for its draws."""
        likelihood, cost = self._likelihood, self._example[1]
        count = len(self._weights if chosen is None else chosen)
        size = int(np.clip(_CHUNK_COST * self._rows // (cost * rows), 1, 4096))
        size = min(size, _power_of_two(count))

        def one(point: tuple, x: Nest, y: Nest, constants: Nest) -> tuple:
            return describe(likelihood.distribution(point[0], x, constants), y, point[1])

        def many(points: tuple, weights: tf.Tensor, *shared: Nest) -> tuple:
            over_draws = MappedFunction if likelihood.is_of_network else PointFunction
            values = over_draws(one)(points, *shared)
            return reduce(values, weights) if reduce else values

        large = cost * count * self.num_rows / self._rows > _WORTH_COMPILING
        mode: Mode = False if likelihood.is_of_network or rng else "light"
        key = "predict", name, likelihood.row_shape
        program = likelihood.cache.program(key, many, None if large and rng is None else mode)

        def padded_draws(start: int) -> tuple[Values, np.ndarray]:
            places = np.minimum(np.arange(start, start + size), count - 1)
            indices = places if chosen is None else chosen[places]
            draws = {k: tf.constant(value.take(indices, 0)) for k, value in self._draws.items()}
            return draws, self._weights[indices] * (np.arange(size) < count - start)

        is_few = count * sum(each[0].nbytes for each in self._draws.values()) < _MOST_KEPT_BYTES
        draws_from = cache(padded_draws) if is_few else padded_draws

        def over_draws(*shared: Nest) -> Iterator[Chunk]:
            for start in range(0, count, size):
                draws, weights = draws_from(start)
                pairs = rng.integers(2**31, size=(size, 2), dtype=np.int32) if rng else ()
                values = [*map(np.asarray, program((draws, pairs), weights, *shared))]
                yield Chunk(slice(start, min(start + size, count)), values, weights.sum())

        for start in range(0, self.num_rows, rows):
            own = tf.nest.map_structure(tf.constant, self._chunk((self._x, y), start, rows))
            span = slice(start, min(start + rows, self.num_rows))
            yield span, over_draws(*own, likelihood.constants)


def length_of(span: slice) -> int:
    return span.stop - span.start


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()

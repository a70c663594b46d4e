"""Running a model's likelihood over many draws and many rows, in bounded memory."""

from collections.abc import Callable, Iterator
from functools import cached_property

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
        chosen = np.arange(len(self._weights)) if chosen is None else chosen
        likelihood, cost = self._likelihood, self._example[1]
        # Many samplers run for one draw at a time, so they need many rows in a call.
        rows = self._chunk_rows(most_chunks=1) if rng else self._rows
        if reduce is None:  # All draws of a row are then held at once.
            most = _power_of_two(max(2**22 // len(chosen), 1) + 1) // 2
            rows = min(rows, most)
        size = int(np.clip(_CHUNK_COST * self._rows // (cost * rows), 1, 4096))
        size = min(size, _power_of_two(len(chosen)))

        def one(point: tuple, x: Nest, y: Nest, constants: Nest) -> tuple:
            return describe(likelihood.distribution(point[0], x, constants), y, point[1])

        def many(points: tuple, weights: tf.Tensor, *shared: Nest) -> tuple:
            values = (MappedFunction if likelihood.is_of_network else PointFunction)(one)(
                points, *shared
            )
            return reduce(values, weights) if reduce else values

        large = cost * len(chosen) * self.num_rows / self._rows > _WORTH_COMPILING
        mode: Mode = False if likelihood.is_of_network or rng else "light"
        key = "predict", name, likelihood.row_shape
        program = likelihood.cache.program(key, many, None if large and rng is None else mode)

        def chunks(shared: tuple, num_rows: int) -> Iterator[Nest]:
            for start in range(0, len(chosen), size):
                places = start + np.arange(size)
                indices, real = chosen[np.minimum(places, len(chosen) - 1)], places < len(chosen)
                draws = {key: value.take(indices, 0) for key, value in self._draws.items()}
                weights = self._weights[indices] * real
                pairs = rng.integers(2**31, size=(size, 2), dtype=np.int32) if rng else ()
                values = to_numpy(program((draws, pairs), weights, *shared))
                yield (
                    (values, weights.sum())
                    if reduce
                    else [k[: real.sum(), :num_rows] for k in values]
                )

        outputs: list[np.ndarray] = []
        for start in range(0, self.num_rows, rows):
            own = tf.nest.map_structure(tf.constant, self._chunk((self._x, y), start, rows))
            parts = combine(chunks((*own, likelihood.constants), min(rows, self.num_rows - start)))
            outputs = outputs or [np.empty((self.num_rows, *p.shape[1:]), p.dtype) for p in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[start : start + rows] = part[: self.num_rows - start]
        return outputs


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()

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
from tfbayes.runtime.compiled.batching import PointFunction
from tfbayes.runtime.compiled.program import to_numpy

_MAX_ROWS = 2048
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
        self._rows = min(self.num_rows, _MAX_ROWS, likelihood.most_rows)

    @cached_property
    def _example(self) -> tuple[Distribution, int]:
        """The likelihood as traced, good for its type and shapes, and its cost for one chunk."""
        seen = []

        def look(draw: Nest, x: Nest, constants: Nest) -> tuple:
            seen.append(self._likelihood.distribution(draw, x, constants))
            return ()

        first = {name: value[0] for name, value in self._draws.items()}
        x = tf.nest.map_structure(lambda part: part[: self._rows], self._x)
        cost = graphs.cost(graphs.trace(look, first, x, self._likelihood.constants))
        return unwrapped(seen[0]), cost + 4 * self._rows * int(np.prod(self._likelihood.row_shape))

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
        likelihood, cost, rows = self._likelihood, self._example[1], self._rows
        if reduce is None:  # All draws of a row are then held at once.
            rows = max(1, min(rows, 2**22 // len(chosen)))
        size = int(np.clip(_CHUNK_COST * self._rows // (cost * rows), 1, 4096))
        size = min(size, 1 << (len(chosen) - 1).bit_length())

        def one(point: tuple, x: Nest, y: Nest, constants: Nest) -> tuple:
            return describe(likelihood.distribution(point[0], x, constants), y, point[1])

        def many(points: tuple, weights: tf.Tensor, *shared: Nest) -> tuple:
            values = PointFunction(one)(points, *shared)
            return reduce(values, weights) if reduce else values

        large = cost * len(chosen) * self.num_rows / self._rows > _WORTH_COMPILING
        jit_compile = None if large and rng is None else False
        key = "predict", name, likelihood.row_shape
        program = likelihood.cache.program(key, many, jit_compile)

        def chunks(shared: tuple) -> Iterator[Nest]:
            for start in range(0, len(chosen), size):
                places = start + np.arange(size)
                indices, real = chosen[np.minimum(places, len(chosen) - 1)], places < len(chosen)
                draws = {key: value[indices] for key, value in self._draws.items()}
                weights = self._weights[indices] * real
                pairs = rng.integers(2**31, size=(size, 2), dtype=np.int32) if rng else ()
                values = to_numpy(program((draws, pairs), weights, *shared))
                yield (values, weights.sum()) if reduce else [value[real] for value in values]

        outputs: list[np.ndarray] = []
        for start in range(0, self.num_rows, rows):
            # The last chunk overlaps its neighbour, so that every chunk has the same shape.
            span = slice(min(start, self.num_rows - rows), start + rows)
            x, y_part = tf.nest.map_structure(lambda p, s=span: tf.constant(p[s]), (self._x, y))
            parts = combine(chunks((x, y_part, likelihood.constants)))
            outputs = outputs or [np.empty((self.num_rows, *p.shape[1:]), p.dtype) for p in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[span] = part
        return outputs

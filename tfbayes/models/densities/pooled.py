"""A density whose sums run over fewer, weighted rows, and what its value costs beside its slope."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.data.pooling import pool
from tfbayes.models.densities.density import Density, with_gradient
from tfbayes.runtime.checkpoints.identity import is_close
from tfbayes.runtime.compiled import graphs, row_sums
from tfbayes.runtime.compiled.batching import PointFunction
from tfbayes.runtime.compiled.program import ProgramCache

# A sum over fewer rows costs little beside the rest of a step.
LEAST_ROWS = 256
# These take about this many times as long as a sum or a product.
_SLOW_OPS, _SLOWER_BY = frozenset({"Lgamma", "Log", "Log1p", "Softplus", "Xlogy", "Xlog1py"}), 16
# Leaving the value out compiles the density twice, so it must save this much, and this share.
_LEAST_SAVED, _LEAST_SHARE_SAVED = 2**13, 0.3


class PooledDensity(NamedTuple):
    values_and_gradients: Any
    data: Any
    cost: int
    key: tuple


class Pooling:
    """What a density's graph shows, for one shape of data."""

    @classmethod
    def of(cls, density: Density, cache: ProgramCache, point: np.ndarray, data: Any) -> "Pooling":
        return cache.get(("row sums", density), partial(cls, density, cache, point, data))

    def __init__(self, density: Density, cache: ProgramCache, point: np.ndarray, data: Any) -> None:
        def columns(flat: tf.Tensor, data: Any) -> list:
            self._sums = row_sums.find(density.value(flat, data), flat, LEAST_ROWS)
            return [each.columns for each in self._sums]

        def look(flat: tf.Tensor, data: Any) -> tuple:
            value, gradient = with_gradient(density.value)(flat, data)
            varying = graphs.downstream(graphs.in_order(value), [flat.op])
            slow = (k for k in varying - set(graphs.upstream(gradient)) if k.type in _SLOW_OPS)
            self._value_cost = _SLOWER_BY * sum(map(graphs.op_cost, slow))
            return ()

        self._density, self._cache = density, cache
        self._columns = graphs.trace(columns, point, data)
        graphs.trace(look, point, data)

    def value_is_expensive(self, cost: float) -> bool:
        """Whether the gradient alone costs much less than `cost`, which is that of both."""
        # Pooling shrinks what the value takes about as much as the rest.
        saved = self._value_cost * cost / self._density.cost
        return saved > max(_LEAST_SAVED, _LEAST_SHARE_SAVED * cost)

    def over(self, parts: list, points: np.ndarray, expected: np.ndarray) -> PooledDensity | None:
        """The pooled sums of all `parts` of the data, if they give the `expected` values."""
        density, pooled, cost = self._density, {}, self._density.cost
        for at, found in enumerate(self._sums):
            pieces = []
            for part in parts:
                columns = self._columns(tf.constant(points[0]), part)[at]
                if not (rows := pool([each.numpy() for each in columns], found.degree)):
                    break
                pieces.append(tuple(rows))
            else:
                pooled[at] = tf.nest.map_structure(lambda *each: tf.concat(each, 0), *pieces)
                share = 1 - len(pooled[at][1]) / len(columns[0])
                cost -= int(share * sum(map(graphs.op_cost, found.steps)))
        if not pooled:
            return None
        key, data = ("pooled", density, *pooled), (parts[0], list(pooled.values()))
        value = partial(_pooled_value, density, tuple(pooled))
        program = self._cache.program(key, value, False)
        values = np.array([program(point, data) for point in points], points.dtype)
        if not is_close(values, expected):
            return None
        code = self._cache.get(key, lambda: PointFunction(with_gradient(value)))
        return PooledDensity(code, data, cost, key)


def _pooled_value(density: Density, places: tuple, flat: tf.Tensor, data: Any) -> tf.Tensor:
    """`data` are the problem's, and the pooled rows of the sums at `places`."""
    # The ops on all rows are traced, but nothing uses them, so they never run.
    total = density.value(flat, data[0])
    sums, pairs = row_sums.find(total, flat, LEAST_ROWS), zip(places, data[1], strict=True)
    return row_sums.substituted(total, {sums[at].op: sums[at].over(*rows) for at, rows in pairs})

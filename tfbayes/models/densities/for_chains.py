"""The cheapest form of a problem's density, for chains that take very many gradients of it."""

from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.pooling import pool
from tfbayes.models.densities.density import Density, with_gradient
from tfbayes.models.problem import Problem
from tfbayes.runtime.checkpoints.identity import is_close
from tfbayes.runtime.compiled import graphs, row_sums
from tfbayes.runtime.compiled.batching import PointFunction
from tfbayes.runtime.compiled.program import ProgramCache

# A sum over fewer rows costs little beside the rest of a step.
_LEAST_ROWS = 256
# These take about this many times as long as a sum or a product.
_SLOW_OPS, _SLOWER_BY = frozenset({"Lgamma", "Log", "Log1p", "Softplus", "Xlogy", "Xlog1py"}), 16
# Leaving the value out compiles the density twice, so it must save this much, and this share.
_LEAST_SAVED, _LEAST_SHARE_SAVED = 2**13, 0.3


class ChainDensity(NamedTuple):
    """The problem's log density and its gradient, as MCMC chains evaluate them."""

    values_and_gradients: Nest  # Graph code on `(points, data)`.
    data: Nest
    cost: int  # About how many numbers one evaluation computes.
    key: tuple = ()  # Identifies the code among the forms of one problem's density.
    gradient_only: Nest = None  # Code for steps that ignore the values, if that saves much.
    is_summed: bool = False  # Whether it is a float64 sum over parts, which XLA cannot compile.

    @classmethod
    def plain(cls, problem: Problem) -> "ChainDensity":
        density = problem.density()
        return cls(density.values_and_gradients, problem.data, density.cost)

    @classmethod
    def cheapest(cls, problem: Problem, probe: dict[str, np.ndarray]) -> "ChainDensity":
        density = problem.density()
        if density.is_batched or density.cost < _LEAST_ROWS:
            return cls.plain(problem)

        def pooled_if_possible() -> ChainDensity:
            pooling = pooling_of(density, problem.cache, probe["points"][0], problem.data)
            pooled = pooling.over([problem.data], probe["points"], probe["log_prob"])
            found = pooled or cls.plain(problem)
            is_expensive = pooling.value_is_expensive(found.cost)
            gradient_only = found.values_and_gradients if is_expensive else None
            return found._replace(key=(*found.key, is_expensive), gradient_only=gradient_only)

        return problem.memo.get("chain density", pooled_if_possible)


class Pooling:
    """Finds the sums over rows in a density's graph, and runs them on fewer, weighted rows."""

    def __init__(
        self, density: Density, cache: ProgramCache, point: np.ndarray, data: Nest
    ) -> None:
        def columns(flat: tf.Tensor, data: Nest) -> list:
            self._sums = row_sums.find(density.value(flat, data), flat, _LEAST_ROWS)
            return [each.columns for each in self._sums]

        def measure_value(flat: tf.Tensor, data: Nest) -> None:
            value, gradient = with_gradient(density.value)(flat, data)
            varying = graphs.downstream(graphs.in_order(value), [flat.op])
            slow = (k for k in varying - set(graphs.upstream(gradient)) if k.type in _SLOW_OPS)
            self._value_cost = _SLOWER_BY * sum(map(graphs.op_cost, slow))

        self._density, self._cache = density, cache
        self._columns = graphs.trace(columns, point, data)
        graphs.trace(measure_value, point, data)

    def value_is_expensive(self, cost: float) -> bool:
        """Whether the gradient alone costs much less than `cost`, the cost with the value."""
        # Pooling shrinks what the value takes about as much as the rest.
        saved = self._value_cost * cost / self._density.cost
        return saved > max(_LEAST_SAVED, _LEAST_SHARE_SAVED * cost)

    def over(self, parts: list, points: np.ndarray, expected: np.ndarray) -> ChainDensity | None:
        """The pooled sums of all `parts` of the data, if they give the `expected` values."""
        density, pooled, cost = self._density, {}, self._density.cost
        for at, found in enumerate(self._sums):
            pieces = []
            for part in parts:
                columns = self._columns(tf.constant(points[0]), part)[at]
                if not (rows := pool([each.numpy() for each in columns], found.degree)):
                    break
                pieces.append(rows)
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
        return ChainDensity(code, data, cost, key)


def pooling_of(density: Density, cache: ProgramCache, point: np.ndarray, data: Nest) -> Pooling:
    return cache.get(("row sums", density), partial(Pooling, density, cache, point, data))


def _pooled_value(density: Density, places: tuple, flat: tf.Tensor, data: Nest) -> tf.Tensor:
    """The log density with the sums at `places` pooled. `data` is (own data, pooled rows)."""
    # The ops on all rows are traced, but nothing uses them, so they never run.
    total = density.value(flat, data[0])
    sums, pairs = row_sums.find(total, flat, _LEAST_ROWS), zip(places, data[1], strict=True)
    return row_sums.substituted(total, {sums[at].op: sums[at].over(*rows) for at, rows in pairs})

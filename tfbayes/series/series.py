"""`Series`: a structure with its observations, and the Kalman programs that run on them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.data import columns
from tfbayes.data.encoder import Encoder, TargetReader
from tfbayes.data.rows.nests import length
from tfbayes.errors import ModelError
from tfbayes.models.problem import Parameters
from tfbayes.ops import kalman
from tfbayes.runtime.compiled.program import ProgramCache, map_rows
from tfbayes.runtime.memory import require_memory
from tfbayes.series.state_space import StateSpace

STEP, MOST_STEPS = "step", 1_000_000
_NUMBERS_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False)
class Series(Encoder):
    """A row's `x` is its step, counted from 0. The rows are the steps that are not missing.

    Attributes:
        y: With NaN at the missing steps.
        held_out: The steps that have a row, but do not count.
    """

    space: StateSpace
    parameters: Parameters
    y: pd.Series
    held_out: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    cache: ProgramCache = field(default_factory=ProgramCache)

    classes = None

    def inputs(self, x: Any) -> tf.Tensor:
        remedy = "x holds steps, counted from 0 at the first of y. For later ones, use forecast."
        x = x[STEP] if isinstance(x, pd.DataFrame) and STEP in x else x
        if np.ndim(x) != 1 or not len(x) or np.asarray(x).dtype.kind not in "iuf":
            raise ModelError(f"For a time series, {remedy}")
        steps = columns.numbers(column := pd.Series(np.asarray(x), name="x"))
        is_odd = (steps % 1 != 0) | (steps < 0) | (steps >= MOST_STEPS)
        columns.reject_rows(column, is_odd, f"no step from 0 to {MOST_STEPS:,}", remedy)
        self.space.require_steps(int(steps.max()) + 1)
        return tf.constant(steps.astype(np.int32))

    @cached_property
    def _reader(self) -> TargetReader:
        return TargetReader.of(self.y.dropna(), tf.float64)

    def targets(self, y: Any) -> tf.Tensor:
        return self._reader.read(y)

    def data(self, count: int = 0) -> tuple[tf.Tensor, tf.Tensor]:
        """`y` and whether each step counts, for at least `count` steps."""
        y = np.r_[self.y, np.full(max(count - len(self.y), 0), np.nan)]
        y[self.held_out] = np.nan
        return tf.constant(np.nan_to_num(y)), tf.constant(1.0 - np.isnan(y))

    def _system(self, values: Values, y: tf.Tensor) -> kalman.System:
        shapes = self.parameters.layout.schema.shapes
        wide = {k: tf.reshape(tf.cast(values[k], tf.float64), [-1, *v]) for k, v in shapes.items()}
        return self.space.system(wide, y.shape[0])

    def log_likelihood(self, values: Values, data: Nest) -> tf.Tensor:
        """Of one point, or of a batch of them, as [point]."""

        def graph(values: Values, data: Nest) -> tf.Tensor:
            return kalman.log_likelihood(self._system(values, data[0]), *data)

        if tf.executing_eagerly():  # A step at a time would be slower than tracing.
            return self.cache.get("eager", lambda: tf.function(graph, autograph=False))(
                values, data
            )
        return graph(values, data)

    def _in_batches(
        self, name: str, graph: Callable, draws: Values, count: int, rest: Callable
    ) -> Nest:
        """Run `graph(system, y, counts, *rest(size))` on the draws, for `count` steps or more."""
        data, states = self.data(count), self.space.size
        numbers = len(self.y) * states * (len(self.space.names) + 2)
        size = min(int(np.clip(_NUMBERS_AT_ONCE // numbers, 4, 256)), length(draws))
        held = (
            8.0 * len(data[0]) * (len(self.space.names) + 3) * (length(draws) + 3 * size * states)
        )
        what = f"{length(draws):,} draws of {len(data[0]):,} steps"
        require_memory(held, what, "Lower num_draws, or forecast less far.")

        def on_system(values: Values, data: Nest, *others: Nest) -> Nest:
            return graph(self._system(values, data[0]), *data, *others)

        program = self.cache.program(name, on_system, "light")
        own = {name: draws[name] for name in self.parameters.layout.schema.shapes}
        return map_rows(lambda values: program(values, data, *rest(size)), own, size)

    def moments(self, draws: Values, count: int = 0) -> Values:
        return self._in_batches("moments", kalman.moments, draws, count, lambda _: ())

    def total(self, draws: Values) -> np.ndarray:
        return self._in_batches("total", kalman.log_likelihood, draws, 0, lambda _: ())

    def paths(self, draws: Values, count: int) -> np.ndarray:
        """One path of the components for each draw. Its start is the same for any `count`."""
        seeds, steps = np.random.default_rng(0), max(count, len(self.y))

        def noise(size: int) -> tuple[np.ndarray, np.ndarray]:
            rng, (states, sources) = seeds.spawn(1)[0], self.space.noise_shape
            return rng.standard_normal((states, size)), rng.standard_normal((steps, sources, size))

        return self._in_batches("paths", kalman.draw, draws, count, noise)

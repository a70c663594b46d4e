"""`Gappy`: a column with gaps, and how to interpolate the formula's terms in it.

Terms are worked out by pandas, so the graph cannot do that at an imputed value. It takes a weighted
sum of their values at a few nodes instead, which is exact for categories, cubics and logs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.interpolate
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data import columns
from tfbayes.errors import ModelError
from tfbayes.formulas.expressions.functions import levels_of

# From values of the column to all the numbers that the formulas make of each, as [value, number].
Terms = Callable[[np.ndarray], np.ndarray]

_SPLINE_NODES, _PROBES = 64, 150
# As shares of a term's range: the error of an exact interpolation, and the most of a spline.
_ROUNDING, _MOST_ERROR = 1e-9, 0.05
# In nats: by how much a log-normal must fit better than a normal.
_CLEAR_GAIN = 3.0
_MOST_LEVELS = 50


@dataclass(frozen=True, eq=False)
class Gappy:
    """A column of categories, or one of numbers that are normal given the other predictors.

    Attributes:
        levels: The categories, or None for numbers. A value is then the place of one.
        is_log: Whether it is the numbers' logs that are normal, once `shift` is added.
        degree: Of the polynomial that interpolates, beside any log. None is a natural spline.
    """

    name: str
    levels: list[Any] | None
    is_log: bool = False
    degree: int | None = 1
    low: float = 0.0
    high: float = 1.0
    shift: float = 0.0

    @classmethod
    def learned(cls, column: pd.Series, terms: Terms) -> "Gappy":
        """`column` has the values that were observed."""
        name = str(column.name)
        if columns.find_levels(column) or column.nunique() == 2:
            return cls._of_levels(column)
        values = columns.numbers(column).astype(float)
        low, high = values.min(), values.max()
        try:
            exact = terms(probes := low + (high - low) * np.linspace(0, 1, _PROBES) ** 1.1)
        except ModelError:  # The formula reads its numbers as labels.
            return cls._of_levels(column)
        sizes, shifts = np.ptp(exact, axis=0) + 1e-4 * np.abs(exact).max(0), _shifts(values)
        exactly = [(k, each) for k in range(4) for each in shifts if k or each is not None]
        for degree, shift in [*exactly, *((None, each) for each in (*shifts, None))]:
            found = cls(name, None, shift is not None, degree, low, high, shift or 0.0)
            errors = np.abs(found.weights(tf.constant(probes)).numpy() @ terms(found.nodes) - exact)
            if np.all(errors <= sizes * (_MOST_ERROR if degree is None else _ROUNDING)):
                return found
        raise ModelError(
            f"A term jumps or bends too sharply along '{name}' to be followed through its gaps. "
            "Work that term out as a column of the table, with the same gaps, and use the column."
        )

    @classmethod
    def _of_levels(cls, column: pd.Series) -> "Gappy":
        if len(levels := levels_of(column)) > _MOST_LEVELS:
            raise ModelError(
                f"Column '{column.name}' has gaps among {len(levels):,} categories, past the limit "
                f"of {_MOST_LEVELS}. Merge some, or give the gaps a label of their own."
            )
        return cls(str(column.name), levels)

    @property
    def is_straight(self) -> bool:
        """Whether every term is linear in the numbers, on the scale on which they are normal."""
        return self.degree == int(not self.is_log)

    def normal(self, values: Nest) -> Nest:
        """Numbers on the scale on which they are normal."""
        return tf.math.log(values + self.shift) if self.is_log else values

    def from_normal(self, values: np.ndarray) -> np.ndarray:
        return np.exp(values) - self.shift if self.is_log else values

    def read(self, column: pd.Series) -> np.ndarray:
        """A column without gaps, as values. A number that is none of the levels is -1."""
        if self.levels is None:
            return columns.numbers(column).astype(float)
        if self.nodes.dtype == bool:  # New rows may have them as 0 and 1.
            column = pd.Series(columns.numbers(column.astype(object)) > 0)
        return pd.Index(self.levels, dtype=object).get_indexer(columns.labels(column)) * 1.0

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.asarray(self.normal(np.array([self.low, self.high])))

    @cached_property
    def nodes(self) -> np.ndarray:
        if self.levels:
            return pd.Series(self.levels).to_numpy()
        count = _SPLINE_NODES if self.degree is None else 1 + self.degree + self.is_log
        return self.from_normal(np.linspace(self._ends[0], self._ends[1], count)).clip(
            self.low, self.high
        )

    def weights(self, values: tf.Tensor) -> tf.Tensor:
        """Graph code for each value's weights on the nodes, along a new last axis."""
        if self.levels:
            return tf.cast(
                values[..., None] == np.arange(len(self.levels), dtype=float), tf.float64
            )
        return tf.tensordot(self._basis(values), self._to_weights, 1)

    def _basis(self, values: Nest) -> tf.Tensor:
        along = (self.normal(values) - self._ends[0]) / np.ptp(self._ends)
        parts = [tf.ones_like(along)] + [along] * (self.is_log or self.degree is None)
        for power in range(self.degree or 0):
            scaled = (values - self.low) / (self.high - self.low)
            parts.append(scaled * parts[-1] if power else scaled)
        if self.degree is not None:
            return tf.stack(parts, -1)
        past = tf.nn.relu(along[..., None] - np.linspace(0, 1, _SPLINE_NODES))
        return tf.concat([tf.stack(parts, -1), past * past * past], -1)

    @cached_property
    def _to_weights(self) -> np.ndarray:
        with tf.init_scope():
            if self.degree is not None:
                return np.linalg.inv(self._basis(tf.constant(self.nodes)))
        knots, each_alone = np.linspace(0, 1, _SPLINE_NODES), np.eye(_SPLINE_NODES)
        cubic, _, line, height = scipy.interpolate.CubicSpline(knots, each_alone, 0, "natural").c
        return np.r_[height[:1], line[:1], np.diff(cubic, axis=0, prepend=0, append=0)]


def _shifts(values: np.ndarray) -> list[float | None]:
    """What to add before taking logs, with the best first. None is to take no logs."""
    if values.min() < 0:
        return [None]
    shifts = [0.0] if values.min() > 0 else []
    if not shifts and np.any(values % 1):
        shifts = [float(np.quantile(values[values > 0], 0.1))]
    logs = np.log(values + [*shifts, 1.0][0])
    gain = len(values) * np.log(values.std() / logs.std()) - logs.sum()
    # With a 1, the terms may be exact that use log1p.
    return [*[None] * int(gain < _CLEAR_GAIN), *shifts, 1.0]

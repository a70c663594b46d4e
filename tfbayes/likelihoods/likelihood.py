"""`Likelihood`: all that fitting and prediction need to know about the rows of `y`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.data.rows.nests import length
from tfbayes.likelihoods.by_row import by_row
from tfbayes.likelihoods.observed import observed_log_prob
from tfbayes.runtime.compiled.program import ProgramCache


@dataclass(frozen=True)
class Likelihood:
    """The distribution of `y`, given one point of the parameters and some rows of `x`.

    Attributes:
        function: Graph code from `(values, x, constants)` to a TFP distribution.
        row_shape: The shape of one row of `y`.
        constants: Tensors that do not vary by row. They are arguments of every program, so that
            new values need no new compile.
        read_y: Turns a user's `y` into a tensor of [row, *row_shape].
        cache: Holds the programs that are compiled from `function`.
        is_observed: Maps `x` to a mask like `y`, if some values do not count, as padded steps do
            not. A `y` that has passed through `with_gaps` has NaN there.
        most_rows: The most rows to evaluate at once.
    """

    function: Callable[[Values, Nest, Nest], Distribution]
    row_shape: tuple[int, ...]
    constants: Nest
    read_y: Callable[[Any], tf.Tensor]
    cache: ProgramCache
    is_observed: Callable[[Nest], np.ndarray] | None = None
    most_rows: int = 2**31

    @property
    def has_gaps(self) -> bool:
        return self.is_observed is not None

    def with_gaps(self, x: Nest, y: np.ndarray) -> np.ndarray:
        if self.is_observed is None:
            return y
        return np.where(self.is_observed(x).reshape(y.shape), y, np.nan)

    def distribution(self, values: Values, x: Nest, constants: Nest) -> Distribution:
        """The distribution of `y`, with the rows of `x` as its first batch axis."""
        return by_row(self.function(values, x, constants), length(x), self.row_shape)

    def log_prob(self, values: Values, data: Nest) -> tf.Tensor:
        """The log likelihood of each row of `data`, which holds rows and `constants`."""
        distribution = self.distribution(values, data["x"], data["constants"])
        log_prob = observed_log_prob(distribution, data, self.has_gaps)
        if "row_weights" not in data:
            return log_prob
        return log_prob * tf.cast(data["row_weights"], log_prob.dtype)
